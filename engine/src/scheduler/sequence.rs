//! One job, from the queue to its last result.

use std::{sync::Arc, time::Instant};

use baton_kernels::{Draw, NotFinite, Sampled};
use tokio::sync::mpsc;

use crate::{
    Chunk, Constraint, Finish, Generation, JobError, Token, Updates, Verified, cache::Context,
    sampler::Sampler,
};

/// Results that may wait for a slow reader before its job pauses.
const UNREAD_RESULTS: usize = 256;

type Outlet<T> = mpsc::Sender<Result<T, JobError>>;

enum Goal {
    Reply { sampler: Box<Sampler>, stop_tokens: Vec<u32>, end: usize, out: Outlet<Token> },
    Pages { out: Outlet<Chunk> },
}

pub struct Sequence {
    tokens: Vec<u32>,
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
    /// Generates until the sequence is `end` tokens long at most.
    pub fn reply(
        generation: Generation,
        end: usize,
        history: Option<Verified>,
        now: Instant,
    ) -> (Self, Updates<Token>) {
        let (out, updates) = mpsc::channel(UNREAD_RESULTS);
        let sampler = Box::new(Sampler::new(&generation));
        let Generation { prompt, generated, stop_tokens, .. } = generation;
        let (tokens, context) = ([prompt, generated].concat(), history.map(Context::from));
        assert!(context.as_ref().is_none_or(|context| context.tokens() < tokens.len()));
        let goal = Goal::Reply { sampler, stop_tokens, end, out };
        (Self { tokens, context, since: now, goal, guide: None }, updates)
    }

    /// Computes `tokens` and hands over their pages.
    pub fn pages(tokens: Vec<u32>, now: Instant) -> (Self, Updates<Chunk>) {
        let (out, updates) = mpsc::channel(UNREAD_RESULTS);
        (
            Self { tokens, context: None, since: now, goal: Goal::Pages { out }, guide: None },
            updates,
        )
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

    pub(super) fn is_abandoned(&self) -> bool {
        match &self.goal {
            Goal::Reply { out, .. } => out.is_closed(),
            Goal::Pages { out } => out.is_closed(),
        }
    }

    /// Whether its reader has fallen behind. The last place in the channel is kept for an error.
    pub(super) fn is_paused(&self) -> bool {
        match &self.goal {
            Goal::Reply { out, .. } => out.capacity() < 2,
            Goal::Pages { out } => out.capacity() < 2,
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
        let last = fed == self.uncached().len();
        let Some(context) = &mut self.context else { return true };
        let mut sealed = context.commit(fed).to_vec();
        match (&mut self.goal, drawn) {
            (Goal::Pages { out }, _) => {
                sealed.extend(self.context.take_if(|_| last).into_iter().flat_map(Context::freeze));
                out.try_send(Ok(Chunk { sealed })).is_ok() && !last
            }
            (Goal::Reply { .. }, None) => true,
            (Goal::Reply { .. }, Some(Err(NotFinite))) => {
                drop(sealed);
                self.fail(JobError::NotFinite(self.len() - 1));
                false
            }
            (Goal::Reply { sampler, stop_tokens, end, out }, Some(Ok(sampled))) => {
                drop(sealed);
                sampler.observe(sampled.token);
                self.tokens.push(sampled.token);
                let finish = match stop_tokens.contains(&sampled.token) {
                    true => Some(Finish::Stop),
                    false => (self.tokens.len() >= *end).then_some(Finish::Length),
                };
                self.context.take_if(|_| finish.is_some());
                let token = sampled.token;
                out.try_send(Ok(Token { sampled, finish })).is_ok()
                    && finish.is_none()
                    && self.constrain(token)
            }
        }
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
            Goal::Pages { out } => drop(out.try_send(Err(error))),
        }
    }
}
