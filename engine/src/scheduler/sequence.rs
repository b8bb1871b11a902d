//! One job, from the queue to its last result.

use std::{borrow::Cow, mem, sync::Arc, time::Instant};

use baton_kernels::{Draw, NotFinite, Sampled};
use baton_prefix::Key;
use tokio::sync::mpsc;

use super::drafter::Drafter;
use crate::{
    Chunk, Constraint, Finish, Generation, JobError, Need, Purpose, Token, Updates, cache::Context,
    sampler::Sampler,
};

/// Results that may wait for a slow reader before its job pauses.
const UNREAD_RESULTS: usize = 256;

type Outlet<T> = mpsc::Sender<Result<T, JobError>>;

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
    pub(super) need: Need,
    /// How many tokens it did not have to compute, until that has been reported.
    reused: Option<usize>,
    /// Absent while it waits, whether for the first time or after a preemption.
    pub(super) context: Option<Context>,
    /// When it was queued or last made progress.
    pub(super) since: Instant,
    goal: Goal,
    guide: Option<Box<Guide>>,
    drafter: Drafter,
    /// Guesses at the next tokens, which the step under way feeds too.
    draft: Vec<u32>,
}

struct Guide {
    constraint: Box<dyn Constraint>,
    /// The tokens that may come next.
    allowed: Arc<[u32]>,
}

impl Sequence {
    /// Generates until the sequence is `end` tokens long at most. `history` is that of `generation`.
    pub fn reply(
        generation: Generation,
        history: Need,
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
        need: Need,
        skipped: usize,
        now: Instant,
    ) -> (Self, Updates<Chunk>) {
        let (out, updates) = mpsc::channel(UNREAD_RESULTS);
        (Self::new(tokens, need, Goal::Pages { sent: skipped, out }, now), updates)
    }

    fn new(tokens: Vec<u32>, need: Need, goal: Goal, since: Instant) -> Self {
        let need = Need { tokens: tokens.len(), purpose: Purpose::Compute, ..need };
        let (reused, context, guide, drafter, draft) = Default::default();
        Self { tokens, need, reused, context, since, goal, guide, drafter, draft }
    }

    /// Gives it its pages, of which `reused` tokens were computed for others. It says whether the
    /// job goes on.
    pub fn resume(&mut self, context: Context, reused: usize) -> bool {
        self.reused.get_or_insert(reused);
        self.context = Some(context);
        self.hand_over()
    }

    /// Takes its pages away. What it has sealed stays cached for as long as there is room.
    pub(super) fn preempt(&mut self, page_tokens: usize, now: Instant) {
        (self.context, self.since) = (None, now);
        let history = self.len() - usize::from(matches!(self.goal, Goal::Reply { .. }));
        let Need { root, keys, tokens, .. } = &mut self.need;
        let last: Key = keys.last().copied().unwrap_or(*root);
        let more = last.chain(&self.tokens[keys.len() * page_tokens..history], page_tokens);
        (*keys, *tokens) = ([&keys[..], &more].concat().into(), self.tokens.len());
    }

    pub fn under(mut self, constraint: Option<Box<dyn Constraint>>) -> Result<Self, JobError> {
        if let Some(mut constraint) = constraint {
            let allowed = constraint.allowed().map_err(JobError::Constraint)?;
            self.guide = Some(Box::new(Guide { constraint, allowed: allowed.into() }));
        }
        Ok(self)
    }

    pub(super) fn len(&self) -> usize {
        self.tokens.len()
    }

    pub(super) fn uncached(&self) -> &[u32] {
        &self.tokens[self.context.as_ref().map_or(0, Context::tokens)..]
    }

    pub(super) fn step_limit(&self) -> usize {
        self.context.as_ref().map_or(0, Context::step_limit)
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

    /// Adds at most `most` guesses to a reply's next step, and counts them. None can end the reply.
    pub(super) fn draft(&mut self, most: usize) -> usize {
        // A constraint cannot take a token back, so it cannot say what may follow a guess.
        let may_draft = most > 0 && self.uncached().len() == 1 && self.guide.is_none();
        let (true, Goal::Reply { stop_tokens, end, out, .. }, Some(context)) =
            (may_draft, &self.goal, &mut self.context)
        else {
            return 0;
        };
        let most = most
            .min(context.step_limit() - 1)
            .min(end.saturating_sub(self.tokens.len() + 1))
            .min(out.capacity().saturating_sub(2));
        let guesses = self.drafter.draft(&self.tokens).take(most);
        self.draft = guesses.take_while(|token| !stop_tokens.contains(token)).collect();
        if !self.draft.is_empty() && !context.prepare_to_try(1 + self.draft.len()) {
            self.draft.clear();
        }
        self.draft.len()
    }

    /// The next `fed` tokens and the draft. If they leave none uncached, there is a draw before each
    /// guess and one at the end, each as it would be in a step of its own.
    pub(super) fn feed(&self, fed: usize) -> (Vec<u32>, Vec<Draw>) {
        let mut draws = Vec::new();
        if let Goal::Reply { sampler, .. } = &self.goal
            && fed == self.uncached().len()
        {
            let allowed = self.guide.as_ref().map(|guide| guide.allowed.clone());
            draws.push(Draw { allowed, ..sampler.draw(self.len()) });
            let mut ahead = Cow::Borrowed(&**sampler);
            for (&guess, position) in self.draft.iter().zip(self.len() + 1..) {
                ahead.to_mut().observe(guess);
                draws.push(ahead.draw(position));
            }
        }
        ([&self.uncached()[..fed], &self.draft].concat(), draws)
    }

    /// Takes the results of a step of `fed` tokens and the draft, and says whether the job goes on.
    pub(super) fn advance(&mut self, fed: usize, drawn: Vec<Result<Sampled, NotFinite>>) -> bool {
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
                self.fail(JobError::NotFinite(self.len() - 1));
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
        self.context.iter_mut().for_each(Context::will_not_freeze);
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
        sealed.extend(self.context.take_if(|_| is_last).into_iter().flat_map(Context::freeze));
        let chunk = Chunk { sealed, reused_tokens: self.reused.unwrap_or(0) };
        chunk.sealed.is_empty() || out.try_send(Ok(chunk)).is_ok() && !is_last
    }

    /// Finds what may follow `token`, and says whether the job goes on.
    fn constrain(&mut self, token: u32) -> bool {
        let Some(Guide { constraint, allowed }) = self.guide.as_deref_mut() else { return true };
        let next = constraint.observe(token).and_then(|()| constraint.allowed());
        next.map(|next| *allowed = next.into())
            .map_err(|why| self.fail(JobError::Constraint(why)))
            .is_ok()
    }

    pub(super) fn fail(&mut self, error: JobError) {
        self.context = None;
        // Sending fails only if the reader has gone, and then nobody is left to tell.
        match &self.goal {
            Goal::Reply { out, .. } => drop(out.try_send(Err(error))),
            Goal::Pages { out, .. } => drop(out.try_send(Err(error))),
        }
    }
}
