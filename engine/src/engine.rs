//! The handle of a running model.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use baton_kernels::{Device, HostMemory};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::{
    Blueprint, Bounds, Cores, Damage, Intake, KvCache, Load, LoadError, Provision, Tiers, Transfer,
    delivery::Delivery,
    provision::Loaded,
    scheduler::Policy,
    step_loop::{BackgroundWork, PrefixLoad, StepLoop},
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
pub type Transfers = mpsc::UnboundedReceiver<Transfer>;

/// What an engine leaves to the runtime on which its results are read.
pub struct Tasks {
    pub delivery: Delivery,
    pub transfers: Transfers,
}

pub struct Engine {
    intake: Intake,
    cache: KvCache,
    device: Device,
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
        loaded.capture_graphs()?;
        let Loaded { blueprint, executor, cache: memory, device, fingerprint } = loaded;
        let Blueprint { options, architecture, layout, max_context, .. } = &blueprint;

        let (cache, copier, writer) =
            KvCache::new(layout.clone(), memory, options.blank_byte, tiers, on_damage);
        spawn("copy", move || while copier.turn(true) {})?;
        spawn("write", move || while writer.turn(true) {})?;

        let bounds = Bounds {
            fingerprint,
            page_tokens: layout.page_tokens(),
            vocabulary: architecture.outline.vocab_size,
            max_context: *max_context,
            places: options.max_running + options.max_queued,
            unread_results: UNREAD_RESULTS,
        };
        let policy = Policy::new(options, &cache);
        let (step_loop, intake, background) =
            StepLoop::new(executor, cache.clone(), policy, bounds);
        let BackgroundWork {
            delivery,
            mut verifications,
            mut tier_loads,
            mut prefetches,
            transfers,
        } = background;
        spawn_for_each("verify", move || verifications.blocking_recv(), PrefixLoad::run)?;
        spawn_for_each("load", move || tier_loads.blocking_recv(), PrefixLoad::run)?;
        let prefetched = cache.clone();
        let prefetch = move |need| prefetched.prefetch(&need);
        spawn_for_each("prefetch", move || prefetches.blocking_recv(), prefetch)?;

        let pulse = Arc::new(Mutex::new(Pulse { time: Instant::now(), load: Load::default() }));
        let thread =
            StepThread { step_loop, cache: cache.clone(), cores, pulse: pulse.clone() }.start()?;
        Ok((Self { intake, cache, device, pulse, thread }, Tasks { delivery, transfers }))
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

    pub fn cache(&self) -> &KvCache {
        &self.cache
    }

    /// How long ago the step loop last came round, or `None` if it has died.
    pub fn silence(&self) -> Option<Duration> {
        (!self.thread.is_finished()).then(|| self.pulse.lock().time.elapsed())
    }

    pub fn load(&self) -> Load {
        self.pulse.lock().load
    }
}
