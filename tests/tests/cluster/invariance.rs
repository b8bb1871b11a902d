//! The same request gives the same bits, whatever else goes on.

use baton_tests::*;
use serde_json::Value;

/// Greedy and sampled requests, with prompts of these lengths.
pub fn requests(lengths: impl IntoIterator<Item = usize>, tokens: usize) -> Vec<Value> {
    let request =
        |(at, length)| Output::request(&prompt(at, length), tokens, (at % 2 == 0).then_some(at));
    lengths.into_iter().enumerate().map(request).collect()
}

/// Decode is paused until every request has been placed, so that none ends before the last comes.
fn complete_together(cluster: &Cluster, requests: &[Value]) -> Vec<Output> {
    let placed = || cluster.try_metric("baton_placements_total", "decode-0").unwrap_or(0.);
    let all = placed() + requests.len() as f64;
    std::thread::scope(|scope| {
        let paused = cluster.pause_after("decode-0", 0);
        let replies = scope.spawn(|| at_once(requests, |request| cluster.complete(request)));
        eventually("every request was placed", || placed() >= all);
        drop(paused);
        replies.join().unwrap()
    })
}

#[test]
fn smollm2_gives_the_same_bits_in_any_company_chunking_or_topology() {
    // No two of the first six can finish together in a KV cache of 112 tokens.
    let requests = requests([15, 16, 17, 18, 66, 33].into_iter().chain(1..=26), 36);
    let watched = &requests[..6];
    let cluster = Cluster::up(SMOLLM2, &format!("--threads 2 {FAILPOINTS}"));
    let alone: Vec<_> = watched.iter().map(|request| cluster.complete(request)).collect();
    let crowd = Vec::from_iter(requests.iter().map(Output::cold));
    assert_eq!(complete_together(&cluster, &crowd)[..6], alone);

    for flags in
        ["--threads 1 --chunk-tokens 7", "--prefill 0 --chunk-tokens 33 --cache-tokens 112"]
    {
        let cluster = Cluster::up(SMOLLM2, &format!("{flags} {FAILPOINTS}"));
        assert_eq!(complete_together(&cluster, watched), alone, "{flags}");
        let preempted = cluster.metric("baton_preemptions_total", "") > 0.;
        assert_eq!(preempted, flags.contains("--cache-tokens"), "{flags}");
        cluster.settle();
    }
}

/// The harness fills new pages with NaN, so a read of an unused slot would fail its request.
#[test]
fn each_model_and_cache_format_gives_the_same_bits_on_each_side_of_every_boundary() {
    // A room holds all of a prompt but its last token, hence the two lengths past each boundary.
    let boundaries = [4, 8, 48, 64, 96, 128, 256].into_iter().flat_map(|at| at - 1..=at + 2);
    let requests = requests([1, 2, 120, 250].into_iter().chain(boundaries), 10);
    let formats = ["f32", "bf16", "fp8", "fp8 --index-dtype fp8", "f32 --index-dtype fp8"];
    let pairs = TINY_MODELS.into_iter().flat_map(|model| formats.map(|format| (model, format)));
    for (model, format) in pairs {
        let up = |flags| Cluster::up(&fixture(model), &format!("--cache-dtype {format} {flags}"));
        let cluster = up("--prefill 0 --threads 1 --chunk-tokens 512");
        let alone: Vec<_> = requests.iter().map(|request| cluster.complete(request)).collect();
        let cluster = up("--threads 2 --chunk-tokens 37");
        assert_eq!(
            at_once(&requests, |request| cluster.complete(request)),
            alone,
            "{model} {format}"
        );
        assert_eq!(cluster.audit()["matched"], requests.len() - 1);
    }
}

#[test]
fn a_reply_that_is_preempted_and_computed_again_keeps_its_bits() {
    let requests = requests(100..108, 200);
    for model in [TINY_V4, TINY_GLM] {
        let roomy = Cluster::up(&fixture(model), "");
        let tight = Cluster::up(&fixture(model), &format!("--cache-tokens 640 {FAILPOINTS}"));
        let wanted = at_once(&requests, |request| roomy.complete(request));
        assert_eq!(complete_together(&tight, &requests), wanted);
        assert!(tight.metric("baton_preemptions_total", "") > 0.);
        tight.settle();
    }
}

#[test]
fn the_whole_state_of_an_80_000_token_prompt_crosses_in_a_room() {
    let cluster = Cluster::up(&fixture(AGENT), "--max-context 81000");
    assert_eq!(cluster.complete(&Output::request(&prompt(0, 80_000), 4, None)).tokens.len(), 4);

    assert_eq!(cluster.audit()["matched"], 1);
    let pools = cluster.records()[0]["contents"]["pools"].take();
    let pools = pools
        .as_array()
        .unwrap()
        .iter()
        .map(|pool| (pool["name"].as_str().unwrap(), pool["pages"].as_u64().unwrap()));
    assert_eq!(
        Vec::from_iter(pools),
        [
            ("csa_kv", 625),
            ("index_k", 625),
            ("hca_kv", 625),
            // The snapshot at the last whole page, and the state.
            ("window", 2),
            ("compressor_carry", 2)
        ]
    );
}
