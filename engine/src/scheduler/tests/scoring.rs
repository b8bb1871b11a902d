//! Teacher-forced passes, and those that run in the background.

use super::*;
use crate::{ScoreKind, Scoring};

impl Rig {
    fn score(&mut self, length: usize, first: usize, is_background: bool) -> RequestId {
        let tokens = self.fresh(length, 0).prompt;
        let need =
            AllocationRequest { is_background, ..need(&tokens[..first - 1], Purpose::Compute) };
        let kind = ScoreKind::Prompt { top: 0 };
        let (scorer, fed) = Scorer::new(Scoring {
            claim: Claim::default(),
            tokens,
            first,
            cache_salt: String::new(),
            kind,
            is_background,
        });
        let goal = Goal::Scores(scorer.into());
        self.arrive(Request::new("", fed, need, goal, None, READER_SPACE, self.now))
    }

    fn scored(&self, id: RequestId) -> usize {
        let updates = self.results.get(&id).into_iter().flatten();
        updates.map(|own| if let Update::Scores(own) = own { own.scores.len() } else { 0 }).sum()
    }
}

#[test]
fn a_pass_scores_each_token_once_within_the_rows_that_have_logits() {
    let mut rig = Rig::with_slots(100, 3, 50);
    let pass = rig.score(90, 61, false);
    let steps = rig.settle();
    assert!(steps[..2] == [50, 10] && steps[2..].iter().max() == Some(&3), "{steps:?}");
    assert_eq!((rig.scored(pass), rig.cache.usage().in_use), (29, 0));
}

#[test]
fn a_background_pass_gets_only_what_a_later_prompt_leaves_of_a_chunk() {
    let mut rig = Rig::new(100, 20);
    rig.reply(60, 1);
    let steps_alone = rig.settle().len();
    let pass = rig.score(150, 145, true);
    let reply = rig.reply(60, 1);
    for _ in 0..steps_alone {
        rig.step();
    }
    assert!(rig.is_answered(reply) && rig.scored(pass) == 0);
    rig.settle();
    assert_eq!(rig.scored(pass), 5);
}

#[test]
fn a_background_pass_gives_its_pages_up_to_a_reply_that_needs_them() {
    let mut rig = Rig::new(20, 10);
    let pass = rig.score(70, 65, true);
    rig.step();
    let reply = rig.reply(60, 2);
    for _ in 0..8 {
        rig.step();
    }
    assert!(rig.is_answered(reply) && rig.scored(pass) == 0);
    rig.settle();
    assert_eq!((rig.scored(pass), rig.cache.usage().in_use), (5, 0));
}
