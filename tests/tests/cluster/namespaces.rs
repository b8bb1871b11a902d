//! Tests that need a network or a disk of their own. Each runs itself again in new namespaces.

use std::{fs, net::TcpListener, process::Command, thread, time::Duration};

use baton_tests::*;
use rustix::process::Signal;

const INSIDE: &str = "TEST_IS_INSIDE_NAMESPACES";
/// UCX finds a namespace's devices only in a `/sys` that was mounted from inside it.
const NEW_HOST: &str = "mount -t sysfs sysfs /sys; ip link set lo up";
/// The two hosts' devices and addresses. The test and the router are on the first.
const HOSTS: [(&str, &str); 2] = [("near", "10.77.0.1"), ("far", "10.77.0.2")];

/// Whether this is the run that does the work.
fn is_inside() -> bool {
    if std::env::var_os(INSIDE).is_some() {
        sh(NEW_HOST);
        return true;
    }
    let mut again = Command::new("unshare");
    again.args(["--map-root-user", "--net", "--mount"]).arg(std::env::current_exe().unwrap());
    again.args(["--ignored", "--nocapture", "--exact", thread::current().name().unwrap()]);
    let output = again.env(INSIDE, "1").output().unwrap();
    let text = [output.stdout, output.stderr]
        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        .concat();
    println!("{text}");
    assert!(output.status.success() && text.contains("1 passed"));
    false
}

