//! Sends a worker with its default KV cache through every size of step, and watches its memory.

use std::collections::BTreeSet;

use baton_tests::*;

use crate::Counts;

const MOST_RUNNING: usize = 128;

pub fn count() -> Counts {
    let swept = [("dsv4-flash", 4), ("glm5-nvfp4", 8)].map(|(model, gpus)| sweep(model, gpus));
    let peak = swept.iter().flatten().map(|entry| entry.peak_bytes).max().unwrap();
    let late = swept.map(|entries| late_setup(&entries));
    let worst = |at: usize| late.iter().map(|counts| counts[at]).max().unwrap() as f64;
    vec![
        ("peak_card_bytes", peak as f64),
        ("decode.allocations_after_start", worst(0)),
        ("decode.modules_after_start", worst(1)),
        ("decode.captures_after_start", worst(2)),
    ]
}

/// Gives the ledger from when the worker was ready. One long reply sets each step's context, and
/// short ones beside it set the rows.
fn sweep(model: &str, gpus: usize) -> Vec<Entry> {
    let flags = format!("--tp {gpus} --prefill 0 --chunk-tokens 8192 --max-running {MOST_RUNNING}");
    let (cluster, mut ledger) = dry_cluster(model, &flags);
    let is_capture = |entry: &&Entry| entry.event == "capture" && entry.gpu == 0;
    let graphs = ledger.news().iter().filter(is_capture).count();
    let longest = cluster.get("/server_info")["workers"][0]["max_context"].as_u64().unwrap();

    let mut entries = Vec::new();
    let mut replayed = BTreeSet::new();
    let lengths = [1].into_iter().chain((0..).map(|power| 2048 << (2 * power)));
    for length in lengths.take_while(|&length| length < longest) {
        let mut replies = vec![background_reply(&cluster, &prompt(0, length as usize))];
        replies
            .extend(at_once(1..MOST_RUNNING, |seed| background_reply(&cluster, &prompt(seed, 2))));
        for running in (1..=MOST_RUNNING)
            .rev()
            .filter(|&count| count < 4 || count % 8 == 0 || count < 32 && count % 4 == 0)
        {
            replies.truncate(running);
            eventually("the others ended", || cluster.workers()[0]["jobs"] == running);
            entries.extend(ledger.news());
            // The first two may have been planned before that.
            let news = ledger.until(3, |step| step.gpu == 0);
            let last = news.iter().rfind(|step| step.gpu == 0).unwrap();
            assert!(last.is_graph, "{model}: {last:?}");
            replayed.insert((length, last.rows));
            entries.extend(news);
        }
    }
    assert_eq!(replayed.len(), graphs, "{model}: the sweep must replay every graph");
    entries
}
