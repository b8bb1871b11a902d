//! Lets a test pause a worker at an exact amount of work, however fast the model is.
//!
//! Every counter is a failpoint. While `STATE_DIR/failpoints/WORKER_ID/COUNTER` is a named pipe, a
//! thread that adds n to that counter goes on only when it has read n bytes from the pipe, or the
//! test has closed it.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use metrics::{
    Counter, CounterFn, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit,
};

use crate::settings::ProcessSettings;

static FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// Takes effect for a recorder that is installed afterwards.
pub fn enable(settings: &ProcessSettings) {
    if let Some(worker) = settings.worker_id.as_ref().filter(|_| settings.failpoints) {
        let _ = FOLDER.set(settings.state_dir().join("failpoints").join(worker));
    }
}

/// Makes `recorder` the process's own, with failpoints if they are enabled.
pub fn install(recorder: impl Recorder + Send + Sync + 'static) -> io::Result<()> {
    let Some(folder) = FOLDER.get().cloned() else {
        return metrics::set_global_recorder(recorder).map_err(io::Error::other);
    };
    fs::create_dir_all(&folder)?;
    metrics::set_global_recorder(WithFailpoints { recorder, folder }).map_err(io::Error::other)
}

struct WithFailpoints<R> {
    recorder: R,
    folder: PathBuf,
}

struct Failpoint {
    counter: Counter,
    pipe: PathBuf,
}

impl CounterFn for Failpoint {
    fn increment(&self, amount: u64) {
        self.counter.increment(amount);
        if let Ok(pipe) = File::open(&self.pipe) {
            let _ = io::copy(&mut pipe.take(amount), &mut io::sink());
        }
    }

    fn absolute(&self, value: u64) {
        self.counter.absolute(value);
    }
}

impl<R: Recorder> Recorder for WithFailpoints<R> {
    fn register_counter(&self, key: &Key, metadata: &Metadata<'_>) -> Counter {
        let counter = self.recorder.register_counter(key, metadata);
        Counter::from_arc(Arc::new(Failpoint { counter, pipe: self.folder.join(key.name()) }))
    }

    fn register_gauge(&self, key: &Key, metadata: &Metadata<'_>) -> Gauge {
        self.recorder.register_gauge(key, metadata)
    }

    fn register_histogram(&self, key: &Key, metadata: &Metadata<'_>) -> Histogram {
        self.recorder.register_histogram(key, metadata)
    }

    fn describe_counter(&self, name: KeyName, unit: Option<Unit>, help: SharedString) {
        self.recorder.describe_counter(name, unit, help);
    }

    fn describe_gauge(&self, name: KeyName, unit: Option<Unit>, help: SharedString) {
        self.recorder.describe_gauge(name, unit, help);
    }

    fn describe_histogram(&self, name: KeyName, unit: Option<Unit>, help: SharedString) {
        self.recorder.describe_histogram(name, unit, help);
    }
}