fn sh(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// This network namespace and another, with a link between them.
struct Hosts {
    far: Process,
    state: tempfile::TempDir,
}

impl Hosts {
    fn new() -> Self {
        let script = format!("{NEW_HOST}; echo made; exec sleep 900");
        let mut far = Process::start(
            Command::new("unshare").args(["--net", "--mount", "sh", "-ec", &script]),
        );
        far.announcement("made");
        let (hosts, [(_, near), (_, far)]) =
            (Self { far, state: tempfile::tempdir().unwrap() }, HOSTS);
        sh(&format!("ip link add name near type veth peer name far netns {}", hosts.pid(1)));
        sh(&format!("ip address add {near}/24 dev near; ip link set near up"));
        hosts.on_far(&format!("ip address add {far}/24 dev far; ip link set far up"));
        for (host, (device, _)) in HOSTS.into_iter().enumerate() {
            let state = format!("/proc/{}/root/sys/class/net/{device}/operstate", hosts.pid(host));
            eventually("the device was up", || fs::read_to_string(&state).unwrap() == "up\n");
        }
        hosts
    }

    fn pid(&self, host: usize) -> u32 {
        [std::process::id(), self.far.pid()][host]
    }

    fn on_far(&self, script: &str) {
        sh(&format!("nsenter --target {} --net sh -ec '{script}'", self.pid(1)));
    }

    fn start(&self, role: &str, host: usize, port: u16, flags: &str) -> Process {
        let (device, address) = HOSTS[host];
        let mut command = Command::new("nsenter");
        command.args(["--net", "--mount", "--target", &self.pid(host).to_string()]);
        command.arg(programs().join(format!("baton-{role}")));
        command.args(
            format!("--host={address} --port={port} --worker-id={role}-{device} {flags}")
                .split_whitespace(),
        );
        command.args(
            "--device=cpu --threads=1 --chunk-tokens=32 --poison-pages=true --no-auth --model"
                .split(' '),
        );
        command.arg(fixture(TINY_V4)).arg("--state-dir").arg(self.state.path());
        command.envs([
            ("UCX_TLS", "tcp"),
            ("UCX_NET_DEVICES", device),
            ("BATON_CLUSTER_TOKEN", "shibboleth"),
        ]);
        let mut process = Process::start(&mut command);
        process.announcement("listening on ");
        process
    }
}

#[test]
#[ignore = "needs user namespaces: run it with `make test-namespaces`"]
fn two_routers_follow_their_workers_through_a_real_dns_server() {
    if !is_inside() {
        return;
    }
    let hosts = Hosts::new();
    let [(_, near), (_, far)] = HOSTS;
    let zone = hosts.state.path().join("zone");
    let resolver = hosts.state.path().join("resolv.conf");
    fs::write(&resolver, "nameserver 127.0.0.1\n").and(fs::write(&zone, "")).unwrap();
    sh(&format!("mount --bind {} /etc/resolv.conf", resolver.display()));
    let flags = "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/test/ --bind-interfaces --listen-address=127.0.0.1";
    let mut dnsmasq = Command::new("dnsmasq");
    dnsmasq
        .env("PATH", "/usr/sbin:/usr/bin")
        .args(flags.split(' '))
        .arg(format!("--addn-hosts={}", zone.display()));
    let mut dns = Process::start(&mut dnsmasq);
    dns.announcement("dnsmasq: read ");
    let publish = |decodes: &[&str]| {
        let records = String::from_iter(decodes.iter().map(|host| format!("{host} decode.test\n")));
        fs::write(&zone, format!("{far} prefill.test\n{records}")).unwrap();
        signal(dns.pid(), Signal::HUP);
    };

    let named = "--prefill-workers=prefill.test:30002 --decode-workers=decode.test:30003";
    let _routers = [30000, 30001].map(|port| hosts.start("router", 0, port, named));
    let _workers = [("prefill", 1, 30002), ("decode", 0, 30003), ("decode", 1, 30003)]
        .map(|(role, host, port)| hosts.start(role, host, port, ""));
    let clients =
        [30000, 30001].map(|port| Client { url: format!("http://{near}:{port}"), key: None });
    let lists = |wanted: &[&str]| {
        let ready = |client: &Client| {
            std::collections::BTreeSet::from_iter(
                client
                    .workers()
                    .iter()
                    .map(|w| format!("{} {}", w["id"].as_str().unwrap(), w["state"])),
            )
        };
        let wanted = std::collections::BTreeSet::from_iter(
            wanted.iter().map(|id| format!("{id} \"ready\"")),
        );
        eventually(&format!("{wanted:?}"), || clients.iter().all(|client| ready(client) == wanted));
    };
    assert!(!clients[0].is_healthy());
    assert_eq!(clients[0].try_post("/flush_cache", &serde_json::json!({})).0, 403);
    publish(&[near]);
    lists(&["prefill-far", "decode-near"]);

    let sessions = Sessions::record(&clients[1]);
    sessions.replay(&clients[0], || {
        publish(&[near, far]);
        lists(&["prefill-far", "decode-near", "decode-far"]);
        publish(&[far]);
        lists(&["prefill-far", "decode-far"]);
    });
    // Without its DNS server, a router keeps the workers that answer.
    dns.stop(Signal::TERM);
    thread::sleep(Duration::from_secs(5));
    lists(&["prefill-far", "decode-far"]);
    assert_eq!(audit([hosts.state.path().into()])["mismatched"], 0);
}

#[test]
#[ignore = "needs user namespaces: run it with `make test-namespaces`"]
fn across_a_partition_no_reply_differs_and_no_page_leaks() {
    if !is_inside() {
        return;
    }
    let hosts = Hosts::new();
    let [(_, near_address), (_, far_address)] = HOSTS;
    let model = fixture(TINY_V4);
    let (start, on_far) = (
        |role, host, port, flags: &str| hosts.start(role, host, port, flags),
        |script: String| hosts.on_far(&script),
    );
    let _near = [start("prefill", 0, 30002, ""), start("decode", 0, 30003, "")];
    let mut far_workers = [start("prefill", 1, 30002, ""), start("decode", 1, 30003, "")];
    let named = HOSTS
        .map(|(_, host)| format!("--prefill-workers={host}:30002 --decode-workers={host}:30003"));
    let _router = start("router", 0, 30001, &named.join(" "));
    let client = Client { url: format!("http://{near_address}:30001"), key: None };
    client.settle();

    let sessions = Sessions::record(&Cluster::up(&model, "--prefill 0"));
    let far_are = |state: &str, busy: bool| {
        let fits = |id| {
            client.worker(id)["state"] == state
                && (!busy || client.worker(id)["pages"]["in_use"] != 0)
        };
        eventually(state, || ["prefill-far", "decode-far"].into_iter().all(fits));
    };
    let replies = sessions.replay(&client, || {
        // The first cut must last until a fence. Later ones may meet no room that crosses the link,
        // since a worker that has come back gets the new requests.
        for (round, seconds) in [8, 5, 2].into_iter().enumerate() {
            far_are("ready", true);
            // Packets for a hardware address that nobody has vanish, and no sender is told.
            let neighbours = |verb, rest| {
                sh(&format!("ip neighbour {verb} {far_address} dev near {rest}"));
                on_far(format!("ip neighbour {verb} {near_address} dev far {rest}"));
            };
            neighbours("replace", "lladdr 02:00:00:00:00:99 nud permanent");
            far_are("down", false);
            thread::sleep(Duration::from_secs(seconds));
            if round == 1 {
                far_workers[0].stop(Signal::KILL);
                far_workers[0] = start("prefill", 1, 30002, "");
            }
            neighbours("delete", "");
        }
        far_are("ready", true);
    });
    client.settle();
    let audit = audit([hosts.state.path().into()]);
    let failovers = client.metric("baton_failovers_total", "");
    let fences = client.metric("baton_fences_total", "");
    println!(
        "{replies} replies, {failovers} failovers, {} rooms, {} aborted, {fences} fenced",
        audit["rooms"], audit["aborted"]
    );
    assert!(failovers > 0. && fences > 0. && audit["repaired"] == 0, "{audit}");
}

#[test]
#[ignore = "needs user namespaces: run it with `make test-namespaces`"]
fn a_full_disk_raises_a_metric_and_the_log_goes_on_when_there_is_room() {
    if !is_inside() {
        return;
    }
    let cluster = Cluster::up(&fixture(TINY_V4), "");
    let request = Output::request(&prompt(0, 9), 3, None);
    let folder = cluster.state().join("audit");
    let failures = || cluster.metric("baton_audit_write_failures_total", "");
    assert!(
        Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=32k", "disk"])
            .arg(&folder)
            .status()
            .unwrap()
            .success()
    );
    fs::write(folder.join("ballast"), [0; 24 << 10]).unwrap();
    let wanted = cluster.complete(&request);
    for _ in 0..20 {
        assert_eq!(cluster.complete(&request), wanted);
    }
    let lost = failures();
    let matched = cluster.audit()["matched"].as_u64().unwrap();
    assert!(lost > 0.);

    fs::remove_file(folder.join("ballast")).unwrap();
    cluster.complete(&request);
    assert_eq!((failures(), &cluster.audit()["matched"]), (lost, &(matched + 1).into()));
}

#[test]
#[ignore = "needs user namespaces: run it with `make test-namespaces`"]
fn a_containers_first_process_obeys_sigterm_while_it_downloads() {
    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let home = tempfile::tempdir().unwrap();
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--pid", "--kill-child"]).arg(programs().join("baton-decode"));
    command
        .args(["--port=0", "--device=cpu", "--model=some/model", "--state-dir"])
        .arg(home.path());
    command.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()));
    let mut container = Process::start(command.env("HF_HOME", home.path()));
    let _unanswered = hub.accept().unwrap();
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", container.pid()));
    signal(children.unwrap().trim().parse().unwrap(), Signal::TERM);
    assert_eq!(container.exit().code(), Some(128 + Signal::TERM.as_raw()));
}
