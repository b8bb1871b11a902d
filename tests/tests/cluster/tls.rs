//! TLS on the public port and between the processes.

use std::{path::Path, process::Command};

use baton_tests::*;

/// Makes `ca.pem`, and under it `baton.pem` and `baton.key`, as `docs/security.md` says.
fn certificates() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let page = include_str!("../../../docs/security.md");
    let script = page.split("```sh\n").nth(1).unwrap().split("```").next().unwrap();
    let script = script.replace("DNS:baton", "DNS:baton,IP:127.0.0.1");
    let made = Command::new("sh").args(["-ec", &script]).current_dir(&folder).output().unwrap();
    assert!(made.status.success(), "{made:?}");
    folder
}

fn cluster_flags(own: &Path, trusted: &Path) -> String {
    let own = own.display();
    let trusted = trusted.display();
    format!(
        "--cluster-tls-cert {own}/baton.pem --cluster-tls-key {own}/baton.key --cluster-tls-ca {trusted}/ca.pem"
    )
}

#[test]
fn a_chat_is_served_over_https_by_workers_that_speak_tls() {
    let folder = certificates();
    let public =
        format!("--tls-cert {0}/baton.pem --tls-key {0}/baton.key", folder.path().display());
    let cluster = Cluster::up(
        &fixture(AGENT),
        &format!("{public} {}", cluster_flags(folder.path(), folder.path())),
    );
    let mut chat = program("baton");
    chat.args(["chat", "--temperature=0", "--url", &cluster.url, "Please say hello"]);
    assert!(complaint(&mut chat).contains("certificate"));
    let reply = chat.env("SSL_CERT_FILE", folder.path().join("ca.pem")).output().unwrap();
    assert!(String::from_utf8_lossy(&reply.stdout).contains("Hello!"), "{reply:?}");
    assert_eq!(cluster.audit()["matched"], 1);
    assert!(ureq::get(&format!("{}/health", cluster.url.replace("https", "http"))).call().is_err());
}

#[test]
fn a_worker_answers_only_those_whose_certificate_its_authority_signed() {
    let ours = certificates();
    let theirs = certificates();
    let ours = ours.path();
    let theirs = theirs.path();
    let mut fleet = Fleet::plan(&fixture(AGENT), &["decode"], "--prefill 0");
    fleet.start("decode", &cluster_flags(ours, ours), &[]);
    let address = fleet.listing("decode")["address"].as_str().unwrap().to_owned();
    let answers = |flags: &str| {
        let mut probe = program("baton");
        let (host, port) = address.split_once(':').unwrap();
        probe.args(["probe", "--host", host, "--port", port]).args(flags.split_whitespace());
        probe.output().unwrap().status.success()
    };
    eventually("the worker answered", || answers(&cluster_flags(ours, ours)));
    assert!(
        !answers("")
            && !answers(&cluster_flags(theirs, ours))
            && !answers(&cluster_flags(ours, theirs))
    );
    assert!(!fleet.is_healthy());
}
