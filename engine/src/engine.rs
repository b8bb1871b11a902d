//! The handle of a running model.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use baton_kernels::{BackendError, Device, HostMemory, Shapes};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::{
    Blueprint, Bounds, Cores, Damage, Intake, KvCache, Load, LoadError, Provision, Target, Tiers,
    Transfer, Usage,
    delivery::Delivery,
    provision::Loaded,
    scheduler::Policy,
    self_test,
    step_loop::{BackgroundWork, Message, PrefixLoad, RowFetch, StepLoop},
    threads::{Pulse, StepThread, spawn, spawn_for_each},
};

const UNREAD_RESULTS: usize = 256;

/// What a worker gives its engine.
pub struct Dependencies<'a> {
    /// [`Provision::cache_bytes`] of memory that peers read and write.
    pub data_plane: Option<HostMemory>,
    pub tiers: Tiers,
    /// With it, a CPU computes on half of its threads while the other role is busy too.
    pub cores: Option<Arc<Cores>>,
    pub on_damage: Box<dyn Fn(Damage) + Send + Sync>,
    /// Told what share of the weights has been loaded.
    pub progress: &'a mut dyn FnMut(f64),
}

/// The rooms that an engine wants opened.
pub type Transfers = mpsc::Receiver<Transfer>;

/// What an engine leaves to the runtime on which its results are read.
pub struct Tasks {
    pub delivery: Delivery,
    pub transfers: Transfers,
}

pub struct Engine {
    intake: Intake,
    /// One for each data-parallel rank.
    caches: Vec<KvCache>,
    device: Device,
    target: Target,
    shapes: Shapes,
    pulse: Arc<Mutex<Pulse>>,
    thread: thread::JoinHandle<()>,
}

impl Engine {
    /// Loads the weights and starts the step loop.
    pub fn start(
        provision: Provision,
        dependencies: Dependencies<'_>,
    ) -> Result<(Self, Tasks), LoadError> {
        let Dependencies { data_plane, tiers, cores, on_damage, progress } = dependencies;
        let mut loaded = provision.load(data_plane, cores.clone(), progress)?;
        loaded.executor.check_weights()?;
        loaded.capture_graphs()?;
        let Loaded { blueprint, executor, caches: mut memories, device, fingerprint } = loaded;
        let Blueprint { options, architecture, layout, max_context, .. } = &blueprint;

        let (cache, copier, writer) =
            KvCache::new(layout.clone(), memories.remove(0), options.blank_byte, tiers, on_damage);
        let siblings = memories.into_iter().map(|memory| cache.sibling(memory));
        let caches = Vec::from_iter([cache.clone()].into_iter().chain(siblings));
        spawn("copy", move || while copier.turn(true) {})?;
        spawn("write", move || while writer.turn(true) {})?;

        let bounds = Bounds {
            fingerprint,
            page_tokens: layout.page_tokens(),
            vocabulary: architecture.outline.vocab_size,
            max_context: *max_context,
            places: caches.len() * options.max_running + options.max_queued,
            unread_results: UNREAD_RESULTS,
        };
        let policy = Policy::new(options, architecture.family.draft_block(), &cache);
        let (step_loop, intake, background) =
            StepLoop::new(executor, caches.clone(), policy, bounds);
        let BackgroundWork {
            delivery,
            mut verifications,
            mut tier_loads,
            mut prefetches,
            row_fetches,
            transfers,
        } = background;
        spawn_for_each("verify", move || verifications.blocking_recv(), PrefixLoad::run)?;
        spawn_for_each("load", move || tier_loads.blocking_recv(), PrefixLoad::run)?;
        let prefetched = cache.clone();
        let prefetch = move |need| prefetched.prefetch(&need);
        spawn_for_each("prefetch", move || prefetches.blocking_recv(), prefetch)?;
        if let Some(tables) = &blueprint.tables {
            // One for each request that can run, so that none waits behind another's disk reads.
            let queue = Arc::new(Mutex::new(row_fetches));
            for _ in 0..caches.len() * options.max_running {
                let (queue, tables) = (queue.clone(), tables.clone());
                let fetch = move |fetch: RowFetch| fetch.run(&tables);
                spawn_for_each("fetch", move || queue.lock().blocking_recv(), fetch)?;
            }
        }

        let pulse = Arc::new(Mutex::new(Pulse { time: Instant::now(), load: Load::default() }));
        let thread = StepThread { step_loop, caches: caches.clone(), cores, pulse: pulse.clone() }
            .start()?;
        let target = options.target.clone();
        let shapes = architecture.shapes(options);
        let engine = Self { intake, caches, device, target, shapes, pulse, thread };
        Ok((engine, Tasks { delivery, transfers }))
    }

    /// Where requests go in.
    pub fn intake(&self) -> &Intake {
        &self.intake
    }

    pub fn bounds(&self) -> &Bounds {
        self.intake.bounds()
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The first of its caches. All have one layout, and share the lower tiers.
    pub fn cache(&self) -> &KvCache {
        &self.caches[0]
    }

    pub fn usage(&self) -> Usage {
        self.caches.iter().map(KvCache::usage).sum()
    }

    /// Empties every cache and tier, and says whether that was done in time.
    pub fn clear_caches(&self, patience: Duration) -> bool {
        self.caches[1..].iter().for_each(KvCache::forget_all);
        self.cache().clear(patience)
    }

    /// How long ago the step loop last came round, or `None` if it has died.
    pub fn silence(&self) -> Option<Duration> {
        (!self.thread.is_finished()).then(|| self.pulse.lock().time.elapsed())
    }

    pub fn load(&self) -> Load {
        self.pulse.lock().load
    }

    /// Compares the weights in memory with their CRCs from the start, between two steps. If they
    /// differ or cannot be read, the step loop stops. `None` if it had stopped already.
    pub async fn check_weights(&self) -> Option<Result<(), String>> {
        let (asker, answer) = oneshot::channel();
        self.intake.tell(Message::BetweenSteps(Box::new(|executor| {
            let found = executor.check_weights();
            let _ = asker.send(found.as_ref().map_err(ToString::to_string).copied());
            found
        })));
        answer.await.ok()
    }

    /// Blocks for the self-test, and gives the first kernel that is wrong. Steps go on meanwhile,
    /// except on several GPUs: loading a module or allocating there can deadlock with a gather.
    pub fn test_kernels(&self) -> Result<Option<String>, BackendError> {
        let target = self.target.clone();
        let shapes = self.shapes;
        let test = move || self_test::beside_a_model(&target, shapes);
        if !matches!(&self.target, Target::Cuda(gpus) if gpus.ordinals.len() > 1) {
            return test();
        }
        let (asker, answer) = oneshot::channel();
        self.intake.tell(Message::BetweenSteps(Box::new(move |_| {
            let _ = asker.send(test());
            Ok(())
        })));
        answer.blocking_recv().unwrap_or(Err(BackendError::RankLost))
    }

    /// Ends every request. From its return on, none of them caches another page.
    pub async fn end_requests(&self) {
        let (done, ended) = oneshot::channel();
        self.intake.tell(Message::Purge(done));
        let _ = ended.await;
    }

    /// Has the step loop end after its current step.
    pub fn stop(&self) {
        self.intake.tell(Message::Stop);
    }
}
