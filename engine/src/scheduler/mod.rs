//! Decides what each step computes. It does no I/O and reads no clock.
//!
//! Jobs are served oldest first, but half of each chunk is for the prompt that is nearest its end.
//! A reply takes pages as it grows, and when there are none the youngest job gives up its own and
//! computes them again later, to the same bits. Every job fits in the pool alone and the oldest
//! never yields to a younger one, so there is always progress. Drafts get only what is left over.

mod drafter;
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
    draws: usize,
}

pub struct Scheduler {
    page_tokens: usize,
    chunk_tokens: usize,
    /// Drafts may bring a step's draws up to this many.
    most_draws: usize,
    waiting: Queue,
    /// By order of arrival.
    running: BTreeMap<u64, Sequence>,
    arrivals: u64,
}

impl Scheduler {
    pub fn new(pool: PagePool, chunk_tokens: usize, queue_timeout: Duration) -> Self {
        let (page_tokens, waiting) = (pool.layout().page_tokens(), Queue::new(pool, queue_timeout));
        Self {
            page_tokens,
            chunk_tokens,
            most_draws: 0,
            waiting,
            running: BTreeMap::new(),
            arrivals: 0,
        }
    }

    pub fn drafting_up_to(self, most_draws: usize) -> Self {
        Self { most_draws, ..self }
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

        let mut shares = self.shares();
        shares.retain(|&age, &mut fed| fed > 0 && self.find_pages(age, fed, now));
        let draws = self.most_draws.saturating_sub(shares.len());
        let mut spare = draws.min(self.chunk_tokens.saturating_sub(shares.values().sum()));
        for (age, fed) in shares {
            let Some(sequence) = self.running.get_mut(&age) else { continue };
            spare -= sequence.draft(spare);
            step.add(age, sequence, fed);
        }
    }

    /// How many tokens each job may feed. A reply's one always rides along; prompts share the chunk.
    fn shares(&self) -> BTreeMap<u64, usize> {
        let ready = self.running.iter().filter(|(_, sequence)| !sequence.is_paused());
        let (replies, prompts): (Vec<_>, Vec<_>) =
            ready.partition(|(_, sequence)| sequence.uncached().len() == 1);
        let mut shares = BTreeMap::from_iter(replies.into_iter().map(|(&age, _)| (age, 1)));
        let shortest = prompts.iter().min_by_key(|(_, sequence)| sequence.uncached().len());
        let turns = shortest.map(|job| (job, self.chunk_tokens / 2)).into_iter();
        let mut budget = self.chunk_tokens;
        for (&(&age, sequence), most) in turns.chain(prompts.iter().map(|job| (job, usize::MAX))) {
            let share = shares.entry(age).or_default();
            let wanted = sequence.uncached().len().min(sequence.step_limit()) - *share;
            let more = wanted.min(most).min(budget);
            (*share, budget) = (*share + more, budget - more);
        }
        shares
    }

    /// Takes the results of the step planned last, one for each of its draws.
    pub fn commit(&mut self, step: &Step, drawn: Vec<Result<Sampled, NotFinite>>, now: Instant) {
        let mut drawn = drawn.into_iter();
        for member in &step.members {
            let drawn = drawn.by_ref().take(member.draws).collect();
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
        let (tokens, draws) = sequence.feed(fed);
        self.batch.push(&tokens, context.tokens(), context.slot(), context.page_table());
        self.batch.want_logits_after_last(draws.len());
        self.members.push(Member { age, fed, draws: draws.len() });
        self.draws.extend(draws);
    }
}
