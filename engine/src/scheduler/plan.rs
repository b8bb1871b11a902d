//! Plans each step.

use std::{
    iter::repeat,
    ops::Range,
    time::{Duration, Instant},
};

use baton_kernels::Draw;

use super::{
    Goal, Phase, Request, RequestId, Scheduler,
    fairness::is_contest,
    policy,
    reply::Draft,
    step::{InFlight, Sequence},
};
use crate::executor::StepPlan;

/// Whether every running reply has a page for its next token.
#[derive(PartialEq)]
enum Growth {
    Complete,
    /// Some must wait for blocks that are on their way back.
    Starved,
    /// A request must be preempted, which has to wait for the step in flight.
    MustDrain,
}

impl Scheduler {
    /// The next step of the trunk, if anything can run.
    pub fn plan(&mut self, now: Instant) -> Option<StepPlan> {
        let (mut shares, spare_rows) = self.share_step(now)?;
        self.speculator.steps += 1;
        if self.cache.layout().tail_tokens().is_some() {
            let table = |id| self.requests[id].phase.table();
            let is_before_tail = |id| table(id).is_some_and(|own| own.tokens_before_tail() > 0);
            let (last, first): (Vec<_>, _) = shares.iter().partition(|(id, _)| is_before_tail(id));
            shares = [first, last].concat();
        }
        Some(self.plan_main(&shares, spare_rows, now))
    }

    /// How many tokens each request has in the next step, and how many rows are left for drafts.
    pub(super) fn share_step(&mut self, now: Instant) -> Option<(Vec<(RequestId, usize)>, usize)> {
        if self.in_flight.len() == self.policy.steps_in_flight {
            return None;
        }
        self.enforce_deadlines(now);
        self.promote(now);
        self.preempting = None;
        match self.grow_replies(now) {
            Growth::Complete => self.admit(now),
            Growth::Starved => {}
            Growth::MustDrain => return None,
        }
        let mut shares = self.policy.share_tokens(&self.requests, &self.fairness, now);
        shares.tokens.retain(|&(id, _)| Some(id) != self.preempting);
        shares.tokens.retain(|(id, share)| {
            let table = self.requests.get_mut(id).and_then(|request| request.phase.table_mut());
            table.is_some_and(|table| table.grow(*share))
        });
        let gap = self.gap_for_prompts();
        self.is_resting = self.should_rest(&shares.tokens, gap, now);
        let mut spare_rows = self.policy.draft_tokens(&shares);
        // While others want the time, drafts may only fill a step up to the size that is cheap.
        if !gap.is_zero() || is_contest(&self.requests) {
            let rows = shares.tokens.iter().map(|&(_, share)| share).sum();
            spare_rows = spare_rows.min(self.fairness.cheap_rows().saturating_sub(rows));
        }
        (!shares.tokens.is_empty() && !self.is_resting).then_some((shares.tokens, spare_rows))
    }

    /// Whether replies leave their cores to the prompts that wait for a peer. The fewer steps are
    /// larger, and so read the weights less often. No key's prompts slow another's replies so.
    fn should_rest(&self, shares: &[(RequestId, usize)], gap: Duration, now: Instant) -> bool {
        !gap.is_zero()
            && self.planned_at.is_some_and(|last| now < last + gap)
            && !shares.is_empty()
            && shares.iter().all(|&(_, share)| share == 1)
            && !is_contest(&self.requests)
    }

    fn gap_for_prompts(&self) -> Duration {
        if self.gap_per_prompt.is_zero() {
            return Duration::ZERO;
        }
        let is_in_room = |own: &&Request| matches!(own.phase, Phase::AwaitingTransfer(_));
        self.gap_per_prompt * self.requests.values().filter(is_in_room).count() as u32
    }

    fn grow_replies(&mut self, now: Instant) -> Growth {
        loop {
            let mut is_short = false;
            for request in self.requests.values_mut() {
                let more = request.feedable();
                is_short |= request.phase.table_mut().is_some_and(|table| !table.grow(more));
            }
            if !is_short {
                return Growth::Complete;
            }
            if !self.in_flight.is_empty() {
                return Growth::MustDrain;
            }
            let Some(victim) = policy::victim(&self.requests) else { return Growth::Starved };
            let is_loading = matches!(self.requests[&victim].phase, Phase::LoadingPrefix(_));
            if is_loading || self.budget.expects_blocks(&self.policy, now) {
                return Growth::Starved;
            }
            self.preempt(victim, now);
        }
    }

