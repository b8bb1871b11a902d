//! `make gpu-budget`: counts what a step costs a GPU, without one.
//!
//! Baton's own programs run at the real models' sizes on emulated GPUs that execute nothing, and
//! the GPUs keep a ledger. Instructions are counted in what the real NVRTC compiles.

#![allow(clippy::unwrap_used)]

mod kernels;
mod machine_code;
mod steps;
mod sweep;

use std::{collections::BTreeMap, fs, process::ExitCode};

use serde::Deserialize;
use serde_json::json;

const BUDGET: &str = include_str!("../../../kernels/gpu-budget.toml");

type Counts = Vec<(&'static str, f64)>;

#[derive(Deserialize)]
struct Budget {
    limit: f64,
    goal: f64,
}

fn main() -> ExitCode {
    let output = std::env::args().nth(1).expect("the first argument names the file to write");
    let budgets: BTreeMap<String, Budget> = toml::from_str(BUDGET).unwrap();
    let counters = [
        sweep::count,
        steps::eighty_streams,
        steps::speculation,
        machine_code::count,
        kernels::one_stream,
        kernels::cache_reads,
        kernels::prefill_attention,
        kernels::stream_traffic,
        kernels::product_blocks,
        kernels::other_families,
        kernels::tail,
    ];
    let counts = counters.into_iter().flat_map(|count| count());
    let counts = BTreeMap::from_iter(counts.inspect(|(name, count)| eprintln!("{name}: {count}")));
    assert!(counts.keys().eq(budgets.keys()), "the budget must list exactly {:?}", counts.keys());

    let mut figures = Vec::new();
    let mut exceeded = 0;
    println!("{:<36}{:>16}{:>16}{:>16}", "", "counted", "limit", "goal");
    for ((name, counted), Budget { limit, goal }) in counts.into_iter().zip(budgets.into_values()) {
        let verdict = if counted > limit { "  OVER ITS LIMIT" } else { "" };
        println!("{name:<36}{counted:>16}{limit:>16}{goal:>16}{verdict}");
        exceeded += usize::from(counted > limit);
        let [counted, limit, goal] = [counted, limit, goal].map(number);
        figures.push(json!({"name": name, "counted": counted, "limit": limit, "goal": goal}));
    }
    fs::write(output, serde_json::to_string_pretty(&figures).unwrap() + "\n").unwrap();
    if exceeded == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// A whole number is written as one.
fn number(value: f64) -> serde_json::Value {
    if value.fract() == 0.0 { json!(value as u64) } else { json!(value) }
}
