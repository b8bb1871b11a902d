//! The router sends a conversation to the workers that have it.

use baton_tests::*;

const PAGE: usize = 64;

#[test]
fn eighty_sessions_reuse_their_pages_spread_evenly_and_ship_only_deltas() {
    let sessions = 80;
    let turns = 3;
    let system = prompt(0, 8 * PAGE);
    let cluster = Cluster::up(&fixture(TINY_GLM), "--prefill 2 --decode 2 --threads 1");
    let counts = at_once(0..sessions, |session| {
        let mut history = system.clone();
        let mut reusable = system.len();
        let turn = |turn| {
            history.extend(prompt(1 + session * turns + turn, 150));
            let (reply, cached) = cluster.complete_counted(&Output::request(&history, 8, None));
            let counts =
                [cached, std::mem::replace(&mut reusable, (history.len() - 1) / PAGE * PAGE)];
            history.extend(reply.tokens);
            counts
        };
        Vec::from_iter((0..turns).map(turn))
    });
    let [cached, reusable] =
        [0, 1].map(|at| counts.iter().flatten().map(|counts| counts[at]).sum::<usize>());
    assert!(cached * 100 >= reusable * 95, "{cached} of {reusable}");
    for worker in ["prefill-0", "prefill-1", "decode-0", "decode-1"] {
        let placed = cluster.metric("baton_placements_total", worker);
        assert!(placed <= 1.25 * (sessions * turns / 2) as f64, "{worker} had {placed}");
    }
    // A turn's own 158 tokens touch four pages at most, and a turn that moves ships a few more.
    let rooms = cluster.records().into_iter().filter(|record| record["side"] == "decode");
    let pages =
        Vec::from_iter(rooms.map(|room| room["contents"]["pools"][0]["pages"].as_u64().unwrap()));
    assert!(
        pages.len() == sessions * turns && pages.iter().sum::<u64>() <= 4 * pages.len() as u64,
        "{pages:?}"
    );
}

#[test]
fn a_new_router_knows_at_once_where_each_conversation_is() {
    let workers = ["decode-a", "decode-b", "decode-c"];
    let mut fleet = Fleet::plan(&fixture(TINY_GLM), &workers, "--prefill 0 --threads 1");
    for worker in &workers {
        fleet.start(worker, "", &[]);
    }
    eventually("all were ready", || fleet.is_healthy());
    let request = |session, tokens| Output::request(&prompt(session, tokens), 1, None);
    for session in 0..6 {
        assert_eq!(fleet.complete_counted(&request(session, 200)).1, 0);
    }

    fleet.restart_router("");
    eventually("all were ready", || fleet.is_healthy());
    for session in [4, 1, 0, 5, 2, 3] {
        assert_eq!(fleet.complete_counted(&request(session, 300)).1, 3 * PAGE);
    }
    fleet.restart_router("--placement round-robin");
    eventually("all were ready", || fleet.is_healthy());
    for _ in 0..3 {
        drop(fleet.complete(&request(0, 300)));
    }
    assert_eq!(workers.map(|worker| fleet.metric("baton_placements_total", worker)), [1.; 3]);
}
