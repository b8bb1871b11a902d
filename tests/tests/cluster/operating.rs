//! What an operator does to a running cluster, and sees of it.

use std::{fs, net::TcpListener, process::Output as Ran};

use baton_tests::*;
use rustix::process::Signal;
use serde_json::{Value, json};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn printed(ran: &Ran) -> String {
    String::from_utf8_lossy(&ran.stdout).into()
}

/// Each action must move the reply.
#[test]
fn a_reply_keeps_its_bits_as_its_workers_are_drained_added_removed_and_stopped() {
    let model = fixture(TINY_V4);
    let flags = "--prefill 0 --threads 1";
    let mut fleet = Fleet::plan(&model, &["decode-a", "decode-b"], flags);
    ["decode-a", "decode-b"]
        .iter()
        .for_each(|worker| fleet.start(worker, "--drain-seconds 170", &[]));
    eventually("all were ready", || fleet.is_healthy());
    let mut reply = EndlessReply::start(&fleet, &prompt(0, 9));
    let mut read_until_moved = |fleet: &Fleet, times: f64| {
        reply.read_until("the reply moved", || fleet.metric("baton_handovers_total", "") >= times);
    };

    let first = fleet.busy_decode_worker();
    assert_eq!(fleet.post(&format!("/workers/{first}/drain"), &json!({}))["state"], "draining");
    read_until_moved(&fleet, 1.);
    let second = fleet.busy_decode_worker();

    let address = fleet.plan_another("decode-c");
    assert_eq!(fleet.try_post("/workers", &json!({"role": "decode", "address": address})).0, 201);
    assert!(fleet.is_healthy());
    fleet.start("decode-c", "--drain-seconds 170", &[]);
    ureq::delete(&format!("{}/workers/{second}", fleet.url)).call().unwrap();
    read_until_moved(&fleet, 2.);
    assert_eq!((fleet.busy_decode_worker(), fleet.workers().len()), ("decode-c".into(), 2));

    assert_eq!(fleet.post(&format!("/workers/{first}/resume"), &json!({}))["state"], "ready");
    fleet.signal("decode-c", Signal::TERM);
    read_until_moved(&fleet, 3.);
    assert!(fleet.terminate("decode-c").success());
    assert_eq!(fleet.metric("baton_failovers_total", ""), 0.);

    reply.read(400);
    reply.check_against(&Cluster::up(&model, flags));
}

#[test]
fn the_only_worker_finishes_its_replies_before_it_stops() {
    let mut fleet = Fleet::plan(&fixture(AGENT), &["decode"], "--prefill 0");
    fleet.start("decode", &format!("--drain-seconds 170 {FAILPOINTS}"), &[]);
    eventually("it was ready", || fleet.is_healthy());
    let paused = fleet.pause_after("decode", 20);
    let events = fleet.stream("/v1/completions", &Output::request(&prompt(0, 9), 300, None));
    paused.wait_until_paused();
    fleet.signal("decode", Signal::TERM);
    fleet.wait_until("decode", "draining");
    drop(paused);
    assert_eq!(events.count(), 300);
    assert!(fleet.terminate("decode").success());
}

#[test]
fn routes_that_change_the_cluster_need_the_right_key_and_a_sound_body() {
    let mut cluster = Cluster::up(&fixture(AGENT), "--api-key user --admin-key boss");
    let status = |cluster: &Cluster, path: &str, body: Value| cluster.try_post(path, &body).0;
    cluster.client.key = Some("user".into());
    assert!(!cluster.get("/server_info").to_string().contains("boss"));
    for path in ["/workers", "/workers/decode-0/drain", "/log_level", "/flush_cache"] {
        assert_eq!(status(&cluster, path, json!({})), 401);
    }
    cluster.client.key = Some("boss".into());
    assert_eq!(status(&cluster, "/workers/nobody/drain", json!({})), 404);
    for (path, body) in [
        ("/workers", json!({"role": "cook", "address": "127.0.0.1:1"})),
        ("/workers", json!({"role": "decode", "address": "no port"})),
        ("/log_level", json!({"level": "loud"})),
        ("/log_level", json!([])),
    ] {
        assert_eq!(status(&cluster, path, body), 400);
    }

    let open = Cluster::up(&fixture(AGENT), "--prefill 0");
    let from_a_page =
        ureq::post(&format!("{}/flush_cache", open.url)).set("origin", "http://example.test");
    assert!(matches!(from_a_page.call(), Err(ureq::Error::Status(403, _))));
}

