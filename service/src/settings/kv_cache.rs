//! The format of a worker's KV cache, and its size on the device, the host and the disk.

use std::num::NonZeroUsize;

use clap::{ArgAction, Args, value_parser};

use crate::choices::Dtype;

#[derive(Args, Clone)]
#[command(next_help_heading = "A worker's KV cache")]
pub struct KvCacheSettings {
    /// The format of cached keys and values
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = Dtype::Bf16)]
    pub cache_dtype: Dtype,

    /// The format of cached index keys [default: bf16, or f32 if the cache is f32]
    #[arg(long, value_enum, value_name = "FORMAT")]
    pub index_dtype: Option<Dtype>,

    /// Tokens in each worker's KV cache, or in each rank's with a dp layout [default: what fits on
    /// its GPUs, or in an eighth of the memory]
    #[arg(long, value_name = "N")]
    pub cache_tokens: Option<NonZeroUsize>,

    /// Snapshots of a request's state that each worker's device keeps [default: twice
    /// --max-running]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(2..))]
    pub cache_snapshots: Option<u16>,

    /// Megabytes of host memory in which each worker keeps prefixes
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub host_cache_mb: u32,

    /// Megabytes of disk in which each worker keeps prefixes, under STATE_DIR/cache
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub disk_cache_mb: u32,

    /// Fills new pages with NaN, so that a read of an unwritten row fails its request
    #[arg(long, hide = true, action = ArgAction::Set, default_value_t = false)]
    pub poison_pages: bool,
}

impl KvCacheSettings {
    pub fn index_dtype(&self) -> Dtype {
        self.index_dtype.unwrap_or(self.cache_dtype.of_index_keys())
    }
}
