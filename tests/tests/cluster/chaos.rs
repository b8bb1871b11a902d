//! Eighty conversations, while workers are killed and frozen and clients hang up.

use baton_tests::*;
use rustix::process::Signal;

fn no_reply_differs_and_no_page_leaks(variables: &[(&str, &str)]) {
    let model = fixture(TINY_V4);
    let sessions = Sessions::record(&Cluster::up(&model, "--prefill 0"));
    let cluster =
        Cluster::up_with(&model, "--prefill 2 --decode 2 --threads 1 --chunk-tokens 32", variables);
    let replies = sessions.replay(&cluster, || {
        for (id, blow) in [
            ("decode-0", Signal::KILL),
            ("prefill-0", Signal::KILL),
            ("prefill-1", Signal::STOP),
            ("decode-1", Signal::STOP),
            ("prefill-0", Signal::TERM),
            ("decode-1", Signal::KILL),
        ] {
            let worker = || cluster.worker(id);
            eventually("it was busy", || {
                worker()["state"] == "ready" && worker()["pages"]["in_use"] != 0
            });
            let pid = cluster.pid_of(id);
            signal(pid, blow);
            if blow == Signal::STOP {
                eventually("it was missed", || worker()["state"] == "down");
                // Long enough for its rooms to be given up, and fenced where that can be done.
                std::thread::sleep(std::time::Duration::from_secs(4));
                signal(pid, Signal::CONT);
            }
            eventually("it was back", || {
                worker()["state"] == "ready" && (blow == Signal::STOP || worker()["pid"] != pid)
            });
        }
    });
    cluster.settle();
    let audit = cluster.audit();
    let failovers = cluster.metric("baton_failovers_total", "");
    println!(
        "{replies} replies, {failovers} failovers, {} rooms, {} aborted",
        audit["rooms"], audit["aborted"]
    );
    assert!(failovers > 0. && audit["aborted"] != 0 && audit["repaired"] == 0, "{audit}");
}

#[test]
fn over_shared_memory() {
    no_reply_differs_and_no_page_leaks(&[]);
}

#[test]
fn over_tcp() {
    no_reply_differs_and_no_page_leaks(&[("UCX_TLS", "tcp")]);
}
