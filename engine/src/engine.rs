//! The thread that runs the model, and the handle that feeds it.

use std::{
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError, TrySendError},
    },
    thread,
    time::{Duration, Instant},
};

use baton_kernels::{Backend, BackendError, Device, HostMemory, Replicas};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{
    Blueprint, Chunk, Constraint, Fingerprint, Generation, JobError, LoadError, PagePool, Reserved,
    Target, Token, Updates, Verified,
    scheduler::{Job, Scheduler, Sequence, Step},
    target::{open_cpu, open_cuda},
    team::Team,
};

/// How often jobs that are waiting for pages or for their readers are looked at again.
const BLOCKED_POLL: Duration = Duration::from_millis(2);
const IDLE_POLL: Duration = Duration::from_secs(1);
/// A constraint runs on the step loop, and may recurse as deeply as its grammar nests.
const STACK_BYTES: usize = 256 << 20;

pub struct Engine {
    jobs: mpsc::SyncSender<Job>,
    pool: PagePool,
    fingerprint: Fingerprint,
    device: Device,
    vocabulary: usize,
    max_context: usize,
    last_turn: Arc<Mutex<Instant>>,
    thread: thread::JoinHandle<()>,
}

impl Engine {
    /// Loads the weights, telling `progress` what share is done, and starts the step loop.
    ///
    /// `link` is [`Blueprint::cache_bytes`] of memory that peers read and write.
    pub fn start(
        blueprint: Blueprint,
        link: Option<HostMemory>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Self, LoadError> {
        let (options, bytes) = (&blueprint.options, blueprint.cache_bytes());
        match &options.target {
            &Target::Cpu { ranks, threads } => {
                Self::start_on(open_cpu(ranks, threads, bytes, link)?, &blueprint, progress)
            }
            Target::Cuda(cards) => {
                let shapes = blueprint.architecture.shapes(options);
                Self::start_on(open_cuda(cards, Some(shapes), bytes, link)?, &blueprint, progress)
            }
        }
    }

    fn start_on<B: Backend>(
        (backends, cache): (Vec<B>, Replicas),
        blueprint: &Blueprint,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Self, LoadError> {
        let Blueprint { options, architecture, layout, .. } = blueprint;
        let (device, total) =
            (backends[0].device(), blueprint.survey()?.formats.values().sum::<u64>());
        let pool = PagePool::new(layout.clone(), cache, options.blank_byte);
        let (team, weights) =
            Team::load(blueprint, backends, &mut |done| progress(done as f64 / total as f64))?;
        let fingerprint = blueprint.fingerprint(weights, &device);

        let (jobs, inbox) = mpsc::sync_channel(options.max_running + options.max_queued);
        let last_turn = Arc::new(Mutex::new(Instant::now()));
        let step_loop = StepLoop {
            team,
            scheduler: Scheduler::new(pool.clone(), options.chunk_tokens, options.queue_timeout),
            pool: pool.clone(),
            inbox,
            last_turn: last_turn.clone(),
        };
        let run = move || {
            if let Err(error) = step_loop.run() {
                tracing::error!("the device failed: {error}");
            }
        };
        let thread = thread::Builder::new()
            .name("engine".into())
            .stack_size(STACK_BYTES)
            .spawn(run)
            .map_err(BackendError::Thread)?;
        let (vocabulary, max_context) = (architecture.outline.vocab_size, blueprint.max_context);
        Ok(Self { jobs, pool, fingerprint, device, vocabulary, max_context, last_turn, thread })
    }

    pub fn fingerprint(&self) -> &Fingerprint {
        &self.fingerprint
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn pool(&self) -> &PagePool {
        &self.pool
    }

    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The most tokens in one sequence: the context, or the whole pool if that is smaller.
    pub fn max_context(&self) -> usize {
        self.max_context
    }

    /// How long ago the step loop last came round, or `None` if it has died.
    pub fn silence(&self) -> Option<Duration> {
        (!self.thread.is_finished()).then(|| self.last_turn.lock().elapsed())
    }

    /// Says whether [`generate`](Self::generate) would take `generation`.
    pub fn check(&self, generation: &Generation) -> Result<(), JobError> {
        let Generation { prompt, generated, max_tokens, sampling, .. } = generation;
        if prompt.is_empty() || generated.len() >= *max_tokens {
            return Err(JobError::Invalid(
                "there is no prompt, or nothing left to generate".into(),
            ));
        }
        self.check_length(prompt.len() + generated.len() + 1)?;
        self.check_ids(prompt.iter().chain(generated).chain(sampling.logit_bias.keys()))?;
        sampling.check()
    }

    /// Waits its turn for the pages of `tokens` tokens, for a peer to fill.
    pub async fn reserve(&self, tokens: usize) -> Result<Reserved, JobError> {
        self.check_length(tokens)?;
        let (reply, reserved) = oneshot::channel();
        self.submit(Job::Reserve { tokens, since: Instant::now(), reply })?;
        reserved.await.unwrap_or(Err(JobError::Stopped))
    }

    /// Starts a reply. `history` holds [`Generation::history`]; without it, that is computed here.
    pub fn generate(
        &self,
        generation: Generation,
        constraint: Option<Box<dyn Constraint>>,
        history: Option<Verified>,
    ) -> Result<Updates<Token>, JobError> {
        self.check(&generation)?;
        let end =
            self.max_context.min(generation.prompt.len().saturating_add(generation.max_tokens));
        let (sequence, updates) = Sequence::reply(generation, end, history, Instant::now());
        self.submit(Job::Run(sequence.under(constraint)?)).map(|()| updates)
    }

    /// Computes `tokens` and hands over their pages as they are finished.
    pub fn prefill(&self, tokens: Vec<u32>) -> Result<Updates<Chunk>, JobError> {
        if tokens.is_empty() {
            return Err(JobError::Invalid("there are no tokens to compute".into()));
        }
        self.check_length(tokens.len())?;
        self.check_ids(&tokens)?;
        let (sequence, updates) = Sequence::pages(tokens, Instant::now());
        self.submit(Job::Run(sequence)).map(|()| updates)
    }

    fn check_length(&self, tokens: usize) -> Result<(), JobError> {
        let limit = self.max_context;
        if tokens <= limit { Ok(()) } else { Err(JobError::TooLong { tokens, limit }) }
    }

    fn check_ids<'a>(&self, ids: impl IntoIterator<Item = &'a u32>) -> Result<(), JobError> {
        match ids.into_iter().find(|&&id| id as usize >= self.vocabulary) {
            Some(id) => Err(JobError::Invalid(format!(
                "token {id} is beyond the vocabulary of {}",
                self.vocabulary
            ))),
            None => Ok(()),
        }
    }

    fn submit(&self, job: Job) -> Result<(), JobError> {
        self.jobs.try_send(job).map_err(|error| match error {
            TrySendError::Full(_) => JobError::Overloaded,
            TrySendError::Disconnected(_) => JobError::Stopped,
        })
    }
}

struct StepLoop<B: Backend> {
    team: Team<B>,
    scheduler: Scheduler,
    pool: PagePool,
    inbox: mpsc::Receiver<Job>,
    last_turn: Arc<Mutex<Instant>>,
}

impl<B: Backend> StepLoop<B> {
    /// Runs until the [`Engine`] is dropped.
    fn run(mut self) -> Result<(), BackendError> {
        let (mut step, mut patience) = (Step::default(), IDLE_POLL);
        loop {
            match self.inbox.recv_timeout(patience) {
                Ok(job) => self.scheduler.submit(job),
                Err(RecvTimeoutError::Timeout) if patience == IDLE_POLL => self.pool.trim(),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
            self.inbox.try_iter().for_each(|job| self.scheduler.submit(job));

            let now = Instant::now();
            *self.last_turn.lock() = now;
            self.scheduler.plan(now, &mut step);
            let (waiting, running) = (self.scheduler.waiting(), self.scheduler.running());
            metrics::gauge!("baton_jobs", "state" => "waiting").set(waiting as f64);
            metrics::gauge!("baton_jobs", "state" => "running").set(running as f64);
            patience = match (step.batch.tokens(), waiting + running) {
                (0, 0) => IDLE_POLL,
                (0, _) => BLOCKED_POLL,
                _ => self.compute(&step).map(|()| Duration::ZERO)?,
            };
        }
    }

    fn compute(&mut self, step: &Step) -> Result<(), BackendError> {
        let drawn = self.team.step(&step.batch, &step.draws)?;
        metrics::counter!("baton_steps_total").increment(1);
        metrics::counter!("baton_computed_tokens_total").increment(step.batch.tokens() as u64);
        self.scheduler.commit(step, drawn, Instant::now());
        Ok(())
    }
}
