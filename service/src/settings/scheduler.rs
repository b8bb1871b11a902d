//! What a worker puts into a step, and how long requests may wait for one.

use clap::{Args, value_parser};

use crate::choices::Speculate;

#[derive(Args, Clone)]
#[command(next_help_heading = "A worker's scheduler")]
pub struct SchedulerSettings {
    /// The most prompt tokens in one step [default: 256 on a CPU; on a GPU, 2048 from 12 GiB, and
    /// else 512]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=65536))]
    pub chunk_tokens: Option<u32>,

    /// The most requests that one worker computes at once
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u16).range(1..=4096))]
    pub max_running: u16,

    /// The most requests that may wait for each decode worker; more are answered 429
    #[arg(long, value_name = "N", default_value_t = 512)]
    pub max_queued: u16,

    /// How long a request may wait for pages
    #[arg(long, value_name = "N", default_value_t = 600, value_parser = value_parser!(u32).range(1..))]
    pub queue_seconds: u32,

    /// A worker whose step has lasted this long is unhealthy. On several GPUs it aborts them and
    /// stops
    #[arg(long, value_name = "N", default_value_t = 60, value_parser = value_parser!(u32).range(2..))]
    pub stall_seconds: u32,

    /// Decode computes a prompt itself if it lacks fewer tokens than this. 0 means never
    #[arg(long, value_name = "TOKENS", default_value_t = 8)]
    pub local_prefill_below: usize,

    /// While prefill shares decode's cores, replies get a token at most once in this time for each
    /// prompt that waits. It trades their speed for throughput, and 0 turns that off
    #[arg(long, value_name = "MS", default_value_t = 10, value_parser = value_parser!(u16).range(..=100))]
    pub gap_per_prompt_ms: u16,

    /// The drafter for speculative decoding, which changes no token. `auto` takes the best that
    /// the checkpoint has [default: ngram on a CPU, off on a GPU]
    #[arg(long, value_name = "DRAFTER")]
    pub speculate: Option<Speculate>,
}
