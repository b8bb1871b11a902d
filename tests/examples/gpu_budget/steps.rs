//! What single steps of V4-Flash cost, at 32k of context on four GPUs for each role.

use baton_tests::*;
use serde_json::Value;

use crate::Counts;

const CONTEXT: usize = 32_000;
pub const STREAMS: u64 = 80;
const PAGE_TOKENS: usize = 128;
const STEPS: usize = 100;

/// A count of nothing would mean that the ledger has lost track of what it counts.
pub fn some(count: u64) -> f64 {
    assert!(count > 0);
    count as f64
}

fn median(counts: impl Iterator<Item = u64>) -> u64 {
    let mut counts = Vec::from_iter(counts);
    counts.sort_unstable();
    counts[counts.len() / 2]
}

/// The worst GPU's median. A call falls on a neighbouring step now and then, with two in flight.
fn typical(steps: &[&Entry], count: fn(&Entry) -> u64) -> u64 {
    let of_gpu = |gpu| median(steps.iter().filter(|step| step.gpu == gpu).map(|step| count(step)));
    steps.iter().map(|step| of_gpu(step.gpu)).max().unwrap()
}

/// Of the first decode GPU, which must be running one reply that has begun.
fn calls_per_page(ledger: &mut Ledger) -> u64 {
    // The room's own checks fall on the first steps.
    const SKIPPED: usize = 8;
    let is_own = |step: &Entry| step.gpu == 4 && step.is_graph;
    let entries = ledger.until(SKIPPED + 2 * PAGE_TOKENS, is_own);
    let calls =
        Vec::from_iter(entries.iter().filter(|step| is_own(step)).map(|step| step.page_calls));
    // The median, since a call that falls a step late puts parts of two pages into one window.
    median(calls[SKIPPED..].windows(PAGE_TOKENS).map(|page| page.iter().sum()))
}

/// Through the router and rooms. The prefill worker has the first four GPUs.
pub fn eighty_streams() -> Counts {
    let (cluster, mut ledger) =
        dry_cluster("dsv4-flash", "--prefill-layout pp4 --decode-layout dp4 --cache-tokens 131072");
    let prompt = prompt(0, CONTEXT);
    let mut replies = vec![background_reply(&cluster, &prompt)];
    let first_reply = ledger.news();
    // Only the first stage knows a step's rows, and the first step of each is a whole chunk.
    let first_step = |gpu| {
        first_reply.iter().filter(|step| step.gpu == gpu && step.event == "step").nth(1).unwrap()
    };
    let per_token =
        (1..4).map(|gpu| first_step(gpu).peer_bytes / first_step(0).rows).max().unwrap();

    let page_calls = calls_per_page(&mut ledger);

    replies.extend(at_once(1..STREAMS, |_| background_reply(&cluster, &prompt)));
    ledger.news();
    let is_full = |step: &Entry| step.gpu >= 4 && step.rows == STREAMS / 4;
    let entries = ledger.until(4 * STEPS, is_full);
    let steps = Vec::from_iter(entries.iter().filter(|step| is_full(step)));
    let config = std::fs::read(shapes("dsv4-flash") + "/config.json").unwrap();
    let layers = serde_json::from_slice::<Value>(&config).unwrap()["num_hidden_layers"].as_u64();
    let received = typical(&steps, |step| step.peer_bytes);
    vec![
        ("prefill.peer_bytes_per_token", some(per_token)),
        ("decode.driver_calls", some(typical(&steps, |step| step.driver_calls))),
        ("decode.driver_calls_per_page", some(page_calls)),
        ("decode.waits", some(typical(&steps, |step| step.waits))),
        ("decode.peer_bytes_per_row_layer", some(received / STREAMS / layers.unwrap())),
    ]
}

/// GPUs that execute nothing always draw and draft token 0, so every draft is accepted. A page's
/// end has its snapshot, with or without drafts, and the median leaves that out.
pub fn speculation() -> Counts {
    let flags = "--tp 4 --prefill 0 --speculate dspark --max-context 65536";
    let (cluster, mut ledger) = dry_cluster("dsv4-flash-0731", flags);
    let _reply = background_reply(&cluster, &prompt(0, CONTEXT));
    let has_drafts = |step: &Entry| step.is_graph && step.rows > 8;
    let entries = ledger.until(4 * STEPS, has_drafts);
    let steps = Vec::from_iter(entries.iter().filter(|step| has_drafts(step)));
    vec![("speculation.state_copy_bytes", typical(&steps, |step| step.copied_bytes) as f64)]
}
