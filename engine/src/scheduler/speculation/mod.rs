//! Decides which drafts a step feeds.
//!
//! Each reply has a guess from its own n-grams, and may have one from the model's drafter. It
//! offers the one that promises more, and the step takes as much of all offers as pays.

mod cost;
mod depth;
mod guess;
mod ngram;

use std::time::Instant;

use baton_kernels::Drafted;
pub use cost::StepCost;
use guess::Guess;
pub use ngram::NgramIndex;

use super::{Goal, Phase, Request, RequestId, Scheduler, reply::Draft, step::InFlight};
use crate::{
    TokenMask,
    drafter::{mtp_guess, push_draft},
    executor::{StepOutput, StepPlan},
};

/// The most steps from one pass of the model's drafter for a reply to the next.
const LONGEST_INTERVAL: u64 = 64;

#[derive(Default)]
pub struct Speculator {
    pub cost: StepCost,
    pub steps: u64,
    /// Whether the last step was the drafter's.
    pub has_drafted: bool,
}

/// One reply's guesses.
pub struct Guesses {
    index: NgramIndex,
    ngram: Guess,
    model: Guess,
    /// The drafter is asked in the steps whose number this divides. It is a power of two, so that
    /// the replies which seldom ask share a pass.
    interval: u64,
}

impl Default for Guesses {
    fn default() -> Self {
        Self {
            index: NgramIndex::default(),
            ngram: Guess::default(),
            model: Guess::default(),
            interval: 1,
        }
    }
}

impl Guesses {
    /// Learns from the tokens that a step has given.
    pub fn judge(&mut self, came: &[u32]) {
        self.ngram.judge(came);
        self.model.judge(came);
    }

    /// Looks up the n-grams, and cuts both guesses to what the next step could feed.
    fn update(&mut self, tokens: &[u32], most: usize, mask: Option<&TokenMask>) {
        self.ngram.tokens = self.index.guess(tokens);
        for guess in [&mut self.ngram.tokens, &mut self.model.tokens] {
            let is_barred =
                guess.first().zip(mask).is_some_and(|(own, mask)| !mask.allows(own.token));
            guess.truncate(if is_barred { 0 } else { most });
        }
    }

    fn best(&self) -> &Guess {
        let prefers_ngram = self.ngram.expected_tokens() > self.model.expected_tokens();
        if prefers_ngram { &self.ngram } else { &self.model }
    }

    /// While the drafter's guesses are worth fewer tokens than its pass, it is asked ever less.
    fn weigh_pass(&mut self, row_price: f32, pass_price: f32) {
        if !self.model.tokens.is_empty() {
            let gain: f32 = self.model.survival().map(|chance| (chance - row_price).max(0.0)).sum();
            self.interval =
                if gain > pass_price { 1 } else { LONGEST_INTERVAL.min(2 * self.interval) };
        }
    }
}

impl Scheduler {
    /// A pass of the model's drafter, if one should come before the next step.
    pub fn plan_drafts(&mut self, now: Instant) -> Option<StepPlan> {
        if !self.policy.has_drafter() || self.speculator.has_drafted {
            return None;
        }
        let (shares, spare_rows) = self.share_step(now)?;
        let block = self.policy.draft_block;
        let guessed = block.map_or(1, |block| block.tokens);
        let mut plan = StepPlan::default();
        let mut ids = Vec::new();
        for (id, _) in shares {
            let request = self.requests.get_mut(&id)?;
            let is_asking = |own: &mut Guesses| {
                self.speculator.steps.is_multiple_of(own.interval)
                    && own.ngram.expected_tokens() < guessed as f32
            };
            if ids.len() == spare_rows.min(self.policy.most_drafting())
                || !request.guesses().is_some_and(is_asking)
            {
                continue;
            }
            let table = request.phase.table_mut()?;
            table.clean(1, &mut plan.before);
            let position = table.scheduled();
            push_draft(
                &mut plan.batch,
                block,
                request.tokens[position],
                position,
                table.slot(),
                table.page_ids(),
            );
            request.steps_in_flight += 1;
            ids.push(id);
        }
        if ids.is_empty() {
            return None;
        }
        self.speculator.has_drafted = true;
        self.planned_at = Some(now);
        self.in_flight.push_back(InFlight::Draft(ids));
        Some(plan)
    }

    pub(super) fn commit_drafts(&mut self, ids: Vec<RequestId>, output: StepOutput) {
        for (nth, id) in ids.into_iter().enumerate() {
            let guess: Vec<Drafted> = match self.policy.draft_block {
                Some(block) => output.drafted[nth * block.tokens..][..block.tokens].into(),
                None => output.drawn[nth].iter().map(mtp_guess).collect(),
            };
            if let Some(Request { goal: Goal::Reply(reply), tokens, name, .. }) =
                self.leave_step(id)
            {
                let confidences = || Vec::from_iter(guess.iter().map(|own| own.confidence));
                tracing::debug!(request_id = &**name, after = tokens.len(), confidences = ?confidences(), "drafted");
                reply.guesses.model.tokens = guess;
            }
        }
    }

    /// A draft for each of the `shares`, of `spare_rows` tokens at most in all.
    pub(super) fn choose_drafts(
        &mut self,
        shares: &[(RequestId, usize)],
        spare_rows: usize,
    ) -> Vec<Draft> {
        if spare_rows == 0 {
            return Vec::new();
        }
        let mut asked = 0;
        let offer = |(id, _): &(RequestId, usize)| {
            let guesses = self.requests.get_mut(id).and_then(Request::guesses);
            asked += guesses.iter().filter(|own| !own.model.tokens.is_empty()).count();
            guesses.map(|own| own.best().survival().collect()).unwrap_or_default()
        };
        let offers = Vec::from_iter(shares.iter().map(offer));
        let known_rows = shares.iter().map(|&(_, share)| share).sum();
        let cost = &self.speculator.cost;
        let depths = depth::choose(&offers, known_rows, spare_rows, cost.exponent());
        let pass_price = cost.pass_share() * shares.len() as f32 / asked as f32;
        let take = |((id, _), depth): (&(RequestId, usize), usize)| {
            let Request { goal: Goal::Reply(reply), phase, .. } = self.requests.get_mut(id)? else {
                return None;
            };
            reply.guesses.weigh_pass(depths.price, pass_price);
            let draft = reply
                .vet(reply.guesses.best().tokens[..depth].iter().map(|own| own.token).collect());
            phase.table_mut()?.grow(1 + draft.tokens.len()).then_some(draft)
        };
        shares.iter().zip(depths.tokens).map(take).map(Option::unwrap_or_default).collect()
    }
}

impl Request {
    /// The most that the next step could take as its draft.
    pub(super) fn best_guess(&mut self) -> Vec<u32> {
        self.guesses().iter().flat_map(|own| &own.best().tokens).map(|own| own.token).collect()
    }

    /// Its guesses for the next step, if that could feed a draft.
    fn guesses(&mut self) -> Option<&mut Guesses> {
        let credit = self.credit();
        let (Goal::Reply(reply), Phase::Decode(table)) = (&mut self.goal, &self.phase) else {
            return None;
        };
        let left = reply.most_tokens.saturating_sub(self.tokens.len());
        let most =
            table.step_limit().min(left).min(credit).checked_sub(1).filter(|&most| most > 0)?;
        reply.guesses.update(&self.tokens, most, reply.mask.as_ref());
        Some(&mut reply.guesses)
    }
}
