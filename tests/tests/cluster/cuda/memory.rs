//! What a worker takes of its GPUs and its host, and when.

use baton_tests::*;

use super::{CUDA, refusal};

const DRY: (&str, &str) = ("EMULATED_EXECUTION", "none");

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn no_traffic_allocates_loads_or_captures_anything() {
    let mut ledger = Ledger::default();
    // The sampler's memory follows the vocabulary, and must outgrow that of the step.
    let model = Checkpoint::config_of(TINY_V4).configure("vocab_size", 129_280.into());
    let flags = format!("{CUDA} --prefill 0 --tp 2 --load-format dummy --skip-self-test=true");
    let cluster = Cluster::up_with(model.path(), &flags, &[ledger.variable(), DRY]);
    ledger.news();
    for (choices, tokens) in [(1, 3), (2, 3), (9, 300), (1, 3000)] {
        let mut request = Output::request(&prompt(0, tokens), 4, Some(1));
        request["n"] = choices.into();
        cluster.complete(&request);
    }
    let entries = ledger.news();
    assert!(entries.iter().any(|step| step.is_graph && step.gpu == 1));
    assert_eq!(late_setup(&entries), [0; 3]);
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn the_chunk_follows_the_device_unless_it_is_set() {
    for (flags, gpu_mb, tokens) in [
        ("--device cpu", "1024", "256"),
        ("--device cuda", "8192", "512"),
        ("--device cuda", "97887", "2048"),
        ("--device cuda --chunk-tokens 100", "97887", "100"),
    ] {
        let flags = format!("{flags} --prefill 0 --cache-tokens 8192 --skip-self-test=true");
        let variables = [("EMULATED_CARD_MB", gpu_mb), DRY];
        let info = Cluster::up_with(&fixture(TINY_V4), &flags, &variables).get("/server_info");
        assert_eq!(info["workers"][0]["settings"]["chunk-tokens"]["value"], tokens, "{flags}");
    }
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn a_pool_that_the_gpu_or_the_host_cannot_hold_is_refused() {
    let flags = "--device cuda --cache-tokens 4000000000";
    for (gpu_mb, place) in [("1024", "a card"), ("8000000", "the host")] {
        let line = refusal(flags, &[("EMULATED_CARD_MB", gpu_mb), ("EMULATED_CARDS", "2")]);
        assert!(line.contains(place) && line.contains("--cache-tokens"), "{line}");
    }
}
