//! Speculation changes no token and no logprob, however often its drafts are accepted.

use baton_tests::*;
use serde_json::{Value, json};

/// A bias keeps each reply to two tokens, so that drafts are many. The gap between their biases
/// sets how many are right, and the penalty makes each draw depend on the drafts before it.
fn requests(count: usize, tokens: usize) -> Vec<Value> {
    let request = |at: usize| {
        let mut request = Output::request(&prompt(at, 100 + at), tokens, (at > 0).then_some(at));
        request["logit_bias"] = json!({"30": 90 + at % 4 * 2, "31": 90});
        request["frequency_penalty"] = json!(0.02);
        request["temperature"] = json!(at.min(2));
        request
    };
    (0..count).map(request).collect()
}

/// The next turn runs on the pages and the snapshot that the reply has left.
fn two_turns(cluster: &Cluster, request: &Value) -> [Output; 2] {
    let first = cluster.complete(request);
    let mut next = request.clone();
    next["prompt"].as_array_mut().unwrap().extend(first.tokens.iter().map(|&token| json!(token)));
    next["max_tokens"] = 5.into();
    [first, cluster.complete(&next)]
}

const WITH_MTP: [&str; 3] = [TINY_V4, "dsv4-tiny-nvfp4", "glm5-tiny-bf16"];

/// How many tokens were drafted, and how many of them were accepted.
fn tally(cluster: &Cluster) -> [f64; 2] {
    ["total", "accepted_total"]
        .map(|name| cluster.metric(&format!("baton_draft_tokens_{name}"), ""))
}

fn compare(model: &str, flags: &str, ways: &[&str], requests: &[Value]) {
    let run = |way: &str| {
        let cluster = Cluster::up(model, &format!("--speculate {way} {flags}"));
        let outputs = at_once(requests, |request| two_turns(&cluster, request));
        cluster.settle();
        (outputs, tally(&cluster))
    };
    let (wanted, none) = run("off");
    assert_eq!(none, [0.; 2]);
    for way in ways {
        let (found, [drafted, accepted]) = run(way);
        assert_eq!(found, wanted, "{model} {way} {flags}");
        assert!(0. < accepted && accepted < drafted, "{model} {way}: {accepted} of {drafted}");
    }
}

pub fn check(model: &str, flags: &str, count: usize, tokens: usize) {
    compare(&fixture(model), flags, &["ngram", "mtp"], &requests(count, tokens));
}

#[test]
fn each_family_gives_the_same_bits() {
    compare(SMOLLM2, "", &["ngram"], &requests(3, 40));
    compare(&fixture("glm52-tiny-bf16"), "", &["ngram"], &requests(8, 300));
    for model in &WITH_MTP {
        check(model, "", 8, 300);
    }
}

#[test]
fn so_it_does_on_two_ranks_with_few_pages_snapshots_and_places() {
    let flags = "--tp 2 --cache-dtype fp8 --cache-tokens 1024 --cache-snapshots 2 --max-running 6";
    for model in &[TINY_V4, "glm5-tiny-bf16"] {
        check(model, flags, 8, 300);
    }
}

#[test]
fn so_it_does_under_a_grammar() {
    let item = json!({"enum": ["left", "lift", [true, 10]]});
    let schema = json!({"type": "array", "items": item, "minItems": 25, "maxItems": 30});
    let requests = [0, 1, 2, 3].map(|seed| {
        let mut request = Output::request(&prompt(seed, 100), 400, Some(seed));
        request["response_format"] =
            json!({"type": "json_schema", "json_schema": {"schema": schema}});
        request
    });
    for model in [TINY_V4, "glm5-tiny-bf16"] {
        compare(&fixture(model), "", &["ngram", "mtp"], &requests);
    }
}

/// A bias leaves only the two rivals, so the count of accepted drafts tells which one was drafted.
#[test]
fn the_block_drafts_as_the_reference_does_after_any_chunks_rooms_and_cache_hits() {
    for (model, flags) in
        WITH_MTP.into_iter().flat_map(|m| [(m, "--chunk-tokens 7"), (m, "--tp 2")])
    {
        let golden = std::fs::read_to_string(fixture(model) + "/mtp.json").unwrap();
        let golden: Value = golden.parse().unwrap();
        let cluster =
            Cluster::up(&fixture(model), &format!("--speculate mtp --cache-dtype f32 {flags}"));
        let mut wanted = [0.; 2];
        for case in golden["cases"].as_array().unwrap() {
            let mut request = Output::request(&[], 2, None);
            request["prompt"] = json!(
                golden["ids"].as_array().unwrap()[..case["tokens"].as_u64().unwrap() as usize]
            );
            request["logit_bias"] =
                json!({golden["rivals"][0].to_string(): 90, golden["rivals"][1].to_string(): 90});
            let is_right = case["guess"] == cluster.complete(&request).tokens[0];
            wanted = [wanted[0] + 1., wanted[1] + f64::from(is_right)];
            assert_eq!(tally(&cluster), wanted, "{model} {flags} {case}");
        }
        assert_eq!(wanted[0], 40.);
    }
}

#[test]
fn a_model_without_the_block_is_refused() {
    let state = tempfile::tempdir().unwrap();
    let flags = ["--speculate=mtp", "--port=0", "--model", SMOLLM2, "--state-dir"];
    let line = complaint(program("baton-decode").args(flags).arg(state.path()));
    assert!(line.contains("no MTP block"), "{line}");
}

#[test]
fn a_reply_ends_at_its_stop_token_although_the_context_goes_on() {
    let cluster = Cluster::up(SMOLLM2, "--speculate ngram");
    let mut request = Output::request(&[], 9, None);
    request["prompt"] = ("red fox, old oak, blue jay and wet dog. ".repeat(3) + "red fox,").into();
    let quoted = cluster.complete(&request).tokens;
    assert!(cluster.metric("baton_draft_tokens_accepted_total", "") >= 6.);
    request["stop_token_ids"] = json!([quoted[4]]);
    assert_eq!(cluster.complete(&request).tokens, quoted[..=4]);
}
