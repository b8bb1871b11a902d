//! One job, from the queue to its last result.

use std::{borrow::Cow, mem, sync::Arc, time::Instant};

use baton_kernels::{Batch, Draw, NotFinite, Sampled};
use baton_prefix::Key;
use tokio::sync::mpsc;

use super::{
    drafter::{self, Drafter},
    guide::Guide,
};
use crate::{
    AllocationRequest, Chunk, Constraint, Finish, Generation, Purpose, RequestError, Token,
    Updates, cache::BlockTable, sampler::Sampler, tp_group::Drawn,
};

/// Results that may wait for a slow reader before its job pauses.
const UNREAD_RESULTS: usize = 256;

type Outlet<T> = mpsc::Sender<Result<T, RequestError>>;

enum Goal {
    Reply {
        sampler: Box<Sampler>,
        stop_tokens: Vec<u32>,
        end: usize,
        out: Outlet<Token>,
    },
    /// `sent` counts the pages that the reader has.
    Pages {
        sent: usize,
        out: Outlet<Chunk>,
    },
}

pub struct Sequence {
    tokens: Vec<u32>,
    /// What it asks of the pool whenever it has no context.
    pub(super) need: AllocationRequest,
    /// How many tokens it did not have to compute, until that has been reported.
    reused: Option<usize>,
    /// Absent while it waits, whether for the first time or after a preemption.
    pub(super) context: Option<BlockTable>,
    /// When it was queued or last made progress.
    pub(super) since: Instant,
    goal: Goal,
    guide: Option<Guide>,
    drafter: Drafter,
    /// Guesses at the next tokens, which the step under way feeds too.
    draft: Vec<u32>,
    /// What the guide would allow after each of them.
    allowed_ahead: Vec<Arc<[u32]>>,
}

impl Sequence {
    /// Generates until the sequence is `end` tokens long at most. `history` is that of `generation`.
    pub fn reply(
        generation: Generation,
        history: AllocationRequest,
        end: usize,
        now: Instant,
    ) -> (Self, Updates<Token>) {
        let (out, updates) = mpsc::channel(UNREAD_RESULTS);
        let sampler = Box::new(Sampler::new(&generation));
        let Generation { prompt, generated, stop_tokens, .. } = generation;
        let goal = Goal::Reply { sampler, stop_tokens, end, out };
        (Self::new([prompt, generated].concat(), history, goal, now), updates)
    }

    /// Computes `tokens` and hands over their pages, but for the first `skipped`.
    pub fn pages(
        tokens: Vec<u32>,
        need: AllocationRequest,
        skipped: usize,
        now: Instant,
    ) -> (Self, Updates<Chunk>) {
        let (out, updates) = mpsc::channel(UNREAD_RESULTS);
        (Self::new(tokens, need, Goal::Pages { sent: skipped, out }, now), updates)
    }

    fn new(tokens: Vec<u32>, need: AllocationRequest, goal: Goal, since: Instant) -> Self {
        let need = AllocationRequest { tokens: tokens.len(), purpose: Purpose::Compute, ..need };
        let (reused, context, guide, drafter, draft, allowed_ahead) = Default::default();
        Self { tokens, need, reused, context, since, goal, guide, drafter, draft, allowed_ahead }
    }

    /// Gives it its pages, of which `reused` tokens were computed for others. It says whether the
    /// job goes on.
    pub fn resume(&mut self, context: BlockTable, reused: usize) -> bool {
        self.reused.get_or_insert(reused);
        self.context = Some(context);
        self.hand_over()
    }

    /// Takes its pages away. What it has sealed stays cached for as long as there is room.
    pub(super) fn preempt(&mut self, page_tokens: usize, now: Instant) {
        (self.context, self.since) = (None, now);
        let history = self.len() - usize::from(matches!(self.goal, Goal::Reply { .. }));
        let AllocationRequest { root, keys, tokens, .. } = &mut self.need;
        let last: Key = keys.last().copied().unwrap_or(*root);
        let more = last.chain(&self.tokens[keys.len() * page_tokens..history], page_tokens);
        (*keys, *tokens) = ([&keys[..], &more].concat().into(), self.tokens.len());
    }

    pub fn under(mut self, constraint: Option<Box<dyn Constraint>>) -> Result<Self, RequestError> {
        self.guide = constraint.map(Guide::new).transpose().map_err(RequestError::Constraint)?;
        Ok(self)
    }

    pub(super) fn len(&self) -> usize {
        self.tokens.len()
    }

    pub(super) fn uncached(&self) -> &[u32] {
        &self.tokens[self.context.as_ref().map_or(0, BlockTable::tokens)..]
    }

    pub(super) fn step_limit(&self) -> usize {
        self.context.as_ref().map_or(0, BlockTable::step_limit)
    }

    pub(super) fn is_abandoned(&self) -> bool {
        match &self.goal {
            Goal::Reply { out, .. } => out.is_closed(),
            Goal::Pages { out, .. } => out.is_closed(),
        }
    }

    /// Whether its reader has fallen behind. The last place in the channel is kept for an error.
    pub(super) fn is_paused(&self) -> bool {
        match &self.goal {
            Goal::Reply { out, .. } => out.capacity() < 2,
            Goal::Pages { out, .. } => out.capacity() < 2,
        }
    }

    /// How many guesses a reply's next step could take. It is asked once for each step.
    pub(super) fn room_for_draft(&mut self) -> usize {
        let (Goal::Reply { end, out, .. }, 1) = (&self.goal, self.uncached().len()) else {
            return 0;
        };
        let room = self.step_limit().min(end.saturating_sub(self.len())).min(out.capacity() - 1);
        if self.drafter.rests() { 0 } else { room.saturating_sub(1) }
    }

