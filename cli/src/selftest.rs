//! `baton selftest`.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    sync::atomic::{AtomicUsize, Ordering},
};

use baton_kernels::{Backend, Cards, Cpu, Cuda, Effort, Finding, Peak, SelfTest, Shapes};
use baton_service::Device;

use crate::Failure;

#[derive(clap::Args)]
pub struct Arguments {
    /// What is tested. The CPU's vector kernels are compared with its portable ones, as with --short
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    device: Device,
    /// The cards to test. With several, their sum over NCCL is tested too
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "0")]
    cards: Vec<u16>,
    /// Test the products that round activations to FP8 or FP4
    #[arg(long)]
    block_scaled_mma: bool,
    /// Use small sizes and time nothing, as a worker does when it starts
    #[arg(long)]
    short: bool,
    /// Holds compiled CUDA kernels [default: kernels in the default state folder]
    #[arg(long, value_name = "FOLDER", env = "BATON_KERNEL_CACHE")]
    kernel_cache: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    let Arguments { device, cards: ordinals, block_scaled_mma: block_scaled, short, kernel_cache } =
        arguments;
    let is_cpu = baton_worker::usable_cards(device)? == 0;
    // The portable kernels are far too slow for full sizes.
    let effort = if short || is_cpu { Effort::Short } else { Effort::Full };
    let (test, failures) =
        (SelfTest { shapes: Shapes::of_real_models(), effort }, AtomicUsize::new(0));
    let report = |place: &str, peak, found: Finding| {
        failures.fetch_add((!found.passed()).into(), Ordering::Relaxed);
        let _ = writeln!(io::stdout(), "{place}{}", line(&found, peak));
    };
    if is_cpu {
        if block_scaled {
            return Err("--block-scaled-mma needs --device cuda".into());
        }
        let mut cpu = Cpu::new(std::thread::available_parallelism()?.get())?;
        writeln!(io::stdout(), "cpu: {}", cpu.device().kernels)?;
        test.on_cpu(&mut cpu, &|found| report("", None, found))?;
    } else {
        let kernel_cache =
            kernel_cache.unwrap_or(baton_service::default_state_dir().join("kernels"));
        let cards = Cards { ordinals, block_scaled, kernel_cache };
        let mut ranks = Cuda::ranks(&cards)?;
        let peaks = Vec::from_iter(ranks.iter().map(Cuda::peak));
        for (card, rank) in cards.ordinals.iter().zip(&ranks) {
            writeln!(io::stdout(), "card {card}: {}", rank.device().kernels)?;
        }
        let place = |rank: usize| format!("card {}  ", cards.ordinals[rank]);
        test.on_cards(&mut ranks, &|rank, found| report(&place(rank), peaks[rank], found))?;
    }
    let failures = failures.into_inner();
    writeln!(io::stdout(), "{failures} failed.")?;
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn line(found @ Finding { name, error, tolerance, speed }: &Finding, peak: Option<Peak>) -> String {
    let rate = |rate: f64, unit: &str, peak: Option<f64>| match peak {
        _ if rate == 0.0 => String::new(),
        Some(peak) => format!("  {:.1} {unit} ({:.0}% of peak)", rate / 1e9, 100.0 * rate / peak),
        None => format!("  {:.1} {unit}", rate / 1e9),
    };
    let [bytes, flop] = speed.unwrap_or_default();
    format!(
        "{:<5} {name:<62} error {error:.1e} of {tolerance:.0e}{}{}",
        if found.passed() { "ok" } else { "WRONG" },
        rate(bytes, "GB/s", peak.map(|peak| peak.bytes_per_second)),
        rate(flop, "GFLOP/s", peak.map(|peak| peak.flop_per_second)),
    )
}
