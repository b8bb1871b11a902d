//! Reads what a cluster has written into its state folder.

use std::{fs, path::Path};

use serde_json::Value;

use crate::eventually;

/// The whole lines of all the logs in `folder`, if it is there.
pub fn json_lines(folder: &Path) -> Vec<Value> {
    let logs = fs::read_dir(folder).into_iter().flatten();
    let texts = Vec::from_iter(logs.map(|log| fs::read_to_string(log.unwrap().path()).unwrap()));
    let lines = texts.iter().flat_map(|text| text.split_inclusive('\n'));
    lines.filter(|line| line.ends_with('\n')).map(|line| line.parse().unwrap()).collect()
}

/// Waits for the line of the request that has `id`, or whose reply has it.
#[track_caller]
pub fn request_line(state: &Path, id: &str) -> Value {
    let is_own = |line: &Value| id.ends_with(line["request_id"].as_str().unwrap());
    let mut found = None;
    eventually(&format!("{id} had a line"), || {
        found = json_lines(&state.join("requests")).into_iter().find(is_own);
        found.is_some()
    });
    found.unwrap()
}
