//! Pipelines and data-parallel ranks, on emulated GPUs.

use baton_tests::*;
use serde_json::json;

use super::{CUDA, up};
use crate::layouts::Traffic;

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn every_layout_gives_the_bits_of_one_gpu() {
    let flags =
        |parts| format!("{CUDA} --sum-parts {parts} --chunk-tokens 50 --skip-self-test true");
    let traffic = Traffic(&[2, 7, 30, 126], 4);
    traffic.compare(&fixture(TINY_V4), &flags(2), &["tp2 dp2", "pp2 tp2", "dp2 pp2"]);
    Traffic(&[3, 9, 63], 3).compare(&fixture(TINY_GLM), &flags(4), &["pp4 dp4", "tp4 pp4"]);
    Traffic(&[3, 33], 3).compare(&fixture("qwen3-moe-tiny"), &flags(2), &["pp2 dp2", "tp2 tp2"]);
    let flags = flags(4) + " --block-scaled-mma";
    Traffic(&[3, 9], 3).compare(&fixture("dsv4-tiny-native"), &flags, &["pp4 dp4"]);
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn a_pipeline_into_data_parallel_ranks_stays_near_the_goldens() {
    let model = "glm52-tiny-bf16";
    check_near_goldens(&up(model, "--prefill-layout pp3 --decode-layout dp2"), model);
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn drafts_change_no_bit_on_either() {
    for layout in ["dp2", "pp2"] {
        let flags = format!("{CUDA} --prefill 0 --decode-layout {layout} --skip-self-test true");
        crate::speculation::check_dspark(DSPARK, &flags, 2, 12);
    }
}

/// Waits until all the prompts hold their pages at once.
fn admit(model: &str, layout: &str, prompts: usize, tokens: usize) {
    let (cluster, _ledger) = dry_cluster(model, &format!("--prefill 0 --decode-layout {layout}"));
    let send = |seed| {
        let body = json!({"prompt": prompt(seed, tokens), "max_tokens": 500, "ignore_eos": true});
        cluster.send_unread("/v1/completions", &body)
    };
    let _connections = Vec::from_iter((0..prompts).map(send));
    eventually("all were running", || cluster.metric("baton_jobs", "running") == prompts as f64);
    let worker = cluster.get("/server_info")["workers"][0].take();
    println!(
        "{model} on {layout}: {} pages, a context of {}",
        worker["pages"]["total"], worker["max_context"]
    );
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn four_cards_hold_eighty_long_sessions_of_v4_and_eight_a_whole_context_of_glm() {
    admit("dsv4-flash", "dp4", 80, 80_000);
    admit("glm52-nvfp4", "pp8", 1, 1_048_000);
}