    /// Adds at most `most` guesses from the context to the next step, and counts them.
    pub(super) fn quote(&mut self, most: usize) -> usize {
        match most.min(self.room_for_draft()) {
            0 => 0,
            most => self.try_out(drafter::quote(&self.tokens).take(most).collect()),
        }
    }

    /// Adds `guesses` to the next step, as far as the reply could go on after them, and counts those.
    pub(super) fn try_out(&mut self, mut guesses: Vec<u32>) -> usize {
        let (Goal::Reply { stop_tokens, .. }, Some(context)) = (&self.goal, &mut self.context)
        else {
            return 0;
        };
        guesses.truncate(guesses.iter().take_while(|guess| !stop_tokens.contains(guess)).count());
        if let Some(guide) = self.guide.as_ref().filter(|_| !guesses.is_empty()) {
            self.allowed_ahead = guide.look_ahead(&guesses);
            guesses.truncate(self.allowed_ahead.len());
        }
        if !guesses.is_empty() && context.prepare_to_try(1 + guesses.len()) {
            self.draft = guesses;
        }
        self.draft.len()
    }

    /// Adds the next `fed` tokens and the draft to a step. If they leave none uncached, there is a draw
    /// before each guess and one at the end, each as it would be in a step of its own. It counts them.
    pub(super) fn feed(&self, fed: usize, batch: &mut Batch, draws: &mut Vec<Draw>) -> usize {
        let Some(context) = &self.context else { return 0 };
        let tokens = self.uncached()[..fed].iter().chain(&self.draft);
        batch.push(tokens, context.tokens(), context.slot(), context.page_table());
        let (Goal::Reply { sampler, .. }, true) = (&self.goal, fed == self.uncached().len()) else {
            return 0;
        };
        let allowed = self.guide.as_ref().map(|guide| guide.allowed.clone());
        draws.push(Draw { allowed, ..sampler.draw(self.len()) });
        let mut ahead = Cow::Borrowed(&**sampler);
        for (at, &guess) in self.draft.iter().enumerate() {
            ahead.to_mut().observe(guess);
            let allowed = self.allowed_ahead.get(at).cloned();
            draws.push(Draw { allowed, ..ahead.draw(self.len() + 1 + at) });
        }
        batch.want_logits_after_last(1 + self.draft.len());
        1 + self.draft.len()
    }

    /// Takes the results of a step of `fed` tokens and the draft, and says whether the job goes on.
    pub(super) fn advance(&mut self, fed: usize, drawn: Drawn) -> bool {
        let (draft, mut drawn) = (mem::take(&mut self.draft), drawn.into_iter().peekable());
        let mut accepted = 0;
        while let Some(guess) = draft.get(accepted)
            && let Some(Ok(right)) = drawn.next_if(|d| d.as_ref().is_ok_and(|d| d.token == *guess))
        {
            accepted += 1;
            if !self.emit(right) {
                return false;
            }
        }
        if !draft.is_empty() {
            self.drafter.learn(draft.len(), accepted);
        }
        let Some(context) = &mut self.context else { return true };
        let right = &self.tokens[..context.tokens() + fed + accepted];
        if accepted == draft.len() {
            context.commit(right);
        } else {
            context.roll_back(right);
        }
        match drawn.next() {
            None => self.hand_over(),
            Some(Ok(sampled)) => self.emit(sampled),
            Some(Err(NotFinite)) => {
                self.fail(RequestError::NotFinite(self.len() - 1));
                false
            }
        }
    }

    /// Adds a token to a reply, and says whether the job goes on.
    ///
    /// A finished job's pages are given up before its reader can learn that it has finished.
    fn emit(&mut self, sampled: Sampled) -> bool {
        let Goal::Reply { sampler, stop_tokens, end, out } = &mut self.goal else { return true };
        let token = sampled.token;
        self.context.iter_mut().for_each(BlockTable::will_not_freeze);
        sampler.observe(token);
        self.tokens.push(token);
        let finish = match stop_tokens.contains(&token) {
            true => Some(Finish::Stop),
            false => (self.tokens.len() >= *end).then_some(Finish::Length),
        };
        self.context.take_if(|_| finish.is_some());
        let reused_tokens = self.reused.replace(0).unwrap_or(0);
        let is_read = out.try_send(Ok(Token { sampled, finish, reused_tokens })).is_ok();
        is_read && finish.is_none() && self.constrain(token)
    }

    /// Gives a prefill's reader what is new, and says whether the job goes on.
    fn hand_over(&mut self) -> bool {
        let is_last = self.uncached().is_empty();
        let (Goal::Pages { sent, out }, Some(context)) = (&mut self.goal, &self.context) else {
            return true;
        };
        let mut sealed = context.sealed().get(*sent..).unwrap_or_default().to_vec();
        *sent += sealed.len();
        sealed.extend(self.context.take_if(|_| is_last).into_iter().flat_map(BlockTable::freeze));
        let chunk = Chunk { sealed, reused_tokens: self.reused.unwrap_or(0) };
        chunk.sealed.is_empty() || out.try_send(Ok(chunk)).is_ok() && !is_last
    }

    /// Finds what may follow `token`, and says whether the job goes on.
    fn constrain(&mut self, token: u32) -> bool {
        let observed = self.guide.as_mut().map_or(Ok(()), |guide| guide.observe(token));
        observed.map_err(|why| self.fail(RequestError::Constraint(why))).is_ok()
    }

    pub(super) fn fail(&mut self, error: RequestError) {
        self.context = None;
        // Sending fails only if the reader has gone, and then nobody is left to tell.
        match &self.goal {
            Goal::Reply { out, .. } => drop(out.try_send(Err(error))),
            Goal::Pages { out, .. } => drop(out.try_send(Err(error))),
        }
    }
}
