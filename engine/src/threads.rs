//! The threads of a running engine.

use std::{
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use baton_kernels::BackendError;
use parking_lot::Mutex;

use crate::{
    Cores, KvCache,
    scheduler::Load,
    step_loop::{StepLoop, Turn},
};

const BLOCKED_POLL: Duration = Duration::from_millis(2);
const IDLE_POLL: Duration = Duration::from_secs(1);
/// A constraint runs on the step loop, and may recurse as deeply as its grammar nests.
const STACK_BYTES: usize = 256 << 20;

/// How the step loop was when it last came round.
#[derive(Clone, Copy)]
pub struct Pulse {
    pub time: Instant,
    pub load: Load,
}

pub fn spawn(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>, BackendError> {
    thread::Builder::new().name(name.into()).spawn(work).map_err(BackendError::Thread)
}

/// Starts a thread that does `work` on each item that `next` gives.
pub fn spawn_for_each<T>(
    name: &str,
    next: impl FnMut() -> Option<T> + Send + 'static,
    work: impl FnMut(T) + Send + 'static,
) -> Result<(), BackendError> {
    spawn(name, || std::iter::from_fn(next).for_each(work)).map(drop)
}

pub struct StepThread {
    pub step_loop: StepLoop,
    pub caches: Vec<KvCache>,
    pub cores: Option<Arc<Cores>>,
    pub pulse: Arc<Mutex<Pulse>>,
}

impl StepThread {
    pub fn start(self) -> Result<JoinHandle<()>, BackendError> {
        let run = move || {
            self.run().unwrap_or_else(|error| tracing::error!("the device failed: {error}"));
        };
        let thread = thread::Builder::new().name("engine".into()).stack_size(STACK_BYTES);
        thread.spawn(run).map_err(BackendError::Thread)
    }

    fn run(self) -> Result<(), BackendError> {
        let Self { mut step_loop, caches, cores, pulse } = self;
        let timers = tokio::runtime::Builder::new_current_thread().enable_time().build();
        let timers = timers.map_err(BackendError::Thread)?;
        let waiting = metrics::gauge!("baton_jobs", "state" => "waiting");
        let running = metrics::gauge!("baton_jobs", "state" => "running");
        let set_busy = |is_busy| {
            if let Some(cores) = &cores {
                cores.set_busy(is_busy);
            }
        };
        let report = |load: Load| {
            *pulse.lock() = Pulse { time: Instant::now(), load };
            waiting.set(load.waiting as f64);
            running.set(load.running as f64);
        };
        loop {
            if let Some(cores) = cores.as_ref().filter(|own| !own.gap_per_prompt.is_zero()) {
                step_loop.set_gap_per_prompt(cores.gap_per_prompt * cores.are_wanted().into());
            }
            let before_step = |load| {
                report(load);
                set_busy(true);
            };
            let patience = match step_loop.turn(before_step)? {
                Turn::Computed => continue,
                Turn::Stopped => return Ok(()),
                Turn::Blocked => BLOCKED_POLL,
                Turn::Idle => IDLE_POLL,
            };
            let load = step_loop.load();
            report(load);
            set_busy(false);
            let has_message = timers.block_on(step_loop.wait_for_message(patience));
            if !has_message && load == Load::default() {
                caches.iter().for_each(KvCache::trim);
            }
        }
    }
}
