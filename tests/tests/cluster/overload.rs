//! More work than the cluster can hold.

use baton_tests::*;

#[test]
fn past_the_queues_bound_the_answer_is_429_with_retry_after() {
    let cluster = Cluster::up(&fixture(TINY_V4), "--max-running 1 --max-queued 2");
    let endless = EndlessReply::request(&prompt(0, 9));
    let held = at_once(0..3, |_| cluster.stream(COMPLETIONS, &endless));
    let short = Output::request(&prompt(0, 9), 1, None);
    let refused = cluster.send(COMPLETIONS, Some(short.to_string().as_bytes()));
    assert_eq!((refused.status(), refused.header("retry-after")), (429, Some("1")));
    assert!(cluster.is_healthy());
    drop(held);
    eventually("there was room again", || cluster.try_post(COMPLETIONS, &short).0 == 200);
}

#[test]
fn rooms_and_replies_that_want_many_times_the_pool_all_finish() {
    let model = fixture(TINY_V4);
    let requests: Vec<_> =
        (0..300).map(|at| Output::request(&prompt(at % 10, 20 + at % 10 * 12), 14, None)).collect();
    let wanted = Cluster::up(&model, "");
    let wanted: Vec<_> = requests[..10].iter().map(|request| wanted.complete(request)).collect();
    let cluster = Cluster::up(&model, "--cache-tokens 512");
    for found in at_once(&requests, |request| cluster.complete(request)).chunks(10) {
        assert_eq!(found, wanted);
    }
    cluster.settle();
}

#[test]
fn a_client_that_does_not_read_holds_up_only_its_own_reply() {
    let cluster = Cluster::up(&fixture(AGENT), "");
    let mut request = EndlessReply::request(&prompt(0, 9));
    request["stream"] = true.into();
    let socket = cluster.send_unread(COMPLETIONS, &request);

    let steps = || cluster.try_metric("baton_steps_total", "decode");
    eventually("the reply was paused", || {
        let before = steps();
        std::thread::sleep(std::time::Duration::from_millis(500));
        before.is_some() && steps() == before
    });
    assert!(steps().unwrap() < request["max_tokens"].as_f64().unwrap());
    assert_eq!(cluster.complete(&Output::request(&prompt(1, 9), 600, None)).tokens.len(), 600);
    drop(socket);
    cluster.settle();
}
