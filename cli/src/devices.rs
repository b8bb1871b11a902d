//! The flags with which a command that runs kernels is told where.

use std::{path::PathBuf, thread};

use baton_engine::Target;
use baton_kernels::Gpus;
use baton_service::Device;

use crate::Failure;

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// What computes
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    device: Device,
    #[command(flatten)]
    gpus: GpuArguments,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct GpuArguments {
    /// The CUDA GPUs to use, one for each rank [default: the first ones]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    cards: Vec<u16>,
    /// Use the products that round activations to FP8
    #[arg(long)]
    block_scaled_mma: bool,
    /// Holds compiled CUDA kernels [default: kernels in the default state folder]
    #[arg(long, value_name = "FOLDER", env = "BATON_KERNEL_CACHE")]
    kernel_cache: Option<PathBuf>,
}

impl Arguments {
    pub fn target(&self, ranks: Option<u16>) -> Result<Target, Failure> {
        self.gpus.target(self.device, ranks)
    }
}

impl GpuArguments {
    /// As many ranks as there are GPUs named, unless `ranks` says.
    pub fn target(&self, device: Device, ranks: Option<u16>) -> Result<Target, Failure> {
        if baton_worker::usable_gpus(device)? == 0 {
            if self.block_scaled_mma {
                return Err("--block-scaled-mma needs --device cuda".into());
            }
            let threads = thread::available_parallelism()?.get();
            return Ok(Target::Cpu { ranks: ranks.unwrap_or(1).into(), threads });
        }
        let ordinals = match (self.cards.len(), ranks) {
            (0, ranks) => (0..ranks.unwrap_or(1)).collect(),
            (named, Some(ranks)) if named != usize::from(ranks) => {
                return Err(format!("--cards must name a card for each of {ranks} ranks").into());
            }
            _ => self.cards.clone(),
        };
        let kernel_cache = self.kernel_cache.clone();
        let kernel_cache =
            kernel_cache.unwrap_or(baton_service::default_state_dir().join("kernels"));
        let block_scaled = self.block_scaled_mma;
        Ok(Target::Cuda(Gpus { block_scaled, ..Gpus::new(ordinals, kernel_cache) }))
    }
}
