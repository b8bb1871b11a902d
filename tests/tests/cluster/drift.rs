//! A worker that differs from its cluster says so, and gets no request.

use baton_tests::*;
use serde_json::json;

fn request() -> serde_json::Value {
    Output::request(&prompt(0, 200), 5, None)
}

#[track_caller]
fn check_is_mismatched(fleet: &Fleet, worker: &str, words: &str) {
    fleet.wait_until(worker, "mismatched");
    let problem = fleet.listing(worker)["problem"].take();
    assert!(problem.as_str().unwrap().contains(words), "{problem}");
    at_once(0..6, |_| fleet.complete(&Output::cold(&request())));
    assert_eq!(
        fleet.try_metric("baton_placements_total", &format!("placed_on=\"{worker}\"")),
        None
    );
    assert_eq!(fleet.metric("baton_worker_mismatched", ""), 1.);
    let status = program("baton").args(["status", "--url", &fleet.url]).output().unwrap();
    assert!(
        !status.status.success() && String::from_utf8_lossy(&status.stdout).contains(words),
        "{status:?}"
    );
}

#[test]
fn another_fingerprint_serves_only_once_an_administrator_has_retired_the_old_one() {
    let mut fleet = Fleet::plan(&fixture(TINY_V4), &["decode-new", "decode-old"], "--prefill 0");
    fleet.start("decode-old", "", &[]);
    fleet.wait_until("decode-old", "ready");
    let old = fleet.complete(&request());
    fleet.start("decode-new", "--cache-dtype fp8", &[]);
    check_is_mismatched(&fleet, "decode-new", "cache-dtype is fp8, and the cluster's is bf16");

    fleet.kill("decode-old");
    fleet.wait_until("decode-old", "down");
    assert!(!fleet.is_healthy() && fleet.listing("decode-new")["state"] == "mismatched");
    fleet.start("decode-old", "", &[]);
    fleet.wait_until("decode-old", "ready");
    assert_eq!(fleet.complete(&request()), old);

    fleet.post("/workers/decode-old/drain", &json!({}));
    assert_eq!(fleet.listing("decode-new")["state"], "ready");
    assert_ne!(fleet.complete(&request()), old);
}

#[test]
fn a_worker_that_cannot_be_paired_is_found_out_before_any_room() {
    let model = fixture(TINY_V4);
    let token = [("BATON_CLUSTER_TOKEN", "sesame")];
    let mut fleet = Fleet::plan(&model, &["prefill", "decode", "decode-odd"], "");
    fleet.restart_router("--cluster-token sesame");
    for worker in ["prefill", "decode"] {
        fleet.start(worker, "", &token);
        fleet.wait_until(worker, "ready");
    }
    fleet.start("decode-odd", "", &[]);
    check_is_mismatched(&fleet, "decode-odd", "cluster token");
    assert_eq!(fleet.metric("baton_local_prefills_total", "room_failed"), 0.);

    let mut fleet = Fleet::plan(&model, &["prefill", "decode", "decode-odd"], "");
    for worker in ["prefill", "decode"] {
        fleet.start(worker, "", &[("UCX_TLS", "tcp")]);
        fleet.wait_until(worker, "ready");
    }
    fleet.start("decode-odd", "", &[("UCX_TLS", "sm")]);
    check_is_mismatched(&fleet, "decode-odd", "UCX is 1.");
    assert!(
        fleet.get("/server_info")["workers"][0]["ucx_version"].as_str().unwrap().starts_with("1.")
    );
}

#[test]
fn a_worker_reads_its_tokenizer_once() {
    let model = Checkpoint::copy_of(TINY_V4);
    let cluster = Cluster::up(model.path(), "--prefill 0");
    std::fs::write(model.file("tokenizer.json"), "").unwrap();
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"enum": ["yes"]}}});
    let reply = cluster.post("/v1/completions", &json!({"prompt": [5], "response_format": format}));
    assert_eq!(reply["choices"][0]["text"], "\"yes\"");
}
