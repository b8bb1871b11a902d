//! The same request gives the same bits, whatever else goes on.

use baton_tests::*;
use serde_json::Value;

/// Greedy and sampled requests, with prompts of these lengths.
fn requests(lengths: impl IntoIterator<Item = usize>, tokens: usize) -> Vec<Value> {
    let request =
        |(at, length)| Output::request(&prompt(at, length), tokens, (at % 2 == 0).then_some(at));
    lengths.into_iter().enumerate().map(request).collect()
}

#[test]
fn smollm2_gives_the_same_bits_in_any_company_chunking_or_topology() {
    let requests = requests([15, 16, 17, 18, 66, 33].into_iter().chain(1..=26), 20);
    let (watched, crowd) = (&requests[..6], &requests[..]);
    let cluster = Cluster::up(SMOLLM2, "--threads 2");
    let alone: Vec<_> = watched.iter().map(|request| cluster.complete(request)).collect();
    assert_eq!(at_once(crowd, |request| cluster.complete(request))[..6], alone);

    for flags in ["--threads 1 --chunk-tokens 7", "--prefill 0 --chunk-tokens 33 --cache-tokens 96"]
    {
        let cluster = Cluster::up(SMOLLM2, flags);
        assert_eq!(at_once(watched, |request| cluster.complete(request)), alone, "{flags}");
        let preempted = cluster.metric("baton_preemptions_total", "") > 0.;
        assert_eq!(preempted, flags.contains("--cache-tokens"), "{flags}");
        cluster.settle();
    }
}
