//! No peer, client or request holds up the others.

use std::{fs, iter::zip, path::PathBuf, thread};

use baton_tests::*;
use rustix::process::Signal;
use serde_json::{Value, json};

/// A request that is held up fails after this, and no test waits for the default of minutes.
const SHORT_QUEUE: &str = "--queue-seconds 30";
const PROMPT_TOKENS: usize = 1000;

fn small_request() -> Value {
    Output::cold(&Output::request(&prompt(99, 3), 2, None))
}

/// Freezes prefill once it has computed `tokens` of four rooms, or with none before they open.
fn check_frozen_prefill(tokens: Option<usize>) {
    let flags = format!("--max-running 4 --cache-tokens 16384 {SHORT_QUEUE} {FAILPOINTS}");
    let cluster = Cluster::up(&fixture(AGENT), &format!("{flags} --chunk-tokens 128"));
    let wanted = cluster.complete(&small_request());
    let prefill = cluster.pid_of("prefill-0");
    let requests = [0, 1, 2, 3].map(|at| Output::request(&prompt(at, PROMPT_TOKENS), 2, None));
    let replies = thread::scope(|scope| {
        let paused = tokens.map(|tokens| cluster.pause_after("prefill-0", tokens));
        if paused.is_none() {
            signal(prefill, Signal::STOP);
        }
        let replies = scope.spawn(|| at_once(&requests, |request| cluster.complete(request)));
        if let Some(paused) = paused {
            paused.wait_until_paused();
            signal(prefill, Signal::STOP);
        }
        assert_eq!(cluster.complete(&small_request()), wanted);
        replies.join().unwrap()
    });
    assert_eq!(cluster.complete(&small_request()), wanted);

    signal(prefill, Signal::CONT);
    cluster.settle();
    assert_eq!(at_once(&requests, |request| cluster.complete(&Output::cold(request))), replies);
}

#[test]
fn a_frozen_prefill_worker_holds_up_nobody_wherever_it_froze() {
    at_once([None, Some(0), Some(300), Some(PROMPT_TOKENS - 10)], check_frozen_prefill);
}

#[test]
fn a_frozen_room_whose_client_has_hung_up_holds_up_nobody() {
    let flags = format!("--cache-tokens 2048 {SHORT_QUEUE} {FAILPOINTS}");
    let cluster = Cluster::up(&fixture(AGENT), &flags);
    let prefill = cluster.pid_of("prefill-0");
    let paused = cluster.pause_after("prefill-0", 0);
    let first = cluster.stream(COMPLETIONS, &Output::request(&prompt(0, 1000), 1, None));
    paused.wait_until_paused();
    signal(prefill, Signal::STOP);
    let second = cluster.stream(COMPLETIONS, &Output::request(&prompt(1, 700), 1, None));
    drop(first);
    assert_eq!(second.last().unwrap()["choices"][0]["finish_reason"], "length");
    drop(paused);
    signal(prefill, Signal::CONT);
    cluster.settle();
}

#[test]
fn the_choices_of_one_request_leave_slots_for_others() {
    let flags = format!("--prefill 0 --max-running 8 --max-queued 200 {SHORT_QUEUE}");
    let cluster = Cluster::up(&fixture(TINY_V4), &flags);
    let mut greedy = EndlessReply::request(&prompt(0, 9));
    greedy["n"] = 128.into();
    let mut events = cluster.stream(COMPLETIONS, &greedy);
    events.next().unwrap();
    thread::scope(|scope| {
        let other = scope.spawn(|| cluster.complete(&small_request()));
        // A reader that stalled would have to yield anyway.
        while !other.is_finished() {
            events.next().unwrap();
        }
        assert_eq!(other.join().unwrap().tokens.len(), 2);
    });
}

#[test]
fn a_worker_bounds_its_own_queue_whatever_the_router_admits() {
    let mut fleet = Fleet::plan(&fixture(TINY_V4), &["decode"], "--prefill 0");
    fleet.start("decode", &format!("--max-running 1 --max-queued 2 {FAILPOINTS}"), &[]);
    fleet.settle();
    let mut choices = small_request();
    choices["n"] = 9.into();
    assert_eq!(fleet.post(COMPLETIONS, &choices)["choices"].as_array().unwrap().len(), 9);

    let paused = fleet.pause_after("decode", 0);
    let mut statuses = thread::scope(|scope| {
        let post = |_| scope.spawn(|| fleet.try_post(COMPLETIONS, &small_request()).0);
        let posts = Vec::from_iter((0..5).map(post));
        eventually("two were refused", || {
            posts.iter().filter(|own| own.is_finished()).count() == 2
        });
        drop(paused);
        Vec::from_iter(posts.into_iter().map(|post| post.join().unwrap()))
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 200, 200, 429, 429]);
}

/// What a process holds for its peers: its descriptors, and its segments of shared memory.
fn descriptors_and_segments(pid: u32) -> [usize; 2] {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let is_shared = |line: &&str| line.split(' ').nth(1).is_some_and(|mode| mode.ends_with('s'));
    // The audit log is opened at the first room, and stays open.
    let is_audit_log = |file: PathBuf| file.extension().is_some_and(|ending| ending == "jsonl");
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let descriptors = descriptors.filter(|own| !fs::read_link(own.path()).is_ok_and(is_audit_log));
    [descriptors.count(), maps.lines().filter(is_shared).count()]
}

fn resident_memory(pid: u32) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap().trim().into()
}

#[test]
fn prefill_workers_that_join_and_leave_cost_a_decode_worker_nothing() {
    const WORKERS: usize = 50;
    let mut fleet = Fleet::plan(&fixture(TINY_V4), &["decode"], "--cache-tokens 1024");
    fleet.start("decode", "", &[]);
    fleet.wait_until("decode", "ready");
    let decode = fleet.listing("decode")["pid"].as_u64().unwrap() as u32;
    let before = descriptors_and_segments(decode);
    for number in 0..WORKERS {
        let name = format!("prefill-{number}");
        let address = fleet.plan_another(&name);
        fleet.start(&name, "", &[]);
        fleet.try_post("/workers", &json!({"role": "prefill", "address": address}));
        fleet.wait_until(&name, "ready");
        fleet.complete(&small_request());
        ureq::delete(&format!("{}/workers/{name}", fleet.url)).call().unwrap();
        if number % 2 == 0 {
            fleet.terminate(&name);
        } else {
            fleet.kill(&name);
        }
        if number == 4 || number == WORKERS - 1 {
            // The first count may have caught a file that was open for a moment.
            let is_flat = || zip(descriptors_and_segments(decode), before).all(|(a, b)| a <= b);
            eventually("decode had let go of them", is_flat);
            println!("after {} workers: {before:?}, {}", number + 1, resident_memory(decode));
        }
    }
    assert_eq!(fleet.metric("baton_rooms_total", "verified"), WORKERS as f64);
}
