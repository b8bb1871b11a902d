//! Pauses a worker's step loop after an exact number of tokens, so that no test races the model.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use rustix::fs::{CWD, Mode, mkfifoat};

use crate::{Client, eventually};

/// The flag that a worker needs for a [`Failpoint`].
pub const FAILPOINTS: &str = "--failpoints=true";
const COUNTER: &str = "baton_computed_tokens_total";

/// The worker pauses in the step that goes past its allowance of tokens, and still answers gRPC.
/// Dropping this lets it run freely again.
pub struct Failpoint {
    client: Client,
    labels: String,
    /// The value of [`COUNTER`] up to which the worker may run.
    limit: f64,
    path: PathBuf,
    pipe: File,
}

impl Failpoint {
    /// The worker must be idle.
    pub(crate) fn arm(client: &Client, state: &Path, worker: &str, tokens: usize) -> Self {
        let labels = format!("worker=\"{worker}\"");
        let limit = client.try_metric(COUNTER, &labels).unwrap_or(0.);
        let path = state.join("failpoints").join(worker).join(COUNTER);
        mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR).expect("the worker lacks FAILPOINTS");
        // Opening a pipe only for writing would wait for a reader.
        let pipe = File::options().read(true).write(true).open(&path).unwrap();
        let mut failpoint = Self { client: client.clone(), labels, limit, path, pipe };
        failpoint.allow(tokens);
        failpoint
    }

    pub fn allow(&mut self, tokens: usize) {
        self.pipe.write_all(&vec![0; tokens]).unwrap();
        self.limit += tokens as f64;
    }

    #[track_caller]
    pub fn wait_until_paused(&self) {
        eventually("the worker reached its failpoint", || {
            self.client.try_metric(COUNTER, &self.labels).is_some_and(|count| count > self.limit)
        });
    }
}

impl Drop for Failpoint {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
