//! Two steps in flight, and the graphs that decode steps run in.

use baton_tests::*;
use serde_json::{Value, json};

use super::{CUDA, up};

/// Sampled with a penalty, from few enough tokens that stops and drafts are common.
fn request(seed: usize) -> Value {
    let mut request = Output::request(&prompt(seed, 118 + seed), 16, Some(seed));
    request["logit_bias"] = json!({"30": 92, "31": 90, "32": 90});
    request
}

/// A worker that speculates has one step in flight, and its drafts change no bit.
#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn a_second_step_in_flight_changes_no_stop_grammar_penalty_or_preempted_reply() {
    let mut requests = [0, 1, 2, 3].map(request);
    requests[1]["stop_token_ids"] = json!([32]);
    let schema = json!({"type": "array", "items": {"enum": ["left", [true, 10]]}, "maxItems": 2});
    requests[2]["logit_bias"].take();
    requests[2]["response_format"] =
        json!({"type": "json_schema", "json_schema": {"schema": schema}});

    let one_step = up(TINY_V4, "--prefill 0 --speculate ngram");
    let wanted = Vec::from_iter(requests.iter().map(|request| one_step.complete(request)));
    assert!(wanted[1].tokens.len() < 16, "the stop token never came");

    // Each of the four needs a second page, and there are five.
    let two_steps = Cluster::up(&fixture(TINY_V4), "--device cuda --prefill 0 --cache-tokens 640");
    let mut cancelled = two_steps.stream("/v1/completions", &Output::request(&[7], 600, Some(1)));
    cancelled.next().unwrap();
    drop(cancelled);
    assert_eq!(at_once(&requests, |request| two_steps.complete(request)), wanted);
    assert!(two_steps.metric("baton_preemptions_total", "") > 0.);
    two_steps.settle();
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn a_rejected_draft_keeps_the_batch_on_its_graph() {
    for (model, way) in [(TINY_V4, "ngram"), ("glm5-tiny-bf16", "mtp")] {
        let mut ledger = Ledger::default();
        let flags = format!("{CUDA} --prefill 0 --speculate {way}");
        let cluster = Cluster::up_with(&fixture(model), &flags, &[ledger.variable()]);
        let mut request = request(0);
        request["prompt"] = json!([30, 31, 30, 30, 32, 30, 31]);
        request["max_tokens"] = 40.into();
        cluster.complete(&request);
        let count = |name| cluster.metric(&format!("baton_draft_tokens_{name}"), "");
        assert!(count("accepted_total") < count("total"), "no draft was rejected");

        let entries = ledger.news();
        let steps = Vec::from_iter(entries.iter().filter(|step| step.rows > 0));
        let eager = steps.iter().skip_while(|step| !step.is_graph);
        assert_eq!(eager.filter(|step| !step.is_graph).count(), 0, "{model}");
        assert!(steps.iter().filter(|step| step.is_graph).count() > 10);
    }
}
