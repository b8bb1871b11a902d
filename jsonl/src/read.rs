//! Reads logs that may be torn, or of a later version.

use std::{
    io::{self, BufRead, Read},
    path::{Path, PathBuf},
};

use serde::Deserialize;

pub fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let paths = folder.read_dir()?.map(|entry| Ok(entry?.path()));
    let mut files = paths.collect::<io::Result<Vec<_>>>()?;
    files.retain(|path| path.extension().is_some_and(|extension| extension == "jsonl"));
    Ok(files)
}

/// The lines that are not blank. One of more than `longest_bytes` comes in pieces.
pub fn lines(
    mut log: impl BufRead,
    longest_bytes: u64,
) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let next = move || {
        let mut line = Vec::new();
        let read = log.by_ref().take(longest_bytes).read_until(b'\n', &mut line);
        read.map(|bytes| (bytes > 0).then_some(line)).transpose()
    };
    std::iter::from_fn(next)
        .filter(|line| !line.as_ref().is_ok_and(|own| own.trim_ascii().is_empty()))
}

pub fn version_of(line: &[u8]) -> Option<u64> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    serde_json::from_slice(line).ok().map(|Versioned { version }| version)
}
