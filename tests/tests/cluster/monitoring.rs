//! The metrics, the dashboard and the status page, with the programs that read them.

use std::{
    fs,
    io::Write,
    net::TcpListener,
    process::{Command, Stdio},
};

use baton_tests::*;
use serde_json::{Value, json};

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
    let flags = "--host-cache-mb 8 --disk-cache-mb 8 --api-key sesame";
    let mut cluster = Cluster::up(&fixture(AGENT), flags);
    cluster.client.key = Some("sesame".into());
    let folder = tempfile::tempdir().unwrap();
    let config = include_str!("../../../deploy/monitoring/prometheus.yml").replace("15s", "200ms");
    let config = config + "    authorization: {credentials: sesame}\n";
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
fn a_browser_shows_the_workers_the_plots_and_why_the_cluster_is_degraded() {
    let cluster = Cluster::up(&fixture(AGENT), "--max-running 1 --max-queued 0");
    chat(&cluster);
    let page = browse(&cluster.url);
    let parts = [r#"<td class="ready">"#, "</path>", r#"<strong class="serving">"#];
    assert_eq!(parts.map(|part| page.matches(part).count()), [2, 4, 1], "{page}");

    let _running = EndlessReply::start(&cluster, &prompt(0, 9));
    assert_eq!(cluster.try_post("/v1/completions", &json!({"prompt": "a"})).0, 429);
    let page = browse(&cluster.url);
    for part in [
        "<title>Baton: degraded",
        "<li>requests refused in the last minute: 1",
        "<td>requests are refused: ",
    ] {
        assert!(page.contains(part), "{page}");
    }
}

fn browse(url: &str) -> String {
    let profile = tempfile::tempdir().unwrap();
    let mut command = Command::new("chromium");
    command.args("--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync --enable-logging=stderr --dump-dom".split(' '));
    command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    command.arg(format!("--user-data-dir={}", profile.path().display()));
    let shown = command.arg(url).output().unwrap();
    assert!(!String::from_utf8_lossy(&shown.stderr).contains("CONSOLE"), "{shown:?}");
    String::from_utf8_lossy(&shown.stdout).into()
}
