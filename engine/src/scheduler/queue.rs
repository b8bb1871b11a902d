//! The jobs that have no pages yet.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::Sequence;
use crate::{AllocationRequest, KvCache, Lookup, PrefixMatch, RequestError, Reserved, Wait};

/// A job whose prefix has been loading for this long does without the lower tiers, as do all
/// others until that load has ended.
const LOAD_PATIENCE: Duration = Duration::from_secs(30);
/// A job whose prefix has failed this often computes all of it.
const MOST_RECALLS: u8 = 3;

pub enum Job {
    Run(Box<Sequence>),
    /// Pages for a peer to fill, which wait their turn like any other job's.
    Reserve {
        need: AllocationRequest,
        since: Instant,
        reply: oneshot::Sender<Result<Reserved, RequestError>>,
    },
}

/// Names one try at bringing a job's prefix: the job's age and the try's number.
pub type Ticket = (u64, u8);

struct Waiting {
    job: Job,
    recalls: u8,
    is_recalling: bool,
}

pub struct Queue {
    cache: KvCache,
    timeout: Duration,
    /// By order of arrival.
    jobs: BTreeMap<u64, Waiting>,
    /// When each recall that reads the lower tiers began.
    loads: BTreeMap<Ticket, Instant>,
}

impl Job {
    pub fn need(&self) -> &AllocationRequest {
        match self {
            Self::Run(sequence) => &sequence.need,
            Self::Reserve { need, .. } => need,
        }
    }
}

impl Queue {
    pub fn new(cache: KvCache, timeout: Duration) -> Self {
        Self { cache, timeout, jobs: BTreeMap::new(), loads: BTreeMap::new() }
    }

    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn tokens(&self) -> usize {
        self.jobs.values().map(|waiting| waiting.job.need().tokens).sum()
    }

    pub fn push(&mut self, age: u64, job: Job) {
        self.jobs.insert(age, Waiting { job, recalls: 0, is_recalling: false });
    }

    /// Drops the jobs that nobody wants any more, and fails those that have waited too long.
    pub fn retire(&mut self, now: Instant) {
        let (timeout, overdue) =
            (self.timeout, |since| now.saturating_duration_since(since) > self.timeout);
        let late = self.jobs.extract_if(.., |_, waiting| match &waiting.job {
            Job::Run(sequence) => sequence.is_abandoned() || overdue(sequence.since),
            Job::Reserve { since, reply, .. } => reply.is_closed() || overdue(*since),
        });
        for (_, waiting) in late {
            match waiting.job {
                Job::Run(mut sequence) => sequence.fail(RequestError::QueueTimeout(timeout)),
                Job::Reserve { reply, .. } => {
                    drop(reply.send(Err(RequestError::QueueTimeout(timeout))))
                }
            }
        }
    }

    /// Claims pages for jobs in order, keeping one spare for each of the `running`, so that a
    /// newcomer is not preempted at once. Each claim must come back to [`Self::recalled`].
    pub fn admit(&mut self, running: usize, now: Instant) -> Vec<(Ticket, PrefixMatch)> {
        let is_late = |since: &Instant| now.saturating_duration_since(*since) > LOAD_PATIENCE;
        let lookup =
            if self.loads.values().any(is_late) { Lookup::Device } else { Lookup::AllTiers };
        let mut claims = Vec::new();
        for (&age, waiting) in &mut self.jobs {
            waiting.is_recalling &= !self.loads.get(&(age, waiting.recalls)).is_some_and(is_late);
            if waiting.is_recalling
                || matches!(&waiting.job, Job::Run(sequence) if sequence.is_paused())
            {
                continue;
            }
            let lookup = if waiting.recalls < MOST_RECALLS { lookup } else { Lookup::Nothing };
            let claim =
                match self.cache.allocate(waiting.job.need(), running + claims.len(), lookup) {
                    Ok(claim) => claim,
                    Err(Wait::ForSibling) => continue,
                    Err(Wait::ForPages) => break,
                };
            (waiting.recalls, waiting.is_recalling) = (waiting.recalls + 1, true);
            self.loads.extend(claim.reads_tiers().then_some(((age, waiting.recalls), now)));
            claims.push(((age, waiting.recalls), claim));
        }
        claims
    }

    /// Gives the job's sequence, if it can now run.
    pub fn recalled(
        &mut self,
        ticket @ (age, recalls): Ticket,
        pages: Option<Reserved>,
    ) -> Option<Sequence> {
        self.loads.remove(&ticket);
        self.jobs.get_mut(&age).filter(|waiting| waiting.recalls == recalls)?.is_recalling = false;
        let pages = pages?;
        match self.jobs.remove(&age)?.job {
            Job::Run(mut sequence) => {
                let reused = pages.cached_pages() * self.cache.layout().page_tokens();
                sequence.resume(pages.into(), reused).then_some(*sequence)
            }
            Job::Reserve { reply, .. } => {
                let _ = reply.send(Ok(pages));
                None
            }
        }
    }
}