    fn plan_main(&mut self, shares: &[(RequestId, usize)], spare: usize, now: Instant) -> StepPlan {
        let drafts = self.choose_drafts(shares, spare);
        let drafted = drafts.iter().map(|own| own.tokens.len()).chain(repeat(0));
        let rows = shares.iter().zip(drafted).map(|(&(id, share), more)| (id, share + more));
        self.fairness.charge(rows, &self.requests);
        let mut drafts = drafts.into_iter();
        let mut plan = StepPlan::default();
        let tables = shares.iter().filter_map(|(id, _)| self.requests.get(id)?.phase.table());
        plan.batch.reserve(shares.len(), tables.map(|table| table.page_ids().len()).sum());
        let mut sequences = Vec::with_capacity(shares.len());
        for &(id, share) in shares {
            let draft = drafts.next().unwrap_or_default();
            let Some(request) = self.requests.get_mut(&id) else { continue };
            sequences.extend(request.schedule(id, share, draft, &mut plan));
            request.pending_draw.take_if(|_| !self.policy.feeds_drawn_tokens);
            request.last_step = Some(now);
            request.was_preempted = false;
            request.settle(now);
        }
        self.planned_at = Some(now);
        self.speculator.has_drafted = false;
        metrics::counter!("baton_computed_tokens_total").increment(plan.batch.tokens() as u64);
        let decode_rows = Some(plan.batch.tokens()).filter(|&rows| rows == plan.batch.logit_rows());
        self.in_flight.push_back(InFlight::Main { sequences, decode_rows });
        plan
    }

    /// The draws of the step that was planned last.
    pub fn draws(&self) -> Vec<Draw> {
        let mut draws = Vec::with_capacity(self.requests.len().min(self.policy.capacity.slots));
        let mut add = |id, draft: &Draft, rows: Range<usize>| {
            let Some(Request { goal, tokens, .. }) = self.requests.get(id) else { return };
            match goal {
                Goal::Reply(reply) => reply.add_draws(tokens.len(), draft, &mut draws),
                Goal::Scores(scorer) => scorer.add_draws(tokens, rows, &mut draws),
                Goal::Pages { .. } => {}
            }
        };
        match self.in_flight.back() {
            None => {}
            Some(InFlight::Main { sequences, .. }) => {
                for sequence in sequences.iter().filter(|sequence| sequence.draws > 0) {
                    let end = sequence.scheduled.end;
                    add(&sequence.id, &sequence.draft, end - sequence.draws..end);
                }
            }
            Some(InFlight::Draft(_)) if self.policy.draft_block.is_some() => {}
            // With the reply's own draw, an MTP block's token agrees with the model's most often.
            Some(InFlight::Draft(ids)) => {
                for id in ids {
                    add(id, &Draft::default(), 0..0);
                }
                for draw in &mut draws {
                    draw.logprobs = None;
                }
            }
        }
        draws
    }
}

impl Request {
    /// Adds its next `share` tokens and the draft to `plan`.
    fn schedule(
        &mut self,
        id: RequestId,
        share: usize,
        draft: Draft,
        plan: &mut StepPlan,
    ) -> Option<Sequence> {
        let is_last = share == self.feedable();
        let table = self.phase.table_mut()?;
        let position = table.scheduled();
        if table.tokens_before_tail() > 0 {
            plan.batch.end_tail();
            metrics::counter!("baton_tokens_before_tail_total").increment(share as u64);
        }
        match self.pending_draw.take() {
            Some(draw) => plan.batch.push_sampled(draw, position, table.slot(), table.page_ids()),
            None => {
                let tokens = self.tokens[position..][..share].iter().chain(&draft.tokens);
                plan.batch.push(tokens, position, table.slot(), table.page_ids());
                plan.batch.follow(&self.tokens[..position]);
            }
        }
        let scheduled = table.schedule(share + draft.tokens.len(), plan);
        let mut sequence =
            Sequence { id, scheduled, draft, draws: 0, share, freeze_checksums: None };
        match &self.goal {
            Goal::Scores(scorer) => {
                sequence.draws = scorer.rows_among(position..position + share);
                plan.batch.want_logits_after_last(sequence.draws);
            }
            _ if !is_last => {}
            Goal::Pages { .. } => sequence.freeze_checksums = Some(table.schedule_freeze(plan)),
            Goal::Reply(_) => {
                sequence.draws = 1 + sequence.draft.tokens.len();
                self.pending_draw = Some(plan.batch.logit_rows());
                plan.batch.verify_last(sequence.draft.tokens.len());
            }
        }
        self.steps_in_flight += 1;
        Some(sequence)
    }
}
