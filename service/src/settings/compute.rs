//! The CPU or the GPUs on which a worker runs the model.

use std::{num::NonZeroUsize, path::PathBuf};

use baton_proto::Role;
use clap::{ArgAction, Args, value_parser};

use crate::choices::{CardLayout, Device, GpuDirect};

#[derive(Args, Clone)]
#[command(next_help_heading = "A worker's devices")]
pub struct ComputeSettings {
    /// What computes the model
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    pub device: Device,

    /// How many tensor-parallel ranks share one worker's model, unless its role has a layout
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    pub tp: u16,

    /// How a prefill worker's ranks share the model, such as pp4, dp4 or tp2 [default: tp with --tp
    /// ranks]
    #[arg(long, value_name = "LAYOUT")]
    pub prefill_layout: Option<CardLayout>,

    /// The same for a decode worker [default: tp with --tp ranks]
    #[arg(long, value_name = "LAYOUT")]
    pub decode_layout: Option<CardLayout>,

    /// How many parts each sum is cut into. Replies depend on this, and not on the layouts, so all
    /// workers must agree on it [default: the least that suits both layouts]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=256))]
    pub sum_parts: Option<u16>,

    /// The GPUs to use, one for each rank of each worker [default: the first ones]
    #[arg(long, value_name = "N,...", value_delimiter = ',', action = ArgAction::Set)]
    pub cards: Vec<u16>,

    /// Round activations to FP8, for sm_120's faster tensor core instructions
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value_t = false, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    pub block_scaled_mma: bool,

    /// Whether UCX is given a GPU's own memory, rather than a copy on the host
    #[arg(long, value_enum, value_name = "MODE", default_value_t = GpuDirect::Auto)]
    pub gpudirect: GpuDirect,

    /// Holds compiled CUDA kernels [default: STATE_DIR/kernels]
    #[arg(long, value_name = "FOLDER")]
    pub kernel_cache: Option<PathBuf>,

    /// Compute threads of each worker [default: one for each core, and half of them while the other
    /// role is busy]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,

    /// Starts without testing the CUDA kernels, for an emulated GPU that executes nothing
    #[arg(long, hide = true, action = ArgAction::Set, default_value_t = false)]
    pub skip_self_test: bool,
}

impl ComputeSettings {
    pub fn layout(&self, role: Role) -> CardLayout {
        let given = if role == Role::Prefill { self.prefill_layout } else { self.decode_layout };
        given.unwrap_or(CardLayout::Tensor(self.tp))
    }

    pub fn sum_parts(&self) -> usize {
        let [prefill, decode] =
            [Role::Prefill, Role::Decode].map(|role| self.layout(role).least_sum_parts());
        let least = (1..=decode).map(|times| times * prefill).find(|parts| parts % decode == 0);
        self.sum_parts.map(usize::from).or(least).unwrap_or(1)
    }

    pub fn threads(&self) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        self.threads.map_or_else(cores, usize::from)
    }
}
