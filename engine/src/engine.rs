//! The handle that starts a model and feeds it.

use std::{
    sync::{
        Arc,
        mpsc::{self, TrySendError},
    },
    thread,
    time::{Duration, Instant},
};

use baton_kernels::{Device, HostMemory};
use baton_prefix::Key;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{
    AllocationRequest, Blueprint, Chunk, Constraint, Cores, Damage, Fingerprint, Generation,
    KvCache, LoadError, Provision, Purpose, RequestError, Reserved, Tiers, Token, Updates,
    Verified,
    provision::Loaded,
    scheduler::{Job, Scheduler, Sequence},
    step_loop::{Event, Pulse, StepLoop, spawn},
};

/// What a worker gives its engine.
pub struct Dependencies<'a> {
    /// [`Provision::cache_bytes`] of memory that peers read and write.
    pub link: Option<HostMemory>,
    pub tiers: Tiers,
    /// With it, a CPU computes on half of its threads while the other role is busy too.
    pub cores: Option<Arc<Cores>>,
    pub on_damage: Box<dyn Fn(Damage) + Send + Sync>,
    /// Told what share of the weights has been loaded.
    pub progress: &'a mut dyn FnMut(f64),
}

/// Where the pages of a reply's history come from.
pub enum History {
    /// From the cache, and for the rest from this engine.
    Local(AllocationRequest),
    /// From a room. Its sender did not have to compute `reused_tokens` of them.
    Received { need: AllocationRequest, pages: Box<Verified>, reused_tokens: usize },
}

pub struct Engine {
    events: mpsc::SyncSender<Event>,
    cache: KvCache,
    fingerprint: Fingerprint,
    device: Device,
    vocabulary: usize,
    max_context: usize,
    pulse: Arc<Mutex<Pulse>>,
    thread: thread::JoinHandle<()>,
}

impl Engine {
    /// Loads the weights and starts the step loop.
    pub fn start(provision: Provision, dependencies: Dependencies<'_>) -> Result<Self, LoadError> {
        let Dependencies { link, tiers, cores, on_damage, progress } = dependencies;
        let mut loaded = provision.load(link, cores.clone(), progress)?;
        loaded.capture_graphs()?;
        let Loaded { blueprint, executor, cache, device, fingerprint } = loaded;
        let Blueprint { options, architecture, layout, .. } = &blueprint;

        let (cache, copier, writer) =
            KvCache::new(layout.clone(), cache, options.blank_byte, tiers, on_damage);
        spawn("copy", move || while copier.turn(true) {})?;
        spawn("write", move || while writer.turn(true) {})?;
        let (events, inbox) = mpsc::sync_channel(2 * options.max_running + options.max_queued);
        let pulse = Arc::new(Mutex::new(Pulse { time: Instant::now(), jobs: 0, queued_tokens: 0 }));
        let scheduler = Scheduler::new(cache.clone(), options);
        let step_loop = StepLoop {
            executor,
            scheduler,
            cache: cache.clone(),
            inbox,
            cores,
            pulse: pulse.clone(),
        };
        let thread = step_loop.start(&events, options.max_running)?;
        let (vocabulary, max_context) = (architecture.outline.vocab_size, blueprint.max_context);
        Ok(Self { events, cache, fingerprint, device, vocabulary, max_context, pulse, thread })
    }

