//! What the kernels of one rank load and launch, in `baton bench model`.

use baton_tests::*;
use serde_json::Value;

use crate::{
    Counts,
    steps::{STREAMS, some},
};

/// These would write tens of gigabytes, or only heat the processor.
const NEVER_RUN: &str = "randomize ceiling_copy ceiling_mma";
const V4: &str = "dsv4-flash";
const V41_FLASH: &str = "dsv41-flash";
const QWEN: &str = "qwen3-coder-30b-fp8";
const MULTIPROCESSORS: u64 = 188;
const LARGE_PRODUCT_BYTES: f64 = 4e6;
const MMA_FLOP: u64 = 2 * 16 * 8 * 16;

/// Gives the report.
fn bench(model: &str, flags: &str, variables: &[(&str, &str)]) -> Value {
    let mut bench = program("baton");
    bench.args(["bench", "model", &shapes(model), "--load-format=dummy", "--device=cuda"]);
    bench.args(["--one-rank", "--rounds=1", "--json"]).args(flags.split(' '));
    bench.env("LD_LIBRARY_PATH", emulator()).envs(GPU).envs(variables.iter().copied());
    let output = bench.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The largest step. One launch of each shape runs, and has its loads counted.
fn counted_step(model: &str, flags: &str, skipped_kernels: &str, more: &[(&str, &str)]) -> Entry {
    let mut ledger = Ledger::default();
    let skipped = format!("{NEVER_RUN} {skipped_kernels}");
    let own =
        [ledger.variable(), ("EMULATED_EXECUTION", "once"), ("EMULATED_BROKEN_KERNEL", &skipped)];
    bench(model, flags, &[&own[..], more].concat());
    ledger.news().into_iter().rev().max_by_key(|entry| entry.rows).unwrap()
}

pub fn one_stream() -> Counts {
    let step = counted_step(V4, "--layout=tp4 --rows=1 --prefill=0", "", &[]);
    vec![
        ("decode.launches", some(step.launches)),
        ("decode.head_bytes_per_card", some(step.last_product_bytes)),
    ]
}

/// The products read no cache, and at this size they would take minutes.
pub fn cache_reads() -> Counts {
    let step =
        counted_step(V4, &format!("--layout=dp4 --rows={STREAMS} --prefill=0"), "multiply", &[]);
    vec![("decode.cache_bytes_per_card", some(step.cache_bytes))]
}

/// One block of each launch runs, so what it loads is not shared with another.
pub fn prefill_attention() -> Counts {
    let count = |model| {
        let flags = "--layout=pp4 --rows=1 --prefill=4096 --chunk-tokens=4096";
        let step =
            counted_step(model, flags, "multiply row_passes", &[("EMULATED_LAST_BLOCKS", "1")]);
        (1e5 * some(step.attention_bytes) / some(step.attention_mmas * MMA_FLOP)).ceil() / 100.0
    };
    vec![
        ("prefill.attention_bytes_per_kflop", count(V4)),
        ("qwen3.attention_bytes_per_kflop", count(QWEN)),
    ]
}

pub fn other_families() -> Counts {
    let launches = |model, layout| {
        let flags = format!("--layout={layout} --rows=1 --prefill=0");
        some(counted_step(model, &flags, "", &[("EMULATED_EXECUTION", "none")]).launches)
    };
    vec![
        ("qwen3.launches", launches(QWEN, "tp1")),
        ("v41.launches", launches(V41_FLASH, "tp4")),
        ("glm.launches", launches("glm52-nvfp4", "tp8")),
    ]
}

/// Of the FLOP of all products, attention and indexers.
pub fn tail() -> Counts {
    let flop = |more| {
        let ledger = Ledger::default();
        let flags = format!("--layout=tp4 --rows=0 --prefill=32768{more}");
        let report = bench(V41_FLASH, &flags, &[ledger.variable(), ("EMULATED_EXECUTION", "none")]);
        let kernels = report["prefill"][0]["kernels"].as_array().unwrap().iter();
        some(kernels.map(|own| own["flop"].as_f64().unwrap() as u64).sum())
    };
    vec![("v41.prefill_share_of_full_pass", (1e3 * flop("") / flop(" --full-pass")).ceil() / 1e3)]
}

pub fn stream_traffic() -> Counts {
    let flags = "--layout=pp4 --rows=1 --prefill=256";
    let step = counted_step(V4, flags, "multiply attend score_entries pick_entries", &[]);
    vec![(
        "prefill.stream_bytes_per_token",
        some(step.stream_bytes / step.stream_mixes / step.rows),
    )]
}

pub fn product_blocks() -> Counts {
    let layouts = [
        "--layout=tp4 --rows=1,8,32 --prefill=0",
        "--layout=dp4 --rows=32,80,320 --prefill=0",
        "--layout=pp4 --rows=1 --prefill=512,2048",
    ];
    let mut blocks = Vec::new();
    for flags in layouts {
        // Without a ledger, the graphs would lose the events that the report needs.
        let ledger = Ledger::default();
        let report = bench(V4, flags, &[ledger.variable(), ("EMULATED_EXECUTION", "none")]);
        let steps =
            ["decode", "prefill"].into_iter().flat_map(|kind| report[kind].as_array().unwrap());
        for own in steps.flat_map(|step| step["kernels"].as_array().unwrap()) {
            let bytes = own["bytes"].as_f64().unwrap() / own["launches"].as_f64().unwrap();
            if own["name"] == "multiply" && bytes > LARGE_PRODUCT_BYTES {
                blocks.push((
                    own["blocks"].as_u64().unwrap(),
                    format!("{} with {flags}", own["shape"]),
                ));
            }
        }
    }
    let (fewest, product) = blocks.into_iter().min().unwrap();
    println!("The large product with the fewest blocks has {fewest}: {product}");
    vec![("products.idle_multiprocessors", MULTIPROCESSORS.saturating_sub(fewest) as f64)]
}