#[test]
fn a_request_has_one_id_in_the_json_logs_of_all_three_processes_whose_level_can_change() {
    let mut fleet =
        Fleet::plan(&fixture(AGENT), &["prefill", "decode"], "--log-format json --log-level error");
    for worker in &["prefill", "decode"] {
        fleet.start(worker, "", &[]);
    }
    eventually("all were ready", || fleet.is_healthy());
    let send = |id: &str| {
        let request = ureq::post(&format!("{}/v1/completions", fleet.url)).set("x-request-id", id);
        request.send_json(Output::request(&prompt(0, 20), 1, None)).unwrap();
    };
    let logged = |id: &str| {
        ["router", "prefill", "decode"].map(|name| {
            let log = fleet.log(name);
            let lines =
                log.lines().skip(1).map(|line| serde_json::from_str::<Value>(line).unwrap());
            lines.filter(|line| line["request_id"] == id).count()
        })
    };
    send("quiet");
    fleet.post("/log_level", &json!({"level": "info", "worker": "decode"}));
    send("one");
    fleet.post("/log_level", &json!({"level": "info"}));
    send("all");
    eventually("each had logged it", || logged("all") == [2, 1, 1]);
    assert_eq!(["quiet", "one"].map(logged), [[0; 3], [0, 0, 1]]);
    assert_eq!(
        fleet.get("/server_info")["workers"][0]["settings"]["log-level"],
        json!({"value": "info", "source": "api"})
    );
}

#[test]
fn the_page_and_the_status_command_show_the_cluster_and_a_name_stays_text() {
    let mut cluster = Cluster::up(&fixture(AGENT), "--api-key k --served-model-name <script>m");
    assert_eq!(cluster.send("/", None).status(), 401);
    cluster.client.key = Some("k".into());
    cluster.complete(&Output::request(&prompt(0, 20), 4, None));
    // `any:k`
    let page = ureq::get(&cluster.url)
        .set("authorization", "Basic YW55Oms=")
        .call()
        .unwrap()
        .into_string()
        .unwrap();
    assert!(page.contains("&lt;script&gt;m") && !page.contains("<script"), "{page}");
    assert!(page.contains("1 verified") && page.matches("<path ").count() == 4, "{page}");

    let ran =
        program("baton").args(["status", "--api-key=k", "--url", &cluster.url]).output().unwrap();
    let text = printed(&ran);
    assert!(
        ran.status.success()
            && text.matches(" ready ").count() == 2
            && text.contains("4 tokens generated"),
        "{text}"
    );
}