    pub fn fingerprint(&self) -> &Fingerprint {
        &self.fingerprint
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn cache(&self) -> &KvCache {
        &self.cache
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
        (!self.thread.is_finished()).then(|| self.pulse.lock().time.elapsed())
    }

    /// How many jobs it has, and how many tokens they are waiting for.
    pub fn load(&self) -> (usize, usize) {
        let Pulse { jobs, queued_tokens, .. } = *self.pulse.lock();
        (jobs, queued_tokens)
    }

    /// What it takes to compute `tokens`, which share pages only with others of the same `salt`.
    pub fn need(&self, tokens: &[u32], salt: &str) -> AllocationRequest {
        let root = Key::root(&self.fingerprint.0, salt);
        let keys = root.chain(tokens, self.cache.layout().page_tokens()).into();
        AllocationRequest { root, keys, tokens: tokens.len(), purpose: Purpose::Compute }
    }

    /// Says whether [`generate`](Self::generate) would take `generation`.
    pub fn check(&self, generation: &Generation) -> Result<(), RequestError> {
        let Generation { prompt, generated, max_tokens, sampling, .. } = generation;
        if prompt.is_empty() || generated.len() >= *max_tokens {
            return Err(RequestError::Invalid(
                "there is no prompt, or nothing left to generate".into(),
            ));
        }
        self.check_length(prompt.len() + generated.len() + 1)?;
        self.check_ids(prompt.iter().chain(generated).chain(sampling.logit_bias.keys()))?;
        sampling.check()
    }

    /// Waits its turn for pages, of which a peer is to fill those that are not cached.
    pub async fn reserve(&self, need: AllocationRequest) -> Result<Reserved, RequestError> {
        self.check_length(need.tokens)?;
        let (need, (reply, reserved)) =
            (AllocationRequest { purpose: Purpose::Receive, ..need }, oneshot::channel());
        self.submit(Job::Reserve { need, since: Instant::now(), reply })?;
        reserved.await.unwrap_or(Err(RequestError::Stopped))
    }

    /// Starts a reply. `history` is that of [`Generation::history`].
    pub fn generate(
        &self,
        generation: Generation,
        constraint: Option<Box<dyn Constraint>>,
        history: History,
    ) -> Result<Updates<Token>, RequestError> {
        self.check(&generation)?;
        let end =
            self.max_context.min(generation.prompt.len().saturating_add(generation.max_tokens));
        let (History::Local(need) | History::Received { need, .. }) = &history;
        let (mut sequence, updates) =
            Sequence::reply(generation, need.clone(), end, Instant::now());
        if let History::Received { pages, reused_tokens, .. } = history {
            sequence.resume((*pages).into(), reused_tokens);
        }
        self.submit(Job::Run(sequence.under(constraint)?.into())).map(|()| updates)
    }

    /// Computes `tokens`, and hands over their pages as they are finished, but for the first `skipped`.
    pub fn prefill(
        &self,
        tokens: Vec<u32>,
        salt: &str,
        skipped: usize,
    ) -> Result<Updates<Chunk>, RequestError> {
        if tokens.is_empty() {
            return Err(RequestError::Invalid("there are no tokens to compute".into()));
        }
        self.check_length(tokens.len())?;
        self.check_ids(&tokens)?;
        let need = self.need(&tokens, salt);
        let (sequence, updates) = Sequence::pages(tokens, need, skipped, Instant::now());
        self.submit(Job::Run(sequence.into())).map(|()| updates)
    }

    fn check_length(&self, tokens: usize) -> Result<(), RequestError> {
        let limit = self.max_context;
        if tokens <= limit { Ok(()) } else { Err(RequestError::TooLong { tokens, limit }) }
    }

    fn check_ids<'a>(&self, ids: impl IntoIterator<Item = &'a u32>) -> Result<(), RequestError> {
        match ids.into_iter().find(|&&id| id as usize >= self.vocabulary) {
            Some(id) => Err(RequestError::Invalid(format!(
                "token {id} is beyond the vocabulary of {}",
                self.vocabulary
            ))),
            None => Ok(()),
        }
    }

    fn submit(&self, job: Job) -> Result<(), RequestError> {
        self.events.try_send(Event::Submitted(job)).map_err(|error| match error {
            TrySendError::Full(_) => RequestError::Overloaded,
            TrySendError::Disconnected(_) => RequestError::Stopped,
        })
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.events.try_send(Event::Stop);
    }
}
