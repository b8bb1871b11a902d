//! Decides what each step computes. It does no I/O and reads no clock.
//!
//! Jobs are served oldest first, but half of each chunk is for the prompt that is nearest its end.
//! A reply takes pages as it grows, and when there are none the youngest job gives up its own and
//! computes them again later, to the same bits. Every job fits in the pool alone and the oldest
//! never yields to a younger one, so there is always progress. Drafts get only what is left over.

mod drafter;
mod guide;
mod queue;
mod sequence;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use baton_kernels::{Batch, Draw};
use queue::Queue;
pub use queue::{Job, Ticket};
pub use sequence::Sequence;

use crate::{KvCache, Options, PrefixMatch, RequestError, Reserved, Speculation, tp_group::Drawn};

/// How long a job may keep its place while nobody reads its results.
const UNREAD_TIMEOUT: Duration = Duration::from_secs(60);

/// One forward pass.
#[derive(Default)]
pub struct Step {
    pub batch: Batch,
    pub draws: Vec<Draw>,
    /// Prefixes to bring meanwhile. Each result goes to [`Scheduler::recalled`].
    pub recalls: Vec<(Ticket, PrefixMatch)>,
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
    speculation: Option<Speculation>,
    /// Drafts may bring a step's draws up to this many.
    most_draws: usize,
    waiting: Queue,
    /// By order of arrival.
    running: BTreeMap<u64, Sequence>,
    arrivals: u64,
}

impl Scheduler {
    pub fn new(cache: KvCache, options: &Options) -> Self {
        Self {
            page_tokens: cache.layout().page_tokens(),
            chunk_tokens: options.chunk_tokens,
            speculation: options.speculation,
            most_draws: options.max_running,
            waiting: Queue::new(cache, options.queue_timeout),
            running: BTreeMap::new(),
            arrivals: 0,
        }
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

    /// Fills `step` with what can run now, which may be nothing. `ask_mtp` runs the MTP block.
    pub fn plan<E>(
        &mut self,
        now: Instant,
        step: &mut Step,
        ask_mtp: impl FnOnce(&Batch, &[Draw]) -> Result<Drawn, E>,
    ) -> Result<(), E> {
        self.retire(now);
        for (ticket, claim) in self.waiting.admit(self.running.len(), now) {
            match claim.is_cold() {
                true => self.recalled(ticket, claim.load()),
                false => step.recalls.push((ticket, claim)),
            }
        }
        let mut shares = self.shares();
        shares.retain(|&age, &mut fed| fed > 0 && self.find_pages(age, fed, now));
        let draws = self.most_draws.saturating_sub(shares.len());
        let spare = draws.min(self.chunk_tokens.saturating_sub(shares.values().sum()));
        let planned = self.running.iter_mut().filter(|(age, _)| shares.contains_key(age));
        match self.speculation {
            None => {}
            Some(Speculation::Ngram) => {
                planned.fold(spare, |spare, (_, sequence)| spare - sequence.quote(spare));
            }
            Some(Speculation::Mtp) => {
                let willing = planned.filter_map(|own| (own.1.room_for_draft() > 0).then_some(own));
                step.guess(willing.take(spare).collect(), ask_mtp)?;
            }
        }
        step.fill(
            shares.iter().filter_map(|(age, &fed)| Some((*age, self.running.get(age)?, fed))),
        );
        Ok(())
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
    pub fn commit(&mut self, step: &Step, drawn: Drawn, now: Instant) {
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
                sequence.fail(RequestError::Unread(UNREAD_TIMEOUT));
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
    /// Takes each job, by its age, with the number of its tokens to feed.
    fn fill<'a>(&mut self, jobs: impl Iterator<Item = (u64, &'a Sequence, usize)>) {
        self.batch.clear();
        self.draws.clear();
        self.members.clear();
        for (age, sequence, fed) in jobs {
            let draws = sequence.feed(fed, &mut self.batch, &mut self.draws);
            self.members.push(Member { age, fed, draws });
        }
    }

    /// The block is given each reply's next step, draw and all, which makes the two agree most often.
    fn guess<E>(
        &mut self,
        replies: Vec<(&u64, &mut Sequence)>,
        ask_mtp: impl FnOnce(&Batch, &[Draw]) -> Result<Drawn, E>,
    ) -> Result<(), E> {
        if replies.is_empty() {
            return Ok(());
        }
        self.fill(replies.iter().map(|(age, sequence)| (**age, &**sequence, 1)));
        self.draws.iter_mut().for_each(|draw| draw.logprobs = None);
        for ((_, sequence), guess) in replies.into_iter().zip(ask_mtp(&self.batch, &self.draws)?) {
            sequence.try_out(Vec::from_iter(guess.map(|sampled| sampled.token)));
        }
        Ok(())
    }
}
