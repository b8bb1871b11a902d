//! What each step computes.

use baton_kernels::Input;

use super::*;
use crate::{
    Finish,
    cache::{Lookup, PrefixMatch},
};

#[test]
fn a_long_prompt_goes_in_chunks_while_replies_continue() {
    let mut rig = Rig::new(100, 8);
    rig.reply(2, 5);
    assert_eq!(rig.step(), 2);
    rig.reply(20, 1);
    assert_eq!(rig.settle(), [9, 9, 5, 1]);
}

#[test]
fn a_short_prompt_passes_a_long_one_which_keeps_a_quarter_of_each_chunk() {
    let mut rig = Rig::new(100, 16);
    let long = rig.reply(65, 1);
    let short = rig.reply(13, 1);
    let steps = [(); 6].map(|()| (rig.step(), rig.tokens(long).len(), rig.tokens(short).len()));
    assert_eq!(steps, [(16, 0, 0), (17, 0, 1), (16, 0, 1), (16, 0, 1), (12, 0, 1), (1, 1, 1)]);
}

#[test]
fn of_prompts_with_about_as_much_left_the_one_with_most_cached_passes() {
    let mut rig = Rig::new(200, 8);
    rig.reply_to(vec![0; 41], 1);
    rig.settle();
    rig.reply(200, 1);
    let [fresh, later] = [rig.reply(12, 1), rig.reply_to(vec![0; 52], 1)];
    while rig.tokens(later).is_empty() {
        assert!(rig.step() > 0 && rig.tokens(fresh).is_empty());
    }
}

#[test]
fn pages_are_taken_as_a_reply_grows() {
    let mut rig = Rig::new(100, 8);
    rig.reply(3, 300);
    let in_use = [(); 7].map(|()| (rig.step(), rig.cache.usage().in_use).1);
    assert_eq!(in_use, [1, 1, 2, 2, 2, 2, 3]);
}

#[test]
fn a_prefill_gives_exactly_the_parts_that_a_room_expects_cached_or_not() {
    for tokens in [1, 7, 8, 9].map(|count| vec![0; count]) {
        let mut rig = Rig::new(10, 3);
        let (receiver, _) = KvCache::tiny(10, 1);
        let wanted = receiver.allocate(&need(&tokens, Purpose::Receive), 0, Lookup::Device);
        let wanted = wanted.ok().and_then(PrefixMatch::load).unwrap().extents();
        for reused in [0, tokens.len() / PAGE_TOKENS * PAGE_TOKENS] {
            let id = rig.prefill(tokens.clone(), Claim::default());
            assert_eq!(rig.settle().iter().sum::<usize>(), tokens.len() - reused);
            let chunks = rig.results.remove(&id).unwrap().into_iter().map(Update::into_chunk);
            let sealed = Vec::from_iter(chunks.flat_map(|chunk| chunk.unwrap().sealed));
            let sent = sealed.iter().flat_map(|sealed| sealed.parts()).map(|(extent, _)| extent);
            let name = |extent: Extent| (extent.pool, extent.page);
            assert!(sent.map(name).eq(wanted.iter().cloned().map(name)));
        }
    }
}

#[test]
fn prompts_that_arrive_together_compute_what_they_share_once() {
    let mut rig = Rig::new(200, 50);
    let replies = [5, 6, 7].map(|own| rig.reply_to([vec![0; 102], vec![own; 20]].concat(), 1));
    assert_eq!(rig.settle().iter().sum::<usize>(), 122 + 2 * 22);
    assert_eq!(
        replies.map(|reply| rig.tokens(reply)[0].origin.as_ref().unwrap().reuse.tokens()),
        [0, 100, 100]
    );
}

#[test]
fn a_next_turn_resumes_in_the_reply_and_a_fork_gets_a_snapshot_for_those_after_it() {
    let mut rig = Rig::new(200, 50);
    let mut computed = |runs: &[(u32, usize)], max_tokens| {
        let prompt = runs.iter().flat_map(|&(token, count)| vec![token; count]);
        rig.reply_to(prompt.collect(), max_tokens);
        rig.settle().iter().sum::<usize>()
    };
    assert_eq!(computed(&[(0, 30)], 11), 40);
    assert_eq!(computed(&[(0, 30), (1, 11), (5, 6)], 1), 7);
    assert_eq!(computed(&[(0, 30), (6, 6)], 1), 8);
    assert_eq!(computed(&[(0, 13), (7, 10)], 1), 23);
    assert_eq!(computed(&[(0, 13), (8, 10)], 1), 11);
}

fn overlapped(pages: usize) -> Rig {
    let mut rig = Rig::new(pages, 8);
    rig.scheduler.policy.steps_in_flight = 2;
    rig
}

#[test]
fn the_next_step_feeds_tokens_that_have_not_been_drawn_yet() {
    let mut rig = overlapped(100);
    let replies = [rig.reply(2, 2), rig.reply(3, 3)];
    assert_eq!([rig.submit(), rig.submit(), rig.submit()], [5, 2, 0]);
    let inputs = rig.in_flight[1].batch.rows().map(|row| row.input);
    assert!(inputs.eq([Input::Sampled(0), Input::Sampled(1)]));

    rig.commit();
    assert_eq!(rig.submit(), 1, "a reply gets no step past its length");
    while rig.commit().is_some() {}
    assert_eq!(replies.map(|reply| rig.tokens(reply).len()), [2, 3]);
}

#[test]
fn a_reply_that_ends_keeps_its_blocks_until_the_step_in_flight_has_ended() {
    for is_cancelled in [false, true] {
        let mut rig = overlapped(100);
        let stop_tokens = if is_cancelled { vec![] } else { vec![1] };
        let reply = rig.generate("", Generation { stop_tokens, ..rig.fresh(4, 9) }, &[]);
        assert_eq!([rig.submit(), rig.submit()], [4, 1]);
        rig.commit();
        if is_cancelled {
            rig.tell(Event::Cancelled(reply));
        }
        assert_eq!(rig.submit(), 0);
        assert_eq!(rig.cache.usage().in_use, 2);
        rig.commit();
        assert_eq!(rig.cache.available(), rig.cache.capacity());
        let finishes = Vec::from_iter(rig.tokens(reply).iter().map(|token| token.finish));
        assert_eq!(finishes, [(!is_cancelled).then_some(Finish::Stop)]);
    }
}

#[test]
fn nobody_is_preempted_while_a_step_is_in_flight() {
    let mut rig = overlapped(3);
    let old = rig.reply(3, 9);
    let young = rig.reply(3, 9);
    assert_eq!([rig.submit(), rig.submit()], [6, 2]);
    rig.commit();
    assert_eq!(rig.submit(), 0, "both need a page, and there is one");
    rig.commit();
    rig.settle();
    assert_eq!([old, young].map(|reply| rig.token_ids(reply)), [[1; 9]; 2]);
}
