//! Workers that come, go, freeze and disagree.

use baton_tests::*;
use rustix::process::Signal;

fn fleet_of(workers: &[&str]) -> Fleet {
    let mut fleet = Fleet::plan(&fixture(TINY_V4), workers, "--cluster-token shibboleth");
    for worker in workers {
        fleet.start(worker, "", &[]);
    }
    fleet.settle();
    fleet
}

#[test]
fn a_stream_goes_on_with_the_same_bits_when_its_worker_dies_or_freezes() {
    let mut fleet = fleet_of(&["prefill", "decode-a", "decode-b", "decode-c"]);
    let short = Output::request(&prompt(0, 50), 9, Some(7));
    let wanted = fleet.complete(&short);
    fleet.settle();

    let mut reply = EndlessReply::start(&fleet, &prompt(1, 50));
    for (stop, times) in [(Signal::KILL, 1.), (Signal::STOP, 2.)] {
        fleet.signal(&fleet.busy_decode_worker(), stop);
        reply.read_until("the reply moved", || fleet.metric("baton_failovers_total", "") == times);
        reply.read(100);
    }
    reply.check_against(&Cluster::up(&fixture(TINY_V4), "--prefill 0"));
    fleet.kill("prefill");
    assert_eq!(fleet.complete(&short), wanted);
}

#[test]
fn workers_start_leave_and_return_in_any_order_and_an_outage_is_told() {
    let mut fleet = Fleet::plan(&fixture(TINY_V4), &["prefill", "decode"], "");
    let request = Output::request(&prompt(0, 50), 5, None);
    assert_eq!(fleet.try_post(COMPLETIONS, &request).0, 503);
    fleet.start("decode", "", &[]);
    fleet.wait_until("decode", "ready");
    let wanted = fleet.complete(&request);
    assert!(!fleet.is_healthy(), "prefill has never been ready");
    fleet.start("prefill", "", &[]);
    eventually("the cluster was healthy", || fleet.is_healthy());

    let mut events = fleet.stream(COMPLETIONS, &EndlessReply::request(&prompt(1, 50)));
    events.next().unwrap();
    fleet.kill("decode");
    assert_eq!(events.last().unwrap()["error"]["code"], "unavailable");
    let trouble = fleet.get("/health")["error"]["message"].take();
    assert!(trouble.as_str().unwrap().contains("decode worker decode is down"), "{trouble}");

    fleet.start("decode", "", &[]);
    assert_eq!(fleet.complete(&request), wanted);
    assert_eq!(fleet.metric("baton_rooms_total", "verified"), 1.);
}

#[test]
fn workers_that_differ_refuse_to_pair_and_say_why() {
    let mut fleet = fleet_of(&["prefill", "decode"]);
    let request = Output::request(&prompt(0, 200), 5, None);
    let wanted = fleet.complete(&request);
    let other =
        Checkpoint::copy_of(TINY_V4).edit("layers.2.attn.attn_sink", |_, bytes| bytes[0] ^= 1);
    for (flags, reason) in [
        ("--index-dtype fp8".into(), "index-dtype is fp8, and the cluster's is bf16"),
        (format!("--model {}", other.path()), "weights is "),
    ] {
        fleet.kill("prefill");
        fleet.wait_until("prefill", "down");
        fleet.start("prefill", &flags, &[]);
        fleet.wait_until("prefill", "mismatched");
        assert_eq!(fleet.complete(&request), wanted);
        assert!(fleet.listing("prefill")["problem"].to_string().contains(reason), "{reason}");
    }
    fleet.kill("prefill");
    fleet.start("prefill", "--max-context 128", &[]);
    fleet.wait_until("prefill", "ready");
    assert_eq!(fleet.complete(&request), wanted);
    let reason = "199 tokens do not fit in a context of 128";
    eventually("decode had logged why", || fleet.log("decode").contains(reason));
    assert_eq!(fleet.metric("baton_local_prefills_total", "room_failed"), 1.);

    for (flags, reason) in [
        ("--cluster-token other".into(), "cluster token is wrong"),
        (format!("--model {}", fixture(TINY_GLM)), "is not the router's"),
    ] {
        fleet.kill("decode");
        fleet.start("decode", &flags, &[]);
        eventually(reason, || {
            fleet.listing("decode")["problem"].as_str().is_some_and(|why| why.contains(reason))
        });
        assert!(!fleet.is_healthy());
    }
}

#[test]
fn a_worker_whose_step_does_not_end_is_unhealthy_although_it_answers() {
    let flags = format!("--prefill 0 --stall-seconds 2 {FAILPOINTS}");
    let cluster = Cluster::up(&fixture(TINY_V4), &flags);
    let _paused = cluster.pause_after("decode-0", 0);
    let _events = cluster.stream(COMPLETIONS, &Output::request(&prompt(0, 9), 1, None));
    eventually("the stall was told", || cluster.get("/health").to_string().contains("stalled"));
    assert_eq!(cluster.worker("decode-0")["state"], "down");
}
