//! Takes in each step's output.

use std::{collections::btree_map::Entry, mem, time::Instant};

use baton_kernels::{NotFinite, Sampled};

use super::{
    Goal, Phase, Request, RequestId, Scheduler, Update,
    step::{InFlight, Sequence},
};
use crate::{Chunk, RequestError, Scores, Token, executor::StepOutput};

impl Scheduler {
    /// Takes the output of the oldest step in flight.
    pub fn commit(&mut self, output: StepOutput, now: Instant) {
        // This is the step's time if it ran alone, and an estimate where steps overlap.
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
