//! The log, whose level can change while the process runs.

use std::{
    io,
    sync::{OnceLock, mpsc},
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use tracing::{Level, level_filters::LevelFilter};
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{
    Layer, Registry,
    filter::Targets,
    fmt::{self, writer::EitherWriter},
    layer::SubscriberExt,
    reload,
    util::SubscriberInitExt,
};

use crate::{Settings, choices::LogFormat};

/// Lines that may wait for a slow reader of standard error. Further ones are dropped.
const WAITING_LINES: usize = 8192;
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<NonBlocking> = OnceLock::new();
static QUEUE_THREAD: Mutex<Option<WorkerGuard>> = Mutex::new(None);
static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

/// Libraries stay at `info`: below that they would drown Baton's own lines, and may show requests.
fn targets(level: Level) -> Targets {
    Targets::new().with_default(level.min(Level::INFO)).with_target("baton", level)
}

pub fn start(settings: &Settings) {
    let (filter, handle) = reload::Layer::new(targets(settings.process.log_level));
    let writer = || QUEUE.get().cloned().map_or(EitherWriter::A(io::stderr()), EitherWriter::B);
    let lines = fmt::layer().with_writer(writer).with_target(false).log_internal_errors(false);
    let lines = match settings.process.log_format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(lines).with(crate::events::Keeper).init();
    let _ = FILTER.set(handle);
}

/// From now on a thread writes the lines, so that no request waits for them. That cannot be so from
/// the start, since UCX's variables must be set while the process has one thread.
pub fn stop_blocking() {
    QUEUE.get_or_init(|| {
        let builder =
            NonBlockingBuilder::default().buffered_lines_limit(WAITING_LINES).thread_name("log");
        let (queue, thread) = builder.finish(io::stderr());
        *QUEUE_THREAD.lock() = Some(thread);
        queue
    });
}

pub fn dropped_lines() -> u64 {
    QUEUE.get().map_or(0, |queue| queue.error_counter().dropped_lines() as u64)
}

/// Waits a while for the lines that are left. The guard is dropped on a thread of its own, since it
/// prints a complaint if the log is blocked.
pub fn flush() {
    let Some(guard) = QUEUE_THREAD.lock().take() else { return };
    let (done, wait) = mpsc::channel::<()>();
    let _ = thread::Builder::new().spawn(|| drop((guard, done)));
    let _ = wait.recv_timeout(FLUSH_PATIENCE);
}

pub fn set_log_level(level: Level) {
    if let Some(filter) = FILTER.get() {
        let _ = filter.reload(targets(level));
    }
    tracing::warn!("the log level is now {level}");
}

pub fn level() -> Option<Level> {
    let own =
        |targets: &Targets| targets.iter().next().map_or(LevelFilter::OFF, |(_, level)| level);
    FILTER.get()?.with_current(own).ok()?.into_level()
}
