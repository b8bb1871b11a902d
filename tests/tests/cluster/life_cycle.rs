//! How `baton up` starts, restarts and stops its processes.

use std::{fs, net::TcpListener, path::Path, process::Command};

use baton_tests::*;
use rustix::process::Signal;

fn up(state: &Path, flags: &[&str]) -> Command {
    let mut command = program("baton");
    command.args(["up", "--port=0", "--state-dir"]).arg(state).args(flags);
    command
}

fn is_running(pid: u64) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|text| !text.contains("State:\tZ"))
}

#[test]
fn what_keeps_a_cluster_from_starting_is_one_clear_line() {
    let folder = tempfile::tempdir().unwrap();
    let says = |command: &mut Command, words: &str| {
        let line = complaint(command);
        assert!(line.contains(words), "{line}");
    };
    says(&mut up(folder.path(), &["--model", "/no/such/model"]), "/no/such/model");
    says(up(folder.path(), &["--model"]).arg(folder.path()), ".json");
    says(&mut up(folder.path(), &["--host", "0.0.0.0"]), "--api-key");
    says(up(folder.path(), &["--device", "cuda"]).env("CUDA_VISIBLE_DEVICES", ""), "no CUDA card");
    says(
        &mut up(folder.path(), &["--model", &fixture(TINY_V4), "--tp", "4"]),
        "would work: tp1, tp2, pp2, pp3, pp4, pp5, dp2, dp3",
    );

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    says(&mut up(folder.path(), &["--port", &port]), &format!("127.0.0.1:{port}"));

    // The loader stops at the first file of that name, which hides the real library.
    fs::write(folder.path().join("libucp.so.0"), "").unwrap();
    says(up(folder.path(), &[]).env("LD_LIBRARY_PATH", folder.path()), "libucx0");
}

#[test]
fn a_process_that_dies_is_restarted_and_none_outlives_its_supervisor() {
    for last_signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let mut cluster = Cluster::up(SMOLLM2, "");
        let pids = |cluster: &Cluster| {
            let info = cluster.get("/server_info");
            [&info["router"], &info["workers"][0], &info["workers"][1]]
                .map(|p| p["pid"].as_u64().unwrap())
        };
        if last_signal == Signal::INT {
            let request = Output::request(&prompt(0, 20), 4, None);
            let before = pids(&cluster);
            let reply = cluster.complete(&request);
            for &pid in &before {
                signal(pid as u32, Signal::KILL);
            }
            let health = format!("{}/health", cluster.url);
            eventually("the old processes went", || !before.into_iter().any(is_running));
            eventually("the cluster came back", || ureq::get(&health).call().is_ok());
            assert_eq!(cluster.complete(&request), reply);
            assert_eq!(cluster.audit()["matched"], 2);
        }
        let pids = pids(&cluster);
        assert_eq!(cluster.supervisor.stop(last_signal).success(), last_signal != Signal::KILL);
        eventually("every process went", || !pids.into_iter().any(is_running));
    }
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let config = tempfile::NamedTempFile::new().unwrap();
    fs::write(&config, "max-context = 100\nchunk-tokens = 10\nmax-queued = 1\nprefill = 0")
        .unwrap();
    let flags = format!("--config {} --max-context 300", config.path().display());
    let variables =
        [("BATON_MAX_CONTEXT", "200"), ("BATON_CHUNK_TOKENS", "20"), ("BATON_PROT", "1")];
    let cluster = Cluster::up_with(SMOLLM2, &flags, &variables);
    let settings = cluster.get("/server_info")["workers"][0]["settings"].take();
    for (name, value, source) in [
        ("max-context", "300", "flag"),
        ("chunk-tokens", "20", "environment"),
        ("max-queued", "1", "config"),
    ] {
        assert_eq!(settings[name], serde_json::json!({"value": value, "source": source}));
    }
    assert!(cluster.supervisor.log().contains("the nearest is BATON_PORT"));
}
