//! One job, from the queue to its last result.

use std::{sync::Arc, time::Instant};

use baton_kernels::{Draw, NotFinite, Sampled};
use baton_prefix::Key;
use tokio::sync::mpsc;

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
        Self { tokens, need, reused: None, context: None, since, goal, guide: None }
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

    /// The draw that follows a step of `fed` tokens, if it leaves none uncached.
    pub(super) fn draw_after(&self, fed: usize) -> Option<Draw> {
        match &self.goal {
            Goal::Reply { sampler, .. } if fed == self.uncached().len() => {
                let allowed = self.guide.as_ref().map(|guide| guide.allowed.clone());
                Some(Draw { allowed, ..sampler.draw(self.len()) })
            }
            _ => None,
        }
    }

    /// Takes the result of a step of `fed` tokens, and says whether the job goes on.
    ///
    /// A finished job's pages are given up before its reader can learn that it has finished.
    pub(super) fn advance(
        &mut self,
        fed: usize,
        drawn: Option<Result<Sampled, NotFinite>>,
    ) -> bool {
        let Some(context) = &mut self.context else { return true };
        context.commit(&self.tokens[..context.tokens() + fed]);
        match (&mut self.goal, drawn) {
            (Goal::Pages { .. }, _) | (_, None) => self.hand_over(),
            (Goal::Reply { .. }, Some(Err(NotFinite))) => {
                self.fail(JobError::NotFinite(self.len() - 1));
                false
            }
            (Goal::Reply { sampler, stop_tokens, end, out }, Some(Ok(sampled))) => {
                context.will_not_freeze();
                sampler.observe(sampled.token);
                self.tokens.push(sampled.token);
                let finish = match stop_tokens.contains(&sampled.token) {
                    true => Some(Finish::Stop),
                    false => (self.tokens.len() >= *end).then_some(Finish::Length),
                };
                self.context.take_if(|_| finish.is_some());
                let token = sampled.token;
                out.try_send(Ok(Token {
                    sampled,
                    finish,
                    reused_tokens: self.reused.replace(0).unwrap_or(0),
                }))
                .is_ok()
                    && finish.is_none()
                    && self.constrain(token)
            }
        }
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
