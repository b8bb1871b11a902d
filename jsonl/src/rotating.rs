//! Appends to a file of its own, begins another when that is full, and removes the oldest.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::PathBuf,
    time::{Duration, Instant},
};

use serde::Serialize;

/// A file has this share of the bytes that its folder may hold, and of the time that it keeps.
const FILES_KEPT: u32 = 16;

#[derive(Clone)]
pub struct Rotation {
    pub folder: PathBuf,
    /// How the names of the files that may be removed begin. Others in the folder are left alone.
    pub prefixes: &'static [&'static str],
    pub folder_bytes: u64,
    /// A file is removed this long after its last line.
    pub lifetime: Option<Duration>,
    /// The permissions of the folder. Its files have the same, but cannot be executed.
    pub mode: u32,
}

pub struct RotatingLog {
    rotation: Rotation,
    prefix: &'static str,
    /// `None` after a failure, so that no line ever follows a torn one.
    current: Option<Current>,
}

struct Current {
    file: File,
    name: String,
    opened: Instant,
}

impl Rotation {
    pub fn create_folder(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(self.mode).create(&self.folder)
    }

    /// Removes the files that have expired, and the oldest until `spare_bytes` more would fit.
    pub fn prune(&self, spare_bytes: u64) -> io::Result<()> {
        let mut files = Vec::new();
        for path in crate::files_in(&self.folder)? {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let ours = self.prefixes.iter().any(|prefix| name.starts_with(prefix));
            // Another process may be pruning too, so a file that has gone is no fault.
            if let Some(metadata) = fs::metadata(&path).ok().filter(|_| ours) {
                files.push((metadata.modified()?, metadata.len(), path));
            }
        }
        files.sort();
        let mut kept = spare_bytes;
        for (modified, bytes, path) in files.into_iter().rev() {
            kept += bytes;
            let age = modified.elapsed().unwrap_or_default();
            // A full disk leaves an empty file at each try.
            let is_abandoned = bytes == 0 && age.as_secs() > 1;
            let has_expired = self.lifetime.is_some_and(|lifetime| age > lifetime);
            if kept > self.folder_bytes || is_abandoned || has_expired {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }

    fn file_bytes(&self) -> u64 {
        self.folder_bytes / u64::from(FILES_KEPT)
    }
}

impl RotatingLog {
    /// Its own files' names begin with `prefix`.
    pub fn new(rotation: Rotation, prefix: &'static str) -> Self {
        Self { rotation, prefix, current: None }
    }

    pub fn rotation(&self) -> &Rotation {
        &self.rotation
    }

    pub fn append(&mut self, record: &impl Serialize) -> io::Result<()> {
        let line = line_of(record)?;
        self.continues_with(line.len());
        self.write(&line).map(drop)
    }

    /// Whether the current file takes so many more bytes. If not, the next write begins another.
    pub fn continues_with(&mut self, bytes: usize) -> bool {
        let rotation = &self.rotation;
        self.current.take_if(|Current { file, opened, .. }| {
            let has_space = |len| len + bytes as u64 <= rotation.file_bytes();
            let is_usable =
                file.metadata().is_ok_and(|file| file.nlink() > 0 && has_space(file.len()));
            !is_usable || rotation.lifetime.is_some_and(|all| opened.elapsed() > all / FILES_KEPT)
        });
        self.current.is_some()
    }

    /// Writes whole lines, and gives the name of their file.
    pub fn write(&mut self, lines: &[u8]) -> io::Result<&str> {
        let mut current = self.current.take().map_or_else(|| self.rotate(lines.len()), Ok)?;
        current.file.write_all(lines)?;
        Ok(&self.current.insert(current).name)
    }

    fn rotate(&self, first_bytes: usize) -> io::Result<Current> {
        let Rotation { folder, mode, .. } = &self.rotation;
        self.rotation.create_folder()?;
        self.rotation.prune(self.rotation.file_bytes().max(first_bytes as u64))?;
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
        let name = format!("{}-{time}-{:08x}.jsonl", self.prefix, rand::random::<u32>());
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(mode & 0o666)
            .open(folder.join(&name))?;
        Ok(Current { file, name, opened: Instant::now() })
    }
}

pub fn line_of(record: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(record)?;
    line.push(b'\n');
    Ok(line)
}

#[cfg(test)]
mod tests {
    use std::{path::Path, time::SystemTime};

    use super::*;

    fn log(folder: &Path, lifetime: Option<Duration>) -> RotatingLog {
        let folder = folder.into();
        let rotation =
            Rotation { folder, prefixes: &["own"], folder_bytes: 1600, lifetime, mode: 0o700 };
        RotatingLog::new(rotation, "own")
    }

    fn texts(folder: &Path) -> Vec<String> {
        let files = crate::files_in(folder).unwrap();
        files.iter().map(|path| fs::read_to_string(path).unwrap()).collect()
    }

    #[test]
    fn the_folder_never_outgrows_its_size_and_has_the_newest_line() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = log(folder.path(), None);
        for number in 0..300 {
            let record = format!("{number:0width$}", width = number * 7 % 500);
            log.append(&record).unwrap();
            let all = texts(folder.path()).concat();
            assert!(all.len() <= 1600 && all.contains(&record), "{number}: {}", all.len());
        }
    }

    #[test]
    fn a_file_expires_by_its_last_line_and_a_strangers_file_never() {
        let folder = tempfile::tempdir().unwrap();
        let hour = Duration::from_secs(3600);
        for (name, hours) in [("own-old", 3), ("own-new", 1), ("copied", 3)] {
            let mut file = File::create(folder.path().join(name).with_extension("jsonl")).unwrap();
            file.write_all(name.as_bytes()).unwrap();
            file.set_modified(SystemTime::now() - hours * hour).unwrap();
        }
        log(folder.path(), Some(2 * hour)).rotation().prune(0).unwrap();
        let mut left = texts(folder.path());
        left.sort();
        assert_eq!(left, ["copied", "own-new"]);
    }
}
