//! Speculation changes no token and no logprob, however often its drafts are accepted.

use baton_tests::*;
use serde_json::{Value, json};

/// A bias keeps each reply to two tokens, so that drafts are many. The gap between their biases
/// sets how many are right, and the penalty makes each draw depend on the drafts before it.
pub fn requests(count: usize, tokens: usize) -> Vec<Value> {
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
pub fn two_turns(cluster: &Cluster, request: &Value) -> [Output; 2] {
    let first = cluster.complete(request);
    let mut next = request.clone();
    next["prompt"].as_array_mut().unwrap().extend(first.tokens.iter().map(|&token| json!(token)));
    next["max_tokens"] = 5.into();
    [first, cluster.complete(&next)]
}

pub const WITH_MTP: [&str; 3] = [TINY_V4, "dsv4-tiny-nvfp4", TINY_GLM];

/// How many tokens were drafted, and how many of them were accepted.
pub fn tally(cluster: &Cluster) -> [f64; 2] {
    ["total", "accepted_total"]
        .map(|name| cluster.metric(&format!("baton_draft_tokens_{name}"), ""))
}

/// Its DSpark always drafts token 30, so a request's bias chooses the share that is right.
pub fn constant_drafter(model: &str) -> Checkpoint {
    let one = half_of(1.0);
    let (names, vocabulary) =
        if model == V41 { (["embed", "head"], 416) } else { (["markov_w1", "markov_w2"], 384) };
    let [table, projection] = names.map(|name| format!("mtp.2.markov_head.{name}.weight"));
    Checkpoint::copy_of(model).edit(&table, |_, bytes| bytes.as_chunks_mut().0.fill(one)).edit(
        &projection,
        |_, bytes| {
            let rank = bytes.len() / 2 / vocabulary;
            bytes.fill(0);
            bytes.as_chunks_mut().0[30 * rank..][..rank].fill(one);
        },
    )
}

/// The bytes of a bf16.
fn half_of(value: f32) -> [u8; 2] {
    ((value.to_bits() >> 16) as u16).to_le_bytes()
}

pub fn compare(model: &str, flags: &str, ways: &[&str], requests: &[Value]) {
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

pub fn check_dspark(model: &str, flags: &str, count: usize, tokens: usize) {
    let mut requests = requests(count, tokens);
    // With even odds, even two short replies have drafts that are wrong.
    requests[1]["logit_bias"]["30"] = 90.into();
    compare(constant_drafter(model).path(), flags, &["dspark"], &requests);
}

/// Its reply is a run of one token, which n-grams expect to end as the prompt's longer run did.
fn misleading_request() -> Value {
    let mut request = Output::request(&[&[30; 20][..], &[40, 41], &[30; 10]].concat(), 40, None);
    request["logit_bias"] = json!({"30": 100});
    request
}

#[test]
fn each_family_gives_the_same_bits() {
    // A real model may prefer one token so much that only the last request has wrong drafts.
    compare(SMOLLM2, "", &["ngram"], &[requests(3, 40), vec![misleading_request()]].concat());
    compare(&fixture("glm52-tiny-bf16"), "", &["ngram"], &requests(8, 300));
    for model in &WITH_MTP {
        check(model, "", 8, 300);
    }
    check_dspark(DSPARK, "", 8, 300);
}

#[test]
fn so_it_does_on_two_ranks_with_few_pages_snapshots_and_places() {
    let flags = "--tp 2 --cache-dtype fp8 --cache-tokens 1024 --cache-snapshots 2 --max-running 6";
    for model in &[TINY_V4, TINY_GLM] {
        check(model, flags, 8, 300);
    }
    check_dspark(DSPARK, flags, 8, 160);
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
    for model in [TINY_V4, TINY_GLM] {
        compare(&fixture(model), "", &["ngram", "mtp"], &requests);
    }
    compare(&fixture(DSPARK), "", &["dspark"], &requests[..2]);
}

#[test]
fn so_it_does_where_a_stop_string_ends_within_a_draft() {
    let model = constant_drafter(DSPARK);
    let mut requests = requests(4, 100);
    let cluster = Cluster::up(model.path(), "--speculate off");
    let text =
        cluster.post("/detokenize", &json!({"tokens": [30, 30, 30, 30, 31]}))["prompt"].take();
    requests.iter_mut().for_each(|request| request["stop"] = json!([text]));
    assert!(requests.iter().any(|request| cluster.complete(request).tokens.len() < 100));
    compare(model.path(), "", &["ngram", "dspark"], &requests);
}

#[test]
fn so_it_does_through_a_failover() {
    for (model, way) in [(DSPARK, "dspark"), (TINY_V4, "mtp")] {
        let workers = ["prefill", "decode-a", "decode-b"];
        let mut fleet = Fleet::plan(&fixture(model), &workers, &format!("--speculate {way}"));
        workers.iter().for_each(|worker| fleet.start(worker, "", &[]));
        fleet.settle();
        let mut reply = EndlessReply::start(&fleet, &prompt(1, 50));
        fleet.kill(&fleet.busy_decode_worker());
        reply.read_until("the reply moved", || fleet.metric("baton_failovers_total", "") == 1.);
        reply.read(100);
        reply.check_against(&Cluster::up(&fixture(model), "--prefill 0 --speculate off"));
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
