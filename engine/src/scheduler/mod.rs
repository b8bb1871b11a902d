//! Decides what each step computes. It does no I/O and reads no clock.
//!
//! Jobs are served oldest first. A reply takes pages as it grows, and when there are none the
//! youngest job gives up its own and computes them again later, to the same bits. Every job fits
//! in the pool alone and the oldest never yields to a younger one, so there is always progress.

mod queue;
mod sequence;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use baton_kernels::{Batch, Draw, NotFinite, Sampled};
use queue::Queue;
pub use queue::{Job, Ticket};
pub use sequence::Sequence;

use crate::{Claim, JobError, PagePool, Reserved};

/// How long a job may keep its place while nobody reads its results.
const UNREAD_TIMEOUT: Duration = Duration::from_secs(60);

/// One forward pass.
#[derive(Default)]
pub struct Step {
    pub batch: Batch,
    pub draws: Vec<Draw>,
    /// Prefixes to bring meanwhile. Each result goes to [`Scheduler::recalled`].
    pub recalls: Vec<(Ticket, Claim)>,
    members: Vec<Member>,
}

struct Member {
    age: u64,
    fed: usize,
    draws: bool,
}

pub struct Scheduler {
    page_tokens: usize,
    chunk_tokens: usize,
    waiting: Queue,
    /// By order of arrival.
    running: BTreeMap<u64, Sequence>,
    arrivals: u64,
}

impl Scheduler {
    pub fn new(pool: PagePool, chunk_tokens: usize, queue_timeout: Duration) -> Self {
        let (page_tokens, waiting) = (pool.layout().page_tokens(), Queue::new(pool, queue_timeout));
        Self { page_tokens, chunk_tokens, waiting, running: BTreeMap::new(), arrivals: 0 }
    }

    /// The tokens that are still to be computed or received, if nothing that waits is cached.
    pub fn queued_tokens(&self) -> usize {
        self.waiting.tokens() + self.running.values().map(|own| own.uncached().len()).sum::<usize>()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn submit(&mut self, job: Job) {
        self.arrivals += 1;
        match job {
            Job::Run(sequence) if sequence.context.is_some() => {
                self.running.insert(self.arrivals, *sequence);
            }
            job => self.waiting.push(self.arrivals, job),
        }
    }

    pub fn recalled(&mut self, ticket: Ticket, pages: Option<Reserved>) {
        self.running.extend(self.waiting.recalled(ticket, pages).map(|own| (ticket.0, own)));
    }

    /// Fills `step` with what can run now, which may be nothing.
    pub fn plan(&mut self, now: Instant, step: &mut Step) {
        self.retire(now);
        for (ticket, claim) in self.waiting.admit(self.running.len(), now) {
            match claim.is_cold() {
                true => self.recalled(ticket, claim.recall()),
                false => step.recalls.push((ticket, claim)),
            }
        }
        step.batch.clear();
        step.draws.clear();
        step.members.clear();

        let mut budget = self.chunk_tokens;
        let mut next = 0;
        while let Some((&age, sequence)) = self.running.range(next..).next() {
            next = age + 1;
            // A reply's one token always rides along; only prompts share the chunk.
            let uncached = sequence.uncached().len();
            let fed =
                if uncached == 1 { 1 } else { uncached.min(budget).min(sequence.step_limit()) };
            if fed > 0 && !sequence.is_paused() && self.find_pages(age, fed, now) {
                budget -= if uncached == 1 { 0 } else { fed };
                step.add(age, &self.running[&age], fed);
            }
        }
    }

    /// Takes the results of the step planned last, one for each of its draws.
    pub fn commit(&mut self, step: &Step, drawn: Vec<Result<Sampled, NotFinite>>, now: Instant) {
        let mut drawn = drawn.into_iter();
        for member in &step.members {
            let drawn = if member.draws { drawn.next() } else { None };
            let Some(sequence) = self.running.get_mut(&member.age) else { continue };
            sequence.since = now;
            if !sequence.advance(member.fed, drawn) {
                self.running.remove(&member.age);
            }
        }
    }

    /// Drops the jobs that nobody wants any more, and fails those that have waited too long.
    fn retire(&mut self, now: Instant) {
        self.waiting.retire(now);
        self.running.retain(|_, sequence| {
            let unread = sequence.is_paused()
                && now.saturating_duration_since(sequence.since) > UNREAD_TIMEOUT;
            if unread {
                sequence.fail(JobError::Unread(UNREAD_TIMEOUT));
            }
            !unread && !sequence.is_abandoned()
        });
    }

    /// Finds room for `fed` more tokens of the job `age`, and says whether it is still running.
    fn find_pages(&mut self, age: u64, fed: usize, now: Instant) -> bool {
        while let Some(context) = self.running.get_mut(&age).and_then(|own| own.context.as_mut()) {
            if context.prepare(fed) {
                return true;
            }
            let paused = self.running.iter().rfind(|(_, sequence)| sequence.is_paused());
            let victim = paused.or(self.running.last_key_value()).map_or(age, |(&age, _)| age);
            if let Some(mut sequence) = self.running.remove(&victim) {
                metrics::counter!("baton_preemptions_total").increment(1);
                sequence.preempt(self.page_tokens, now);
                self.waiting.push(victim, Job::Run(sequence.into()));
            }
        }
        false
    }
}

impl Step {
    fn add(&mut self, age: u64, sequence: &Sequence, fed: usize) {
        let Some(context) = &sequence.context else { return };
        self.batch.push(
            &sequence.uncached()[..fed],
            context.tokens(),
            context.slot(),
            context.page_table(),
        );
        let draw = sequence.draw_after(fed);
        self.members.push(Member { age, fed, draws: draw.is_some() });
        if let Some(draw) = draw {
            self.batch.want_logits();
            self.draws.push(draw);
        }
    }
}
