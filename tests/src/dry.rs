//! Real models' shapes on emulated GPUs that execute nothing.

use std::sync::Arc;

use serde_json::json;

use crate::{Client, Cluster, Ledger, programs, shapes};

/// What an RTX PRO 6000 reports.
pub const GPU: [(&str, &str); 2] = [("EMULATED_CARD_MB", "97887"), ("EMULATED_SMS", "188")];

/// The emulator's folder. This process itself may have the real NVRTC on its path.
pub fn emulator() -> String {
    programs().with_file_name("emulator").to_str().unwrap().into()
}

/// A cluster with dummy weights, on GPUs that execute nothing.
pub fn dry_cluster(model: &str, flags: &str) -> (Cluster, Ledger) {
    let ledger = Ledger::default();
    let flags = format!("--device cuda --load-format dummy --skip-self-test=true {flags}");
    let variables = [
        ("LD_LIBRARY_PATH", &*emulator()),
        GPU[0],
        GPU[1],
        ("EMULATED_EXECUTION", "none"),
        // About a real step's time. Faster tokens would swamp a router that is not optimised.
        ("EMULATED_GRAPH_MS", "25"),
        ledger.variable(),
    ];
    (Cluster::up_with(&shapes(model), &flags, &variables), ledger)
}

/// A reply that goes on until it is dropped. This returns once it has begun. It is read all the
/// while, since a worker pauses a reply that nobody reads.
pub fn background_reply(client: &Client, prompt: &[u32]) -> Arc<()> {
    let request = json!({"prompt": prompt, "max_tokens": 100_000, "ignore_eos": true});
    let mut events = client.stream("/v1/completions", &request);
    events.next().unwrap();
    let reply = Arc::new(());
    let wanted = Arc::downgrade(&reply);
    std::thread::spawn(move || events.take_while(|_| wanted.strong_count() > 0).count());
    reply
}