#[test]
fn the_doctor_says_what_is_wrong_and_how_to_mend_it() {
    let folder = tempfile::tempdir().unwrap();
    let doctor = |flags: &str, variable: (&str, &str)| {
        let mut command = program("baton");
        command
            .args(["doctor", "--port=0", "--model", &fixture(AGENT), "--state-dir"])
            .arg(folder.path());
        command.args(flags.split_whitespace()).envs([variable]).output().unwrap()
    };
    let well = doctor("", ("BATON_PROT", "1"));
    assert!(
        well.status.success()
            && printed(&well).contains("nearest is BATON_PORT")
            && printed(&well).contains("tcp/lo")
    );

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    for (flags, variable, subject) in [
        (&*format!("--port={}", taken.local_addr().unwrap().port()), ("A", ""), "ports"),
        ("--model /no/such/model", ("A", ""), "model"),
        ("--tp 3", ("A", ""), "model"),
        ("--cache-tokens 9000000000 --decode 64", ("A", ""), "memory"),
        ("--tls-cert /no/such.pem", ("A", ""), "config"),
        ("--chat-template /dev/null", ("A", ""), "router"),
        ("--keys /dev/null", ("A", ""), "router"),
        ("--state-dir /dev/null/state", ("A", ""), "state"),
        ("--device cuda", ("CUDA_VISIBLE_DEVICES", ""), "driver"),
        ("", ("UCX_TLS", "carrier_pigeon"), "ucx"),
    ] {
        let ran = doctor(flags, variable);
        let text = printed(&ran);
        assert!(
            !ran.status.success()
                && text.contains(&format!("FAIL {subject}"))
                && text.contains("to mend it"),
            "{text}"
        );
    }
}

#[test]
fn the_docs_list_every_setting_metric_and_alert_and_the_examples_are_valid() {
    let folder = tempfile::tempdir().unwrap();
    let read = |path: &str| fs::read_to_string(format!("{ROOT}/{path}")).unwrap();
    assert!(program("baton").arg("manuals").arg(folder.path()).status().unwrap().success());
    for (table, page) in [
        ("settings.md", "docs/configuration.md"),
        ("metrics.md", "docs/operations.md"),
        ("foreign.md", "docs/moving-over.md"),
    ] {
        let table = fs::read_to_string(folder.path().join(table)).unwrap();
        assert!(
            read(page).contains(&format!("--- |\n{table}\n")),
            "{page} must have this table:\n{table}"
        );
    }
    let alerts = read("deploy/monitoring/alerts.yml");
    let manual = read("docs/operations.md");
    for alert in alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(
            manual.contains(&format!("| `{alert}` |"))
                && read("deploy/monitoring/alerts.test.yml").contains(alert),
            "{alert}"
        );
    }
    for example in fs::read_dir(format!("{ROOT}/deploy/examples")).unwrap() {
        let mut command = program("baton-router");
        command.arg("--config").arg(example.unwrap().path().join("baton.toml"));
        // The file has been accepted by the time that this is refused.
        assert!(
            complaint(command.args(["--host=127.0.0.1", "--port=0", "--model=/no/such/model"]))
                .contains("/no/such/model")
        );
    }
}

#[test]
fn the_self_test_passes_on_the_cpu() {
    let output = program("baton").args(["selftest", "--device=cpu"]).output().unwrap();
    assert!(output.status.success() && output.stdout.ends_with(b"\n0 failed.\n"), "{output:?}");
}

#[test]
fn a_worker_gets_what_cuda_needs_from_systemd_and_from_kubernetes() {
    let read = |path: String| fs::read_to_string(format!("{ROOT}/deploy/{path}")).unwrap();
    for role in ["prefill", "decode"] {
        let unit = read(format!("systemd/baton-{role}@.service"));
        let values = |key: &str| {
            Vec::from_iter(unit.lines().filter_map(|line| line.strip_prefix(key))).join(" ")
        };
        let loads_uvm = |key| values(key).contains("modprobe@nvidia_uvm.service");
        assert!(loads_uvm("Wants=") && loads_uvm("After="), "{role}");
        assert!(values("ExecStartPre=").starts_with("-+/usr/bin/nvidia-modprobe -u"), "{role}");

        let hours: u32 = values("TimeoutStartSec=").trim_end_matches('h').parse().unwrap();
        let pod = read(format!("kubernetes/{role}.yaml"));
        // A probe comes every ten seconds.
        assert!(pod.contains(&format!("failureThreshold: {}", hours * 360)), "{role}");
        assert!(pod.contains("mountPath: /dev/shm") && pod.contains("medium: Memory"), "{role}");
    }
}
