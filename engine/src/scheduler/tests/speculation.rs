//! Which drafts each step feeds.

use rand::{Rng, SeedableRng};

use super::*;
use crate::{Speculation, drafter::DraftBlock};

/// Its drafter is right for that `share` of its tokens.
fn rig(speculation: Speculation, slots: usize, share: f64) -> Rig {
    let mut rig = Rig::with_slots(4000, slots, 800);
    let options = Options {
        speculation: Some(speculation),
        max_running: slots,
        chunk_tokens: 800,
        ..Options::for_one_sequence(1, Target::Cpu { ranks: 1, threads: 1 })
    };
    let block =
        (speculation == Speculation::Dspark).then_some(DraftBlock { tokens: 2, noise_token: 0 });
    rig.scheduler.policy = Policy::new(&options, block, &rig.cache);
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    rig.drafts = Box::new(move || if random.random_bool(share) { RIGHT } else { RIGHT + 1 });
    rig
}

const RIGHT: u32 = 1;

#[test]
fn drafts_stop_at_a_page_s_end_and_no_token_is_fed_twice() {
    let mut rig = rig(Speculation::Ngram, 8, 0.0);
    let reply =
        rig.reply_to([5, 6, 7, 8, 9, 2, 3, 4, 1, 1, 9, 0, 5, 6, 7, 8, 9, 2, 3, 4].into(), 12);
    while rig.tokens(reply).is_empty() {
        rig.step();
    }
    // The first draft is 1, 9, 0, of which only the 1 is right.
    assert_eq!([rig.step(), rig.tokens(reply).len()], [4, 3]);
    assert_eq!(rig.submit(), 1);
    assert!(rig.in_flight[0].batch.rows().map(|row| row.position).eq([22]));
    assert!(rig.in_flight[0].before.is_empty());
    rig.commit();
    rig.settle();
    assert_eq!(rig.token_ids(reply), [RIGHT; 12]);
}

/// The steps that many short replies take, and the tokens that they feed in vain. A longer one
/// would find its own n-grams.
fn effort(rig: &mut Rig) -> [usize; 2] {
    let steps = Vec::from_iter((0..50).flat_map(|_| {
        let reply = rig.reply(1, 4);
        let steps = rig.settle();
        assert_eq!(rig.token_ids(reply), [RIGHT; 4]);
        steps
    }));
    [steps.len(), steps.iter().sum::<usize>() - 200]
}

#[test]
fn a_drafter_saves_steps_as_often_as_it_is_right() {
    for kind in [Speculation::Mtp, Speculation::Dspark] {
        let [never, half, always] = [0.0, 0.5, 1.0].map(|share| effort(&mut rig(kind, 8, share)));
        assert_eq!([never[0], always[0], always[1]], [200, 100, 0], "{kind:?}");
        assert!((120..170).contains(&half[0]), "{kind:?}: {half:?}");
    }
}

#[test]
fn a_drafter_that_is_always_wrong_is_seldom_asked() {
    let mut rig = rig(Speculation::Dspark, 8, 0.0);
    rig.answers = Box::new(|position| 2 + position as u32);
    rig.reply(1, 400);
    let mut passes = 0;
    let mut fed = 0;
    while let tokens @ 1.. = rig.submit() {
        match rig.commit() {
            Some(ModelPart::Main) => fed += tokens,
            _ => passes += 1,
        }
    }
    assert!(passes < 20 && fed < 410, "{passes} passes, {fed} tokens");
}

#[test]
fn n_grams_take_over_where_they_promise_more() {
    let mut rig = rig(Speculation::Mtp, 8, 0.0);
    let reply = rig.reply_to(vec![RIGHT; 40], 40);
    assert!(rig.settle().ends_with(&[PAGE_TOKENS, PAGE_TOKENS, 3]));
    assert_eq!(rig.token_ids(reply), [RIGHT; 40]);
}

#[test]
fn depth_follows_the_measured_cost_of_a_row() {
    let flat = |_| Duration::from_millis(9);
    let linear = |rows| Duration::from_millis(rows as u64);
    let [cheap, dear] = [flat, linear].map(|step_time| {
        let mut rig = rig(Speculation::Dspark, 8, 0.6);
        rig.step_time = step_time;
        effort(&mut rig)[1]
    });
    assert!(cheap > 4 * dear, "{cheap} and {dear} tokens were fed in vain");
}

#[test]
fn a_step_has_room_for_eighty_streams_with_five_drafts_each() {
    let mut rig = rig(Speculation::Dspark, 128, 1.0);
    rig.scheduler.policy.draft_block = Some(DraftBlock { tokens: 5, noise_token: 0 });
    for _ in 0..80 {
        rig.reply(1, 9);
    }
    assert_eq!(rig.submit(), 80 * 5);
    let shares = rig.scheduler.policy.share_tokens(
        &rig.scheduler.requests,
        &rig.scheduler.fairness,
        rig.now,
    );
    assert!(rig.scheduler.policy.draft_tokens(&shares) >= 80 * 5);
}

#[test]
fn drafts_fill_only_a_cheap_step_while_prompts_wait_for_the_same_cores() {
    let [alone, beside_prompts] = [0, 1].map(|gap_ms| {
        let mut rig = rig(Speculation::Ngram, 8, 0.0);
        rig.scheduler.gap_per_prompt = Duration::from_millis(gap_ms);
        rig.step_time = |rows| Duration::from_millis(10 * rows as u64);
        rig.reply_through(&["peer"], 9, 1);
        for _ in 0..4 {
            rig.reply_to(vec![RIGHT; 40], 200);
        }
        rig.settle().into_iter().skip(20).max().unwrap()
    });
    assert!(alone > 8 && beside_prompts <= 8, "{alone} and {beside_prompts} rows");
}
