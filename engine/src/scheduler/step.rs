//! Plans each step, and takes in its output.

use std::{
    collections::btree_map::Entry,
    iter::repeat,
    mem,
    ops::Range,
    time::{Duration, Instant},
};

use baton_kernels::{Draw, NotFinite, Sampled};

use super::{
    Goal, Phase, Request, RequestId, Scheduler, Update, fairness::is_contest, policy, reply::Draft,
};
use crate::{
    Chunk, RequestError, Scores, Token,
    cache::Scheduled,
    executor::{StepOutput, StepPlan},
};

/// A step whose output has not come.
pub enum InFlight {
    /// The model's drafter guesses for each of these.
    Draft(Vec<RequestId>),
    Main {
        sequences: Vec<Sequence>,
        /// Its size, if all its rows have logits.
        decode_rows: Option<usize>,
    },
}

/// One request's rows of a step.
pub struct Sequence {
    id: RequestId,
    scheduled: Scheduled,
    draft: Draft,
    draws: usize,
    /// Its tokens, apart from the draft.
    share: usize,
    /// If the step ends a prompt for a peer, where the CRCs of its last parts begin.
    freeze_checksums: Option<usize>,
}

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
        self.pausing = None;
        match self.grow_replies(now) {
            Growth::Complete => self.admit(now),
            Growth::Starved => {}
            Growth::MustDrain => return None,
        }
        let mut shares = self.policy.share_tokens(&self.requests, &self.fairness, now);
        shares.tokens.retain(|&(id, _)| Some(id) != self.pausing);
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
            request.was_paused = false;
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

    /// Takes the output of the oldest step in flight.
    pub fn commit(&mut self, output: StepOutput, now: Instant) {
        // That is the step's time if it was alone in flight, as it is wherever drafts are made.
        let took = now.saturating_duration_since(self.planned_at.unwrap_or(now));
        match self.in_flight.pop_front() {
            None => {}
            Some(InFlight::Draft(ids)) => {
                self.speculator.cost.time_pass(took);
                self.commit_drafts(ids, output);
            }
            Some(InFlight::Main { sequences, decode_rows }) => {
                if let Some(rows) = decode_rows {
                    self.speculator.cost.time_step(rows, took);
                    self.fairness.knee.time_step(rows, took);
                }
                let tokens: usize = sequences.iter().map(|sequence| sequence.share).sum();
                let prompts = sequences.iter().filter(|sequence| sequence.share > 1);
                if tokens > 2 * sequences.len() + self.fairness.cheap_rows() {
                    for request in prompts.filter_map(|sequence| self.requests.get(&sequence.id)) {
                        self.fairness.rest(&request.claim, took, now);
                    }
                }
                let StepOutput { drawn, checksums, .. } = output;
                let mut drawn = drawn.into_iter();
                let mut own = Vec::new();
                for sequence in sequences {
                    own.clear();
                    own.extend(drawn.by_ref().take(sequence.draws));
                    self.commit_sequence(sequence, &mut own, &checksums, now);
                }
            }
        }
    }

    /// Gives the request, unless it had ended and only this step was keeping it.
    pub(super) fn leave_step(&mut self, id: RequestId) -> Option<&mut Request> {
        let Entry::Occupied(mut entry) = self.requests.entry(id) else {
            return None;
        };
        let request = entry.get_mut();
        request.steps_in_flight -= 1;
        if !matches!(request.phase, Phase::Ending(_)) {
            return Some(entry.into_mut());
        }
        if request.steps_in_flight == 0 {
            entry.remove();
        }
        None
    }

    fn commit_sequence(
        &mut self,
        sequence: Sequence,
        drawn: &mut Vec<Result<Sampled, NotFinite>>,
        checksums: &[u32],
        now: Instant,
    ) {
        let id = sequence.id;
        let mut updates = mem::take(&mut self.updates);
        if let Some(request) = self.leave_step(id) {
            request.commit(sequence, drawn, checksums, &mut updates);
            request.settle(now);
        }
        self.send(id, updates.drain(..), now);
        self.updates = updates;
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

    fn commit(
        &mut self,
        Sequence { scheduled, draft, freeze_checksums, .. }: Sequence,
        drawn: &mut Vec<Result<Sampled, NotFinite>>,
        checksums: &[u32],
        updates: &mut Vec<Update>,
    ) {
        if self.steps_in_flight == 0 {
            self.pending_draw = None;
        }
        updates.extend(self.score(drawn));
        let is_right = |(token, drawn): &(&u32, &Result<Sampled, _>)| {
            drawn.as_ref().is_ok_and(|sampled| sampled.token == **token)
        };
        let drafted = draft.tokens.len();
        let accepted = draft.tokens.iter().zip(&*drawn).take_while(is_right).count();
        let known = self.tokens.len();
        for drawn in drawn.drain(..).take(accepted + 1) {
            if updates.last().is_none_or(|update| !update.is_last()) {
                self.emit(drawn, updates);
            }
        }
        if let (Goal::Reply(reply), came @ [_, ..]) = (&mut self.goal, &self.tokens[known..]) {
            reply.guesses.judge(came);
        }
        if drafted > 0 {
            metrics::counter!("baton_draft_tokens_total").increment(drafted as u64);
            metrics::counter!("baton_draft_tokens_accepted_total").increment(accepted as u64);
        }
        let right = self.tokens.len().min(scheduled.end - drafted + accepted);
        if let Some(table) = self.phase.table_mut() {
            table.commit(scheduled, &self.tokens[..right], checksums);
        }
        updates.extend(self.next_chunk(freeze_checksums.and_then(|first| checksums.get(first..))));
    }

    /// Takes all of `drawn`, if these are a scorer's.
    fn score(&mut self, drawn: &mut Vec<Result<Sampled, NotFinite>>) -> Option<Update> {
        let Goal::Scores(scorer) = &mut self.goal else { return None };
        let first_row = scorer.first_row();
        let count = Some(drawn.len()).filter(|&count| count > 0)?;
        let scores = Vec::from_iter(drawn.drain(..).map_while(Result::ok));
        if scores.len() < count {
            return Some(Update::Failed(RequestError::NotFinite(first_row + scores.len())));
        }
        self.phase.table_mut()?.will_not_freeze();
        Some(Update::Scores(Scores { scores, is_last: scorer.advance(&self.tokens, count) }))
    }

    /// Adds a token to a reply.
    fn emit(&mut self, drawn: Result<Sampled, NotFinite>, updates: &mut Vec<Update>) {
        let Goal::Reply(reply) = &mut self.goal else { return };
        let Ok(sampled) = drawn else {
            return updates.push(Update::Failed(RequestError::NotFinite(self.tokens.len() - 1)));
        };
        if let Some(table) = self.phase.table_mut() {
            table.will_not_freeze();
        }
        let token = sampled.token;
        self.tokens.push(token);
        let finish = reply.finish(token, self.tokens.len());
        updates.push(Update::Token(Token { sampled, finish, origin: self.origin.take() }));
        if finish.is_none() {
            updates.extend(reply.observe(token).err().map(Update::Failed));
        }
    }

    /// What a prompt for a peer has sealed since its last chunk. `freeze_checksums` are those of
    /// the step that ended the prompt, if one just has.
    pub(super) fn next_chunk(&mut self, freeze_checksums: Option<&[u32]>) -> Option<Update> {
        let Goal::Pages { sent, peer_checksums } = &mut self.goal else { return None };
        let table = self.phase.table()?;
        let mut sealed = table.sealed().get(*sent..).unwrap_or_default().to_vec();
        *sent += sealed.len();
        let is_last = table.computed() == self.tokens.len();
        let dispute = is_last.then(|| table.compare(peer_checksums)).flatten();
        if is_last {
            sealed.extend(self.take_table()?.freeze(freeze_checksums));
        }
        let reuse = self.origin.as_ref().map(|origin| origin.reuse).unwrap_or_default();
        (!sealed.is_empty()).then_some(Update::Chunk(Chunk { sealed, reuse, dispute, is_last }))
    }
}
