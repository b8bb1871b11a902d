//! What a peer can pin, and what happens to those who wait for one.

use super::*;

const PEER: &[&str] = &["peer"];

#[test]
fn a_prompt_that_a_peer_computed_feeds_only_its_last_token() {
    let mut rig = Rig::new(100, 8);
    let reply = rig.reply_through(PEER, 30, 2);
    assert_eq!(rig.step(), 0);
    rig.fill_room(reply);
    assert_eq!(rig.settle(), [1, 1]);
    assert!(rig.is_answered(reply));
}

#[test]
fn a_failed_room_is_tried_on_the_next_peer_and_then_computed_here() {
    let mut rig = Rig::new(100, 32);
    let reply = rig.reply_through(&["a", "b", "c"], 30, 1);
    for peer in ["a", "b"] {
        assert_eq!(rig.step(), 0);
        let (ticket, order) = rig.open_rooms.remove(&reply).unwrap();
        assert_eq!(&*order.peer, peer);
        drop(order);
        rig.tell(Event::RoomClosed(ticket));
    }
    assert_eq!(rig.settle().iter().sum::<usize>(), 30);
}

#[test]
fn frozen_peers_cannot_pin_every_slot() {
    for peers in [&["a"][..], &["a", "b", "c"]] {
        let mut rig = Rig::with_slots(200, 4, 512);
        let replies = [0, 1, 2, 3].map(|at| rig.reply_through(&[peers[at % peers.len()]], 10, 1));
        rig.step();
        let frozen = Vec::from_iter(rig.open_rooms.keys().copied());
        assert!((1..4).contains(&frozen.len()), "{frozen:?}");
        let _quarantine = Vec::from_iter(frozen.into_iter().map(|id| rig.time_out_room(id)));
        let small = rig.reply_through(&[peers[0]], 3, 1);
        rig.step();
        rig.outwait(Deadline::ShortRoomBudget);
        rig.settle();
        assert!(rig.is_answered(small));
        assert!(replies.iter().all(|&reply| rig.is_answered(reply)));
    }
}

#[test]
fn a_prompt_waits_for_the_budget_only_so_long() {
    for (chunk_tokens, deadline) in [(512, Deadline::ShortRoomBudget), (8, Deadline::RoomBudget)] {
        let mut rig = Rig::new(40, chunk_tokens);
        let first = rig.reply_through(PEER, 70, 1);
        let second = rig.reply_through(PEER, 30, 1);
        assert_eq!(rig.step(), 0);
        assert!(rig.open_rooms.keys().eq([&first]));
        rig.outwait(deadline);
        assert!(rig.settle().iter().all(|&rows| rows <= chunk_tokens / 4));
        assert!(rig.is_answered(second));
    }
}

#[test]
fn a_peer_that_does_not_drain_a_withdrawn_room_gets_no_other_until_it_does() {
    let mut rig = Rig::new(100, 512);
    let withdrawn = rig.reply_through(PEER, 10, 1);
    rig.step();
    rig.tell(Event::Cancelled(withdrawn));
    let (ticket, pages) = rig.quarantine_room(withdrawn);
    rig.outwait(Deadline::Drain);
    let local = rig.reply_through(PEER, 10, 1);
    rig.settle();
    assert!(rig.is_answered(local));

    pages.release();
    rig.tell(Event::RoomClosed(ticket));
    let remote = rig.reply_through(PEER, 10, 1);
    rig.step();
    assert!(rig.open_rooms.contains_key(&remote));
}

#[test]
fn a_prompt_that_cannot_fit_beside_the_quarantine_holds_up_nobody() {
    let mut rig = Rig::new(32, 512);
    let long = rig.reply_through(PEER, 72, 1);
    rig.step();
    let (ticket, pages) = rig.time_out_room(long);
    rig.step();
    rig.outwait(Deadline::Overtaking);
    let small = rig.reply_through(PEER, 2, 1);
    rig.settle();
    assert!(rig.is_answered(small) && !rig.is_answered(long));

    pages.release();
    rig.tell(Event::RoomClosed(ticket));
    rig.settle();
    assert!(rig.is_answered(long));
}

#[test]
fn a_short_prompt_gets_a_room_beside_one_that_is_over_half_the_cache() {
    let mut rig = Rig::new(32, 512);
    let replies = [rig.reply_through(PEER, 72, 1), rig.reply_through(PEER, 5, 1)];
    rig.step();
    assert!(rig.open_rooms.keys().eq(&replies));
}

#[test]
fn the_oldest_reply_does_not_yield_to_a_younger_request_s_room() {
    let mut rig = Rig::new(10, 512);
    let old = rig.reply(8, 32);
    let mut computed = rig.step();
    let young = rig.reply_through(PEER, 17, 1);
    computed += rig.settle().iter().sum::<usize>();
    assert!(!rig.is_answered(old), "the room has the pages that it needs");

    let (ticket, pages) = rig.quarantine_room(young);
    pages.release();
    rig.tell(Event::RoomClosed(ticket));
    computed += rig.settle().iter().sum::<usize>();
    assert!(rig.is_answered(old));
    assert_eq!(computed, 8 + 31, "the old reply computed something twice");
}

#[test]
fn replies_rest_for_each_prompt_of_their_own_key_that_waits_for_the_same_cores() {
    let mut rig = Rig::new(100, 8);
    rig.scheduler.gap_per_prompt = Duration::from_millis(10);
    rig.reply(2, 50);
    assert_eq!([rig.step(), rig.step()], [2, 1]);
    for _ in 0..3 {
        rig.reply_through(&["peer"], 9, 1);
    }
    let after = |rig: &mut Rig, ms| {
        rig.now += Duration::from_millis(ms);
        rig.step()
    };
    assert_eq!([0, 29, 1, 0].map(|ms| after(&mut rig, ms)), [0, 0, 1, 0]);

    let claim = Claim { key: "other".into(), ..Claim::default() };
    rig.generate("", Generation { claim, ..rig.fresh(2, 50) }, &[]);
    assert_eq!([0, 0].map(|ms| after(&mut rig, ms)), [3, 2]);
}
