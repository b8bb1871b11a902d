//! Which workers there are: those that `baton up` starts, or those that a router is told of.

use clap::{Args, value_parser};

#[derive(Args, Clone)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterSettings {
    /// How many prefill workers `baton up` starts. With 0, decode computes prompts itself
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(..=64))]
    pub prefill: u16,

    /// How many decode workers `baton up` starts
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=64))]
    pub decode: u16,

    /// Where the router finds prefill workers. A DNS name stands for all its addresses
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',')]
    pub prefill_workers: Vec<String>,

    /// Where the router finds decode workers
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',')]
    pub decode_workers: Vec<String>,
}
