//! The cluster compares its workers, and finds the one that is wrong.

use baton_tests::*;
use serde_json::{Value, json};

const VERIFICATIONS: &str = "baton_verifications_total";
/// A page of the tiny V4, and a bit.
const REPLY_TOKENS: usize = 140;

fn count(cluster: &Cluster, kind: &str, outcome: &str) -> f64 {
    cluster.metric(VERIFICATIONS, &format!("kind=\"{kind}\",outcome=\"{outcome}\""))
}

/// Adds a question and its reply to `history`. Gives the request too.
fn turn(cluster: &Cluster, history: &mut Vec<u32>) -> (Value, Output) {
    history.extend(prompt(history.len(), 150));
    let request = Output::request(history, REPLY_TOKENS, Some(1));
    let reply = cluster.complete(&request);
    history.extend(&reply.tokens);
    (request, reply)
}

/// Waits for the audit of a mismatch, and requires that `culprit` alone is named and replaced.
#[track_caller]
fn assert_replaced(cluster: &Cluster, kind: &str, culprit: &str, pids: [u32; 2]) {
    let is_mismatch = |record: &Value| record["outcome"] == "mismatch";
    eventually("a mismatch was audited", || cluster.records().iter().any(is_mismatch));
    let record = cluster.records().into_iter().find(is_mismatch).unwrap();
    let verdicts = record["verdicts"].as_array().unwrap();
    let faulty = Vec::from_iter(verdicts.iter().filter(|own| own["fault"].is_string()));
    assert!(verdicts.len() == 2 && faulty.len() == 1 && faulty[0]["worker"] == culprit, "{record}");
    assert!(record["kind"] == kind && count(cluster, kind, "mismatch") >= 1.);
    for (worker, pid) in ["decode-0", "prefill-0"].into_iter().zip(pids) {
        eventually(worker, || (cluster.pid_of(worker) != pid) == (worker == culprit));
    }
    cluster.settle();
    let told = baton(&format!("audit verify {}", cluster.state().display()));
    assert!(told.contains(&format!("{culprit} is at fault")), "{told}");
}

fn damaged(flags: &str, culprit: &str, before: impl FnOnce(&Cluster)) -> (Cluster, [u32; 2]) {
    let mut cluster = Cluster::up(&fixture(TINY_V4), flags);
    cluster.supervisor.expect_mismatch();
    before(&cluster);
    change_weight_in_memory(cluster.pid_of(culprit), TINY_V4);
    let pids = ["decode-0", "prefill-0"].map(|worker| cluster.pid_of(worker));
    (cluster, pids)
}

#[test]
fn turns_alone_find_the_worker_with_a_changed_weight_and_none_of_its_pages_survives() {
    for culprit in ["decode-0", "prefill-0"] {
        let mut history = Vec::new();
        let (cluster, pids) =
            damaged("--host-cache-mb 16 --disk-cache-mb 64", culprit, |cluster| {
                turn(cluster, &mut history);
                turn(cluster, &mut history);
                assert!(count(cluster, "pages", "match") >= 1.);
            });
        let mut turns = Vec::new();
        while count(&cluster, "pages", "mismatch") == 0. {
            assert!(turns.len() < 2, "the second turn at the latest reads a bad page");
            turns.push(turn(&cluster, &mut history));
        }
        assert_replaced(&cluster, "pages", culprit, pids);
        let (request, disputed) = turns.pop().unwrap();
        let sound = cluster.complete(&Output::cold(&request));
        assert!(disputed == sound && cluster.complete(&request) == sound, "{culprit}");
    }
}

#[test]
fn spot_checks_alone_find_it_on_single_turns() {
    let request = |seed| Output::request(&prompt(seed, 40), 12, Some(seed));
    let (cluster, pids) = damaged("--spot-check 1", "decode-0", |cluster| {
        at_once(0..6, |seed| cluster.complete(&request(seed)));
        eventually("all matched", || count(cluster, "spot_check", "match") == 6.);
    });
    cluster.post_as("bad", "/v1/completions", &request(9));
    assert_replaced(&cluster, "spot_check", "decode-0", pids);
    let told = baton(&format!("request show bad {}", cluster.state().display()));
    assert!(told.contains("MISMATCHED between decode-0 and prefill-0"), "{told}");
}

#[test]
fn a_loop_is_marked_and_checked_before_its_turn_under_any_sampling() {
    let cluster = Cluster::up(&fixture(TINY_V4), "--spot-check 0.001 --speculate ngram");
    let mut request = Output::request(&prompt(0, 200), 40, Some(1));
    cluster.post_as("plain", "/v1/completions", &request);
    request["logit_bias"] = json!({"30": 100});
    cluster.post_as("loop", "/v1/completions", &request);
    let marks = ["plain", "loop"].map(|id| request_line(cluster.state(), id)["looks_wrong"].take());
    assert_eq!(marks, [json!([]), json!(["loop"])]);
    let checks = || json_lines(&cluster.state().join("checks"));
    eventually("it was checked", || !checks().is_empty());
    assert_eq!([&checks()[0]["request_id"], &checks()[0]["outcome"]], ["loop", "match"]);
}

#[test]
fn a_check_that_no_other_worker_can_make_is_counted_as_skipped() {
    let cluster = Cluster::up(&fixture(TINY_V4), "--prefill 0 --spot-check 1");
    cluster.complete(&Output::request(&prompt(0, 9), 2, None));
    eventually("it was skipped", || cluster.metric("baton_spot_checks_skipped_total", "") == 1.);
    assert_eq!(count(&cluster, "spot_check", "match"), 0.);
}

/// The fault has passed by the time that its pages are read.
#[test]
fn if_neither_worker_fails_its_tests_both_stay() {
    let (cluster, pids) = damaged("", "decode-0", |_| {});
    let mut history = Vec::new();
    turn(&cluster, &mut history);
    restore_weight_in_memory(pids[0], TINY_V4);
    let (request, disputed) = turn(&cluster, &mut history);
    assert_eq!(count(&cluster, "pages", "mismatch"), 1.);
    assert!(disputed == cluster.complete(&Output::cold(&request)));
    assert_eq!(["decode-0", "prefill-0"].map(|worker| cluster.pid_of(worker)), pids);
    eventually("it said so", || cluster.supervisor.log().contains("so all stay in service"));
}
