//! What the first release computed, as `tests/fixtures/release` keeps it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Cluster, Output, SMOLLM2, fixture, prompt};

/// Where the only worker of `baton up` keeps its disk cache, under the state folder.
pub const WORKER_CACHE: &str = "cache/decode-0/v1";

/// One way of serving one model.
#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    pub model: String,
    pub flags: String,
    /// The length of the longer prompt, of which all but the last token fill whole pages.
    pub prompt_tokens: usize,
    /// The folder with the disk cache that the requests left, if it is kept.
    pub disk_cache: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Recording {
    pub setup: Setup,
    pub fingerprint: Value,
    pub replies: [Output; 2],
}

pub fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/release")
}

pub fn recordings() -> Vec<Recording> {
    let text = fs::read_to_string(folder().join("recordings.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn fingerprint(cluster: &Cluster) -> Value {
    cluster.get("/server_info")["workers"][0]["fingerprint"].take()
}

pub fn copy_files(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::write(to.join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
}

impl Setup {
    /// One worker with a disk cache in `state`, from the binaries in `programs`.
    pub fn up(&self, programs: &Path, state: &Path) -> Cluster {
        let model = if self.model == SMOLLM2 { SMOLLM2.into() } else { fixture(&self.model) };
        let state = state.display();
        let flags = format!("--prefill 0 --disk-cache-mb 64 --state-dir {state} {}", self.flags);
        Cluster::up_from(programs, &model, &flags, &[])
    }

    /// A long one that samples, and a greedy one too short to leave a page.
    pub fn requests(&self) -> [Value; 2] {
        let long = Output::request(&prompt(0, self.prompt_tokens), 8, Some(1));
        let short = Output::request(&prompt(1, 5), 8, None);
        [long, short].map(|mut request| {
            // The chosen token's logprob depends on every logit.
            request["logprobs"] = 0.into();
            request
        })
    }
}
