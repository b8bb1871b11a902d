//! Finds the records of one request.

use std::{
    borrow::Cow,
    fs::File,
    io::{self, BufReader},
    path::{Path, PathBuf},
};

use serde::{Deserialize, de::DeserializeOwned};

use crate::{VERSION, id};

/// Far longer than any line but a capture's, which may have a million tokens.
const LONGEST_LINE_BYTES: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("cannot read {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{} has records of version {version}, and this program reads version {VERSION}", path.display())]
    Newer { path: PathBuf, version: u64 },
    #[error("the capture in {} is damaged", .0.display())]
    Damaged(PathBuf),
}

#[derive(Deserialize)]
struct Heading<'a> {
    version: u64,
    #[serde(borrow)]
    request_id: Option<Cow<'a, str>>,
}

/// The records in `folder` of each request that `wanted` [leads to](id::leads_to). A folder that
/// is not there has none, and torn lines are left out.
pub fn find<T: DeserializeOwned>(folder: &Path, wanted: &str) -> Result<Vec<T>, ReadError> {
    let files = unless_missing(folder, baton_jsonl::files_in(folder))?;
    let mut found = Vec::new();
    for path in files.unwrap_or_default() {
        each_line(&path, |request_id, line| {
            if request_id.is_some_and(|own| id::leads_to(wanted, own)) {
                found.extend(serde_json::from_slice(line).ok());
            }
        })?;
    }
    Ok(found)
}

/// Shows `visit` each whole line, with its request's id. Says whether the file is there.
pub fn each_line(
    path: &Path,
    mut visit: impl FnMut(Option<&str>, &[u8]),
) -> Result<bool, ReadError> {
    let Some(file) = unless_missing(path, File::open(path))? else { return Ok(false) };
    for line in baton_jsonl::lines(BufReader::new(file), LONGEST_LINE_BYTES) {
        let line = unless_missing(path, line)?.unwrap_or_default();
        let line = line.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&line);
        match serde_json::from_slice(line) {
            Ok(Heading { version, .. }) if version > VERSION.into() => {
                return Err(ReadError::Newer { path: path.into(), version });
            }
            Ok(Heading { request_id, .. }) => visit(request_id.as_deref(), line),
            Err(_) => {}
        }
    }
    Ok(true)
}

/// A router may remove a file at any time.
fn unless_missing<T>(path: &Path, result: io::Result<T>) -> Result<Option<T>, ReadError> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(source) => Err(ReadError::Unreadable { path: path.into(), source }),
        Ok(value) => Ok(Some(value)),
    }
}
