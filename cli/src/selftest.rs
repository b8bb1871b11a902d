//! `baton selftest`.

use std::{
    io::{self, Write},
    num::NonZeroUsize,
    process::ExitCode,
    sync::atomic::{AtomicUsize, Ordering},
};

use baton_engine::{Blueprint, Comparison, Options, Target};
use baton_kernels::{Backend, Cpu, Cuda, Effort, Finding, Peak, SelfTest, Shapes, Split};
use baton_service::{Files, LoadFormat, ModelSource};

use crate::{Failure, devices};

/// The long sequence makes the real models' indexers choose, and gives experts their widest tile.
const SHORT_SEQUENCE: usize = 150;
const LONG_SEQUENCE: usize = 2304;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    devices: devices::Arguments,
    /// Use small sizes and time nothing, as a worker does when it starts. A CPU's kernels always do
    #[arg(long)]
    short: bool,
    /// Use the full sizes, and time nothing
    #[arg(long, conflicts_with = "short")]
    untimed: bool,
    /// Run only the cases that have this text in their names
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
    /// Instead, require that this model's bits do not depend on chunks, batches or graphs
    #[arg(long, conflicts_with_all = ["untimed", "only"])]
    model: Option<String>,
    /// Where the weights of --model come from
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = LoadFormat::Auto)]
    #[arg(requires = "model")]
    load_format: LoadFormat,
    /// The branch, the tag or the commit of a model on the hub [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// Run only so many of the first layers of --model
    #[arg(long, value_name = "N", requires = "model")]
    layers: Option<NonZeroUsize>,
}

#[derive(Default)]
struct Tally {
    cases: AtomicUsize,
    failures: AtomicUsize,
}

impl Tally {
    fn report(&self, passed: bool, line: &str) {
        self.cases.fetch_add(1, Ordering::Relaxed);
        self.failures.fetch_add((!passed).into(), Ordering::Relaxed);
        let _ = writeln!(io::stdout(), "{line}");
    }
}

pub fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    let target = arguments.devices.target(None)?;
    let tally = Tally::default();
    match &arguments.model {
        Some(model) => arguments.check_invariance(model, target, &tally)?,
        None => arguments.check_kernels(&target, &tally)?,
    }
    if tally.cases.into_inner() == 0 {
        return Err(format!("no case has {:?} in its name", arguments.only).into());
    }
    let failures = tally.failures.into_inner();
    writeln!(io::stdout(), "{failures} failed.")?;
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Arguments {
    fn check_kernels(&self, target: &Target, tally: &Tally) -> Result<(), Failure> {
        let effort = match target {
            // The portable kernels are far too slow for full sizes.
            Target::Cpu { .. } => Effort::Short,
            _ if self.short => Effort::Short,
            _ if self.untimed => Effort::Full,
            _ => Effort::Timed,
        };
        let test = SelfTest { shapes: Shapes::of_real_models(), effort, filter: self.only.clone() };
        let gpus = match target {
            Target::Cuda(gpus) => gpus,
            Target::Cpu { threads, .. } => {
                let mut cpu = Cpu::new(*threads)?;
                writeln!(io::stdout(), "cpu: {}", cpu.device().kernels)?;
                let report = |found: Finding| tally.report(found.passed(), &line(&found, None));
                return Ok(test.on_cpu(&mut cpu, &report)?);
            }
        };
        let mut ranks = Cuda::ranks(gpus, Split::Tensor)?;
        let peaks = Vec::from_iter(ranks.iter().map(Cuda::peak));
        for (gpu, rank) in gpus.ordinals.iter().zip(&ranks) {
            writeln!(io::stdout(), "card {gpu}: {}", rank.device().kernels)?;
        }
        let report = |rank: usize, found: Finding| {
            let line = format!("card {}  {}", gpus.ordinals[rank], line(&found, peaks[rank]));
            tally.report(found.passed(), &line);
        };
        Ok(test.on_gpus(&mut ranks, &report)?)
    }

    fn check_invariance(&self, model: &str, target: Target, tally: &Tally) -> Result<(), Failure> {
        let folder = ModelSource { id_or_folder: model, revision: self.revision.as_deref() }
            .find(self.load_format.files(Files::All))?;
        let tokens = if self.short { SHORT_SEQUENCE } else { LONG_SEQUENCE };
        let options = Options {
            dummy_weights: self.load_format == LoadFormat::Dummy,
            layers: self.layers.map(NonZeroUsize::get),
            ..Options::for_invariance(tokens, target)
        };
        let provision = Blueprint::read(folder.path(), options)?.provision()?;
        writeln!(io::stdout(), "A sequence of {tokens} tokens, beside the same in one step:")?;
        let mut report = |Comparison { way, same_logprobs, same_pages }| {
            let passed = same_logprobs && same_pages;
            let [logprobs, pages] =
                [same_logprobs, same_pages].map(|same| if same { "equal" } else { "differ" });
            let line = format!("{:<5} {way:<50} logprobs {logprobs}, pages {pages}", mark(passed));
            tally.report(passed, &line);
        };
        Ok(provision.check_invariance(&mut report)?)
    }
}

fn mark(passed: bool) -> &'static str {
    if passed { "ok" } else { "WRONG" }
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
        mark(found.passed()),
        rate(bytes, "GB/s", peak.map(|peak| peak.bytes_per_second)),
        rate(flop, "GFLOP/s", peak.map(|peak| peak.flop_per_second)),
    )
}
