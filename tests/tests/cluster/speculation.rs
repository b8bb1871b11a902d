//! Speculation changes no token and no logprob, however often its guesses are right.

use baton_tests::*;
use serde_json::{Value, json};

/// A bias keeps each reply to two tokens, so that guesses are many. The gap between their biases
/// sets how many are right, and the penalty makes each draw depend on the guesses before it.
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
    let (first, mut next) = (cluster.complete(request), request.clone());
    next["prompt"].as_array_mut().unwrap().extend(first.tokens.iter().map(|&token| json!(token)));
    next["max_tokens"] = 5.into();
    [first, cluster.complete(&next)]
}

pub fn check(model: &str, flags: &str, count: usize, tokens: usize) {
    let requests = requests(count, tokens);
    let [off, ngram] =
        ["off", "ngram"].map(|how| Cluster::up(model, &format!("--speculate {how} {flags}")));
    let [wanted, found] =
        [&off, &ngram].map(|cluster| at_once(&requests, |request| two_turns(cluster, request)));
    assert_eq!(found, wanted, "{model} {flags}");
    let [drafted, accepted] = ["total", "accepted_total"]
        .map(|name| ngram.metric(&format!("baton_draft_tokens_{name}"), ""));
    assert!(0. < accepted && accepted < drafted, "{model}: {accepted} of {drafted}");
    assert_eq!(off.metric("baton_draft_tokens_total", ""), 0.);
    ngram.settle();
}

#[test]
fn each_family_gives_the_same_bits() {
    check(SMOLLM2, "", 3, 40);
    for model in [TINY_V4, "dsv4-tiny-nvfp4", "glm5-tiny-bf16", "glm52-tiny-bf16"] {
        check(&fixture(model), "", 8, 300);
    }
}

#[test]
fn so_it_does_on_two_ranks_with_few_pages_snapshots_and_places() {
    let flags = "--tp 2 --cache-dtype fp8 --cache-tokens 1024 --cache-snapshots 2 --max-running 6";
    for model in [TINY_V4, "glm5-tiny-bf16"] {
        check(&fixture(model), flags, 8, 300);
    }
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
