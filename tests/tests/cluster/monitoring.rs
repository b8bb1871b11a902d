//! The metrics, the dashboard and the status page, with the programs that read them.

use std::{
    fs,
    io::Write,
    net::TcpListener,
    process::{Command, Stdio},
};

use baton_tests::*;
use serde_json::{Value, json};

fn busy_cluster() -> Cluster {
    Cluster::up(&fixture(AGENT), "--host-cache-mb 8 --disk-cache-mb 8")
}

/// The model's call for this cue lacks its opening tag, so the parser has to recover it.
fn chat(cluster: &Cluster) {
    let scenarios: Value =
        serde_json::from_slice(&fs::read(format!("{}/scenarios.json", fixture(AGENT))).unwrap())
            .unwrap();
    let flawed = scenarios["scenarios"]
        .as_array()
        .unwrap()
        .iter()
        .find(|own| own["name"] == "no-opening-wrapper");
    let messages = json!([{"role": "user", "content": flawed.unwrap()["cue"]}]);
    cluster.post(
        "/v1/chat/completions",
        &json!({"messages": messages, "tools": scenarios["tools"], "temperature": 0}),
    );
}

#[test]
#[ignore = "needs Prometheus: run it with `make test-monitoring`"]
fn every_query_of_the_dashboard_has_data_in_a_real_prometheus() {
    let cluster = busy_cluster();
    let folder = tempfile::tempdir().unwrap();
    let config = include_str!("../../../deploy/monitoring/prometheus.yml").replace("15s", "200ms");
    fs::write(
        folder.path().join("prometheus.yml"),
        config.replace("127.0.0.1:30001", &cluster.url["http://".len()..]),
    )
    .unwrap();
    fs::write(
        folder.path().join("alerts.yml"),
        include_str!("../../../deploy/monitoring/alerts.yml"),
    )
    .unwrap();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut command = Command::new("prometheus");
    command.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address",
        &address,
    ]);
    let _prometheus = Process::start(command.current_dir(&folder));

    let dashboard: Value =
        serde_json::from_str(include_str!("../../../deploy/monitoring/dashboard.json")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = Vec::from_iter(
        targets.map(|target| target["expr"].as_str().unwrap().replace("$__rate_interval", "1m")),
    );
    assert!(queries.len() > 20);
    for query in queries {
        eventually(&query, || {
            let answer =
                ureq::get(&format!("http://{address}/api/v1/query")).query("query", &query).call();
            let answer: Value =
                answer.map(|answer| answer.into_json().unwrap()).unwrap_or_default();
            let has_data = answer["data"]["result"][0]["value"][1]
                .as_str()
                .is_some_and(|value| value != "NaN");
            has_data || {
                chat(&cluster);
                false
            }
        });
    }

    let mut lint =
        Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
    lint.stdin
        .take()
        .unwrap()
        .write_all(cluster.send("/metrics", None).into_string().unwrap().as_bytes())
        .unwrap();
    assert!(lint.wait().unwrap().success());
}

#[test]
#[ignore = "needs Chromium: run it with `make test-monitoring`"]
fn a_browser_shows_the_workers_and_the_plots() {
    let cluster = busy_cluster();
    let profile = tempfile::tempdir().unwrap();
    chat(&cluster);
    let mut command = Command::new("chromium");
    command.args("--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync --enable-logging=stderr --dump-dom".split(' '));
    command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    let shown = command
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .arg(&cluster.url)
        .output()
        .unwrap();
    let page = String::from_utf8_lossy(&shown.stdout);
    assert_eq!(
        [r#"<td class="ready">"#, "</polyline>"].map(|part| page.matches(part).count()),
        [2, 4],
        "{shown:?}"
    );
    assert!(!String::from_utf8_lossy(&shown.stderr).contains("CONSOLE"), "{shown:?}");
}
