use std::{
    fs::File,
    io::{BufRead, BufReader},
};

use serde::Deserialize;
use tempfile::NamedTempFile;

use crate::eventually;

/// What the emulated GPUs write down, as `kernels/emulator/ledger.cc` says.
pub struct Ledger {
    file: NamedTempFile,
    reader: BufReader<File>,
}

/// A line of it. Only a `step` has counts.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Entry {
    /// `step`, `capture` or `module`.
    pub event: String,
    pub gpu: usize,
    /// With the idle ones that fill up a graph.
    pub rows: u64,
    pub launches: u64,
    pub is_graph: bool,
    pub driver_calls: u64,
    pub waits: u64,
    /// The calls that wipe, copy or check pages, which are not among those two.
    pub page_calls: u64,
    pub peer_bytes: u64,
    pub copied_bytes: u64,
    pub cache_bytes: u64,
    pub last_product_bytes: u64,
    pub attention_bytes: u64,
    pub attention_mmas: u64,
    pub stream_bytes: u64,
    pub stream_mixes: u64,
    pub allocations: u64,
    pub peak_bytes: u64,
}

impl Default for Ledger {
    fn default() -> Self {
        let file = NamedTempFile::new().unwrap();
        Self { reader: BufReader::new(file.reopen().unwrap()), file }
    }
}

impl Ledger {
    /// The variable that makes a process write to it.
    pub fn variable(&self) -> (&'static str, &str) {
        ("EMULATED_LEDGER", self.file.path().to_str().unwrap())
    }

    /// What has been written since the last call. A step is written when the next one starts.
    pub fn news(&mut self) -> Vec<Entry> {
        let mut entries = Vec::new();
        loop {
            let mut line = String::new();
            let length = self.reader.read_line(&mut line).unwrap();
            if !line.ends_with('\n') {
                self.reader.seek_relative(-(length as i64)).unwrap();
                return entries;
            }
            entries.push(serde_json::from_str(&line).unwrap());
        }
    }

    /// Reads on until `count` of the new entries are `wanted`, and gives all the new ones.
    pub fn until(&mut self, count: usize, wanted: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        let mut entries = Vec::new();
        eventually("the cards made their steps", || {
            entries.extend(self.news());
            entries.iter().filter(|entry| wanted(entry)).count() >= count
        });
        entries
    }
}

/// How often memory was taken, a module loaded or a graph captured after each GPU's first step.
/// `entries` must begin when the cluster was ready.
pub fn late_setup(entries: &[Entry]) -> [u64; 3] {
    let mut seen = std::collections::BTreeSet::new();
    let steps = entries.iter().filter(|entry| entry.event == "step");
    let allocations = steps.filter(|step| !seen.insert(step.gpu)).map(|step| step.allocations);
    let count = |event| entries.iter().filter(|entry| entry.event == event).count() as u64;
    [allocations.sum(), count("module"), count("capture")]
}
