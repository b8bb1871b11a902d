//! The audit log, and the commands that read it.

use std::fs;

use baton_tests::*;
use serde_json::{Value, json};

#[test]
fn verify_joins_two_hosts_logs_and_names_a_bad_room_and_show_tells_its_story() {
    let mut fleet = Fleet::plan(SMOLLM2, &["prefill", "decode"], "");
    for worker in ["prefill", "decode"] {
        fleet.start(worker, "", &[]);
    }
    fleet.settle();
    let body = json!({"prompt": "The password is xylophone", "max_tokens": 1}).to_string();
    let ids = [(); 3].map(|()| {
        fleet
            .send("/v1/completions", Some(body.as_bytes()))
            .header("x-request-id")
            .unwrap()
            .to_owned()
    });
    let folders = ["prefill", "decode"].map(|worker| fleet.states().join(worker));
    assert_eq!(audit(folders.clone())["matched"], 3);
    assert_eq!(audit([folders[0].clone()])["unpaired"], 3);

    let run = |arguments: &[&str]| {
        let output = program("baton").arg("audit").args(arguments).args(&folders).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    let (code, story) = run(&["show", &ids[1]]);
    assert!(
        code == 0 && story.contains(" sent after") && story.contains(" verified after"),
        "{story}"
    );
    assert_eq!(run(&["show", "nothing"]).0, 1);

    let log = fs::read_dir(folders[1].join("audit")).unwrap().next().unwrap().unwrap().path();
    let text = fs::read_to_string(&log).unwrap();
    assert!(!text.contains("xylophone"));
    let mut records: Vec<Value> =
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    records[1]["contents"]["pools"][1]["checksum"] = "0badc0de".into();
    fs::write(&log, format!("{}\n{}\n{}", records[0], records[1], &records[2].to_string()[..50]))
        .unwrap();
    let (code, verdict) = run(&["verify"]);
    let bad = format!(
        "MISMATCHED {}: the sides differ on pool \"v\"",
        records[1]["room"].as_str().unwrap()
    );
    assert!(
        code == 1 && verdict.contains(&bad) && verdict.contains("1 damaged lines"),
        "{verdict}"
    );
}

#[test]
fn a_log_that_cannot_be_written_raises_a_metric_and_stops_nothing() {
    let cluster = Cluster::up(&fixture(TINY_V4), "");
    let request = Output::request(&prompt(0, 9), 3, None);
    let wanted = cluster.complete(&request);
    let folder = cluster.state().join("audit");
    fs::remove_dir_all(&folder).unwrap();
    fs::write(&folder, "in the way").unwrap();
    assert_eq!(cluster.complete(&request), wanted);
    assert_eq!(cluster.metric("baton_audit_write_failures_total", ""), 2.);

    fs::remove_file(&folder).unwrap();
    cluster.complete(&request);
    assert_eq!(cluster.audit()["matched"], 1);
}
