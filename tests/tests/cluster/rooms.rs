//! Rooms on real transports, while their senders freeze and die and their pages are damaged.

use std::{fs, os::unix::fs::FileExt, thread};

use baton_tests::*;
use rustix::process::Signal;
use serde_json::{Value, json};

/// A way for pages to travel: what selects it, and the name that it must be reported by.
#[derive(Clone, Copy)]
struct Transport(&'static [(&'static str, &'static str)], &'static str);

const SHARED_MEMORY: Transport = Transport(&[], "ucx/sysv");
const TCP: Transport = Transport(&[("UCX_TLS", "tcp")], "ucx/tcp");
/// The guest of `make test-rdma` selects it for all its processes.
const VERBS: Transport = Transport(&[], "ucx/rc_verbs");

/// Enough tokens for prefill to have sealed the first page, and too few for a second.
const INTO_THE_ROOM: usize = 160;

/// A cluster, a prompt of several pages, and the reply to it when no room is involved.
struct Scene {
    cluster: Cluster,
    request: Value,
    wanted: Output,
}

impl Scene {
    fn on(Transport(variables, name): Transport) -> Self {
        // The guest's processor is emulated, and some hundred times slower.
        let tokens = if name == VERBS.1 { 300 } else { 1000 };
        let model = fixture(AGENT);
        let request = Output::request(&prompt(0, tokens), 4, None);
        let flags = format!("--cache-tokens 131072 --max-running 8 --threads 1 {FAILPOINTS}");
        let wanted = Cluster::up(&model, &format!("{flags} --prefill 0")).complete(&request);
        let cluster = Cluster::up_with(&model, &format!("{flags} --chunk-tokens 8"), variables);
        cluster.complete(&Output::request(&prompt(1, 2), 1, None));
        let workers = cluster.workers();
        assert!(workers.iter().all(|worker| worker["transport"] == name), "{workers:?}");
        Self { cluster, request, wanted }
    }

    /// Runs `meddle` with the pid of prefill, which is paused in the middle of the room. The reply
    /// must be right all the same.
    fn disturb(&self, meddle: impl FnOnce(u32)) -> u32 {
        let prefill = self.cluster.pid_of("prefill-0");
        thread::scope(|scope| {
            let paused = self.cluster.pause_after("prefill-0", INTO_THE_ROOM);
            let reply = scope.spawn(|| self.cluster.complete(&Output::cold(&self.request)));
            paused.wait_until_paused();
            meddle(prefill);
            drop(paused);
            assert_eq!(reply.join().unwrap(), self.wanted);
        });
        prefill
    }

    fn quarantined(&self) -> u64 {
        self.cluster.worker("decode-0")["pages"]["quarantined"].as_u64().unwrap()
    }

    /// Requires that all pages come back and that a room works again.
    fn recovers(&self) {
        self.cluster.settle();
        let matched = self.cluster.audit()["matched"].as_u64().unwrap();
        assert_eq!(self.cluster.complete(&Output::cold(&self.request)), self.wanted);
        assert_eq!(self.cluster.audit()["matched"], matched + 1);
    }
}

fn survives_its_senders_death_and_freezing(transport: Transport) {
    let scene = Scene::on(transport);
    scene.disturb(|prefill| signal(prefill, Signal::KILL));
    scene.recovers();

    let frozen = scene.disturb(|prefill| signal(prefill, Signal::STOP));
    if transport.1 == SHARED_MEMORY.1 {
        // Longer than it takes to fence a remote sender. This one could still write.
        thread::sleep(std::time::Duration::from_secs(3));
        assert!(scene.quarantined() > 0);
    } else {
        eventually("the sender was fenced", || scene.quarantined() == 0);
    }
    // It wakes, and goes on writing, while another reply has the pages or their neighbours.
    let mut reply = EndlessReply::start(&scene.cluster, &prompt(2, 130));
    signal(frozen, Signal::CONT);
    reply.read_until("prefill had given the room up", || {
        let prefill = scene.cluster.worker("prefill-0");
        prefill["state"] == "ready" && prefill["pages"]["in_use"] == 0
    });
    reply.check_against(&scene.cluster);
    scene.recovers();
    assert_eq!(scene.cluster.metric("baton_local_prefills_total", "room_failed"), 2.);
}

#[test]
fn over_shared_memory_pages_wait_in_quarantine_until_their_writer_drains_or_dies() {
    survives_its_senders_death_and_freezing(SHARED_MEMORY);
}

#[test]
fn over_tcp_a_silent_writer_is_fenced() {
    survives_its_senders_death_and_freezing(TCP);
}

#[test]
#[ignore = "needs an RDMA device: `make test-rdma` runs it in a guest that has one"]
fn over_verbs_a_silent_writer_is_fenced() {
    survives_its_senders_death_and_freezing(VERBS);
}

#[test]
fn a_damaged_index_key_page_is_located_and_sent_again() {
    let scene = Scene::on(SHARED_MEMORY);
    let decode = scene.cluster.pid_of("decode-0");
    scene.disturb(|_| {
        // The KV cache is decode's largest shared segment. The index keys follow the 1,024 pages of
        // `csa_kv`, each 32 rows of 96 bf16 values.
        let maps = fs::read_to_string(format!("/proc/{decode}/maps")).unwrap();
        let segments = maps.lines().filter(|line| line.contains("/SYSV")).map(|line| {
            let mut ends = line.split([' ', '-']).map(|hex| u64::from_str_radix(hex, 16).unwrap());
            (ends.next().unwrap(), ends.next().unwrap())
        });
        let at =
            segments.max_by_key(|(start, end)| end - start).unwrap().0 + 1024 * 32 * 96 * 2 + 1000;
        let memory =
            fs::File::options().read(true).write(true).open(format!("/proc/{decode}/mem")).unwrap();
        // A page that has never been used holds zeros, and one that awaits its keys NaNs.
        eventually("the first page had landed", || {
            let mut keys = [0; 6];
            memory.read_exact_at(&mut keys, at).unwrap();
            keys != [0; 6] && keys != [0xFF; 6]
        });
        memory.write_all_at(b"damage", at).unwrap();
    });
    assert_eq!(scene.cluster.audit()["repaired"], 1);
    let record = scene.cluster.records().into_iter().find(|record| record["outcome"] == "repaired");
    assert_eq!(record.unwrap()["repairs"], json!([{"pool": "index_k", "page": 0, "round": 1}]));
}

#[test]
fn the_transfer_benchmark_moves_the_right_bytes() {
    let output = program("baton")
        .args("bench transfer --mib 2 --rounds 1 --json".split(' '))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let lines = String::from_utf8(output.stdout).unwrap();
    let names =
        lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["transport"].take());
    assert_eq!(Vec::from_iter(names), ["ucx/sysv", "ucx/sysv", "ucx/tcp", "ucx/tcp"]);
}
