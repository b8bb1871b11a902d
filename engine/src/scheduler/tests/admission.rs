//! Who gets blocks, and who gives them up.

use super::*;

#[test]
fn replies_that_cannot_fit_together_all_finish() {
    let mut rig = Rig::new(8, 8);
    let replies = [(); 4].map(|()| rig.reply(2, 30));
    let computed: usize = rig.settle().iter().sum();
    assert!(computed > 4 * 31, "nothing was preempted");
    for reply in replies {
        assert!(rig.is_answered(reply));
        assert_eq!(rig.token_ids(reply), [1; 30]);
    }
    assert_eq!(rig.cache.usage().in_use, 0);
}

#[test]
fn hanging_up_frees_a_request_at_once() {
    let mut rig = Rig::new(10, 4);
    let requests = [rig.reply(40, 1), rig.reply(40, 1)];
    assert_eq!(rig.step(), 4);
    for request in requests {
        rig.tell(Event::Cancelled(request));
    }
    assert_eq!(rig.cache.available(), rig.cache.capacity());
    assert_eq!(rig.scheduler.load(), Load::default());
}

#[test]
fn a_stalled_reader_yields_to_a_growing_reply_and_to_a_queued_prompt_and_loses_no_token() {
    for (prompt_tokens, max_tokens) in [(1, 200), (200, 1)] {
        let mut rig = Rig::new(80, 512);
        let stalled = rig.reply(1, 300);
        rig.stalled_readers.insert(stalled);
        rig.settle();
        assert_eq!(rig.tokens(stalled).len(), READER_SPACE - 1);

        let other = rig.reply(prompt_tokens, max_tokens);
        rig.outwait(Deadline::Yield);
        rig.settle();
        assert!(rig.is_answered(other));

        rig.tell(Event::Read(stalled, READER_SPACE - 1));
        rig.settle();
        assert_eq!(rig.token_ids(stalled), [1; 300]);
    }
}

#[test]
fn every_wait_ends_in_an_error() {
    let mut rig = Rig::new(80, 512);
    let unread = rig.reply(1, 300);
    rig.stalled_readers.insert(unread);
    rig.settle();
    let _taken = rig.cache.reserve(4).unwrap();
    let queued = rig.reply(319, 1);
    rig.outwait(Deadline::Queue);
    rig.step();
    assert!(matches!(rig.failure(unread), Some(RequestError::Unread(_))));
    assert_eq!(rig.failure(queued), Some(RequestError::QueueTimeout(QUEUE_TIMEOUT)));
    assert_eq!(rig.cache.usage().in_use, 1);
}

#[test]
fn a_request_that_does_not_fit_lets_others_pass_and_does_not_starve() {
    let mut rig = Rig::new(20, 512);
    rig.reply(16, 8);
    rig.step();
    let large = rig.reply(72, 1);
    let small = rig.reply(4, 1);
    rig.step();
    assert!(rig.is_answered(small) && !rig.is_answered(large));

    // One of these arrives at every step, so the cache is never empty by chance.
    let mut steps = 0;
    while !rig.is_answered(large) {
        rig.reply(12, 4);
        rig.now += Duration::from_secs(1);
        rig.step();
        steps += 1;
        assert!(steps < 20, "the large request starves");
    }
}

#[test]
fn the_choices_of_one_request_leave_slots_for_others() {
    let mut rig = Rig::with_slots(200, 8, 512);
    let choices = [(); 16].map(|()| rig.generate("many", rig.fresh(2, 20), &[]));
    assert_eq!(rig.step(), 6 * 2);
    let other = rig.generate("other", rig.fresh(2, 1), &[]);
    rig.step();
    assert!(rig.is_answered(other));
    rig.settle();
    assert!(choices.iter().all(|&choice| rig.is_answered(choice)));
}

#[test]
fn a_choice_whose_reader_has_stalled_does_not_hold_up_the_next() {
    let mut rig = Rig::with_slots(200, 2, 512);
    let [stalled, next] = [300, 1].map(|tokens| rig.generate("many", rig.fresh(2, tokens), &[]));
    rig.stalled_readers.insert(stalled);
    rig.settle();
    assert!(!rig.is_answered(next));
    rig.outwait(Deadline::Yield);
    rig.settle();
    assert!(rig.is_answered(next));
}
