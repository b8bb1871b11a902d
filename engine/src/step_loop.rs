//! The thread that runs the model, and those that bring cached prefixes to it.

use std::{
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

use baton_kernels::BackendError;
use parking_lot::Mutex;

use crate::{
    AllocationRequest, Cores, KvCache, PrefixMatch, Reserved,
    scheduler::{Job, Scheduler, Step, Ticket},
    tp_group::{Executor, Part},
};

/// How often jobs that are waiting for pages or for their readers are looked at again.
const BLOCKED_POLL: Duration = Duration::from_millis(2);
const IDLE_POLL: Duration = Duration::from_secs(1);
/// A constraint runs on the step loop, and may recurse as deeply as its grammar nests.
const STACK_BYTES: usize = 256 << 20;

pub enum Event {
    Submitted(Job),
    Recalled(Ticket, Option<Box<Reserved>>),
    Stop,
}

/// How the step loop was when it last came round.
#[derive(Clone, Copy)]
pub struct Pulse {
    pub time: Instant,
    pub jobs: usize,
    pub queued_tokens: usize,
}

pub struct StepLoop {
    pub executor: Box<dyn Executor>,
    pub scheduler: Scheduler,
    pub cache: KvCache,
    pub inbox: mpsc::Receiver<Event>,
    pub cores: Option<Arc<Cores>>,
    pub pulse: Arc<Mutex<Pulse>>,
}

/// A slow disk holds up only the requests that need it.
struct Helpers {
    verifier: SyncSender<(Ticket, PrefixMatch)>,
    loader: SyncSender<(Ticket, PrefixMatch)>,
    prefetcher: SyncSender<AllocationRequest>,
}

pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<thread::JoinHandle<T>, BackendError> {
    thread::Builder::new().name(name.into()).spawn(work).map_err(BackendError::Thread)
}

/// A thread that does `work` on each item that it is sent.
fn helper<T: Send + 'static>(
    name: &str,
    bound: usize,
    work: impl FnMut(T) + Send + 'static,
) -> Result<SyncSender<T>, BackendError> {
    let (sender, items) = mpsc::sync_channel(bound);
    spawn(name, || items.into_iter().for_each(work)).map(|_| sender)
}

impl StepLoop {
    /// `events` leads to its inbox. At most `slots` requests hold pages at once.
    pub fn start(
        self,
        events: &SyncSender<Event>,
        slots: usize,
    ) -> Result<thread::JoinHandle<()>, BackendError> {
        let recaller = |name| {
            let events = events.clone();
            helper(name, slots, move |(ticket, claim): (_, PrefixMatch)| {
                let _ = events.send(Event::Recalled(ticket, claim.load().map(Box::new)));
            })
        };
        let cache = self.cache.clone();
        let prefetcher =
            helper("prefetch", slots, move |need: AllocationRequest| cache.prefetch(&need.keys))?;
        let helpers =
            Helpers { verifier: recaller("verify")?, loader: recaller("load")?, prefetcher };
        let run = move || {
            self.run(&helpers).unwrap_or_else(|error| tracing::error!("the device failed: {error}"))
        };
        thread::Builder::new()
            .name("engine".into())
            .stack_size(STACK_BYTES)
            .spawn(run)
            .map_err(BackendError::Thread)
    }

    fn run(mut self, helpers: &Helpers) -> Result<(), BackendError> {
        let (mut step, mut patience) = (Step::default(), IDLE_POLL);
        loop {
            let first = self.inbox.recv_timeout(patience);
            if patience == IDLE_POLL && matches!(first, Err(RecvTimeoutError::Timeout)) {
                self.cache.trim();
            }
            for event in first.into_iter().chain(self.inbox.try_iter()) {
                match event {
                    Event::Submitted(job) => {
                        let _ = helpers.prefetcher.try_send(job.need().clone());
                        self.scheduler.submit(job);
                    }
                    Event::Recalled(ticket, pages) => {
                        self.scheduler.recalled(ticket, pages.map(|pages| *pages))
                    }
                    Event::Stop => return Ok(()),
                }
            }

            let time = Instant::now();
            self.scheduler.plan(time, &mut step, |batch, draws| {
                self.executor.step(Part::Mtp, batch, draws)
            })?;
            for (ticket, claim) in step.recalls.drain(..) {
                // Each claim holds one of the slots, so there is always room.
                let helper = if claim.reads_tiers() { &helpers.loader } else { &helpers.verifier };
                helper.send((ticket, claim)).or(Err(BackendError::RankLost))?;
            }
            let (waiting, running) = (self.scheduler.waiting(), self.scheduler.running());
            *self.pulse.lock() = Pulse {
                time,
                jobs: waiting + running,
                queued_tokens: self.scheduler.queued_tokens(),
            };
            metrics::gauge!("baton_jobs", "state" => "waiting").set(waiting as f64);
            metrics::gauge!("baton_jobs", "state" => "running").set(running as f64);
            self.cores.iter().for_each(|cores| cores.set_busy(step.batch.tokens() > 0));
            patience = match (step.batch.tokens(), waiting + running) {
                (0, 0) => IDLE_POLL,
                (0, _) => BLOCKED_POLL,
                _ => self.compute(&step).map(|()| Duration::ZERO)?,
            };
        }
    }

    fn compute(&mut self, step: &Step) -> Result<(), BackendError> {
        let drawn = self.executor.step(Part::Whole, &step.batch, &step.draws)?;
        metrics::counter!("baton_steps_total").increment(1);
        metrics::counter!("baton_computed_tokens_total").increment(step.batch.tokens() as u64);
        self.scheduler.commit(step, drawn, Instant::now());
        Ok(())
    }
}
