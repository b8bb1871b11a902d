//! Two steps in flight, and the graphs that decode steps run in.

use baton_tests::*;
use serde_json::{Value, json};

use super::up;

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
fn every_step_of_eighty_streams_is_a_graph_although_some_drafts_are_rejected() {
    for (model, streams) in [(TINY_V4, 80), (TINY_GLM, 4)] {
        let mut ledger = Ledger::default();
        let flags =
            &format!("--device cuda --max-context 256 --prefill 0 --speculate mtp {FAILPOINTS}");
        let cluster = Cluster::up_with(&fixture(model), flags, &[ledger.variable()]);
        let pause = cluster.pause_after("decode-0", 0);
        let short = |seed| {
            let mut request = request(seed);
            request["prompt"] = json!([30 + seed % 3]);
            request["max_tokens"] = 7.into();
            cluster.complete(&request)
        };
        std::thread::scope(|scope| {
            scope.spawn(|| at_once(0..streams, short));
            eventually("all had come", || {
                cluster.supervisor.log().matches(" placed ").count() == streams
            });
            drop(pause);
        });
        let [drafted, accepted] = crate::speculation::tally(&cluster);
        assert!(0. < accepted && accepted < drafted, "{model}: {accepted} of {drafted}");

        let entries = ledger.news();
        let steps = Vec::from_iter(
            entries.iter().skip_while(|step| !step.is_graph).filter(|step| step.rows > 0),
        );
        assert!(steps.iter().all(|step| step.is_graph), "{model}");
        assert!(steps.iter().any(|step| step.rows > streams as u64), "{model}");
    }
}
