//! Appends records to JSON Lines files in a folder that several workers may share.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use parking_lot::Mutex;

use super::{CacheDamage, DamageRecord, Journal, Outcome, Record, Side, record::VERSION};
use crate::Identity;

/// A file is this share of what the folder may hold.
const FILES_KEPT: u64 = 16;

pub struct AuditLog {
    folder: PathBuf,
    folder_bytes: u64,
    /// `None` after a failure, so that no record ever follows a torn line.
    file: Mutex<Option<File>>,
}

impl AuditLog {
    /// The oldest files are removed once the folder holds more than `folder_bytes`.
    pub fn open(folder: PathBuf, folder_bytes: u64) -> io::Result<Self> {
        create_private(&folder)?;
        metrics::counter!("baton_audit_write_failures_total").absolute(0);
        Ok(Self { folder, folder_bytes, file: Mutex::default() })
    }

    pub fn note_damage(&self, side: Side, worker: &Identity, cache_damage: CacheDamage) {
        let time = jiff::Timestamp::now();
        let worker = worker.into();
        self.keep(side, &DamageRecord { version: VERSION, time, side, worker, cache_damage });
    }

    fn keep(&self, side: Side, record: &impl serde::Serialize) {
        if let Err(error) = self.append(side, record) {
            metrics::counter!("baton_audit_write_failures_total").increment(1);
            tracing::error!(%error, "an audit record could not be written");
        }
    }

    fn append(&self, side: Side, record: &impl serde::Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(record)?;
        line.push(b'\n');
        let mut current = self.file.lock();
        let usable = |file: &File| {
            let has_room = |len| len < self.folder_bytes / FILES_KEPT;
            file.metadata().is_ok_and(|file| file.nlink() > 0 && has_room(file.len()))
        };
        let mut file = current.take().filter(usable).map_or_else(|| self.rotate(side), Ok)?;
        file.write_all(&line)?;
        *current = Some(file);
        Ok(())
    }

    fn rotate(&self, side: Side) -> io::Result<File> {
        create_private(&self.folder)?;
        self.prune()?;
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
        let name = format!("{}-{time}-{:08x}.jsonl", side.name(), rand::random::<u32>());
        File::create_new(self.folder.join(name))
    }

    fn prune(&self) -> io::Result<()> {
        let mut files = Vec::new();
        for path in super::verify::logs_in(&self.folder)? {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let ours = [Side::Sender, Side::Receiver].iter().any(|s| name.starts_with(s.name()));
            // Another worker may be pruning too, so a file that has gone is no fault.
            if let Some(metadata) = fs::metadata(&path).ok().filter(|_| ours) {
                files.push((metadata.modified()?, metadata.len(), path));
            }
        }
        files.sort();
        let mut kept = 0;
        for (modified, bytes, path) in files.into_iter().rev() {
            kept += bytes;
            // A full disk leaves an empty file at each try.
            let abandoned = bytes == 0 && modified.elapsed().is_ok_and(|age| age.as_secs() > 1);
            if kept > self.folder_bytes || abandoned {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

impl Journal for AuditLog {
    fn write(&self, record: &Record) {
        measure(record);
        self.keep(record.side, record);
    }
}

fn measure(record: &Record) {
    // A sender writes again after each repair.
    if record.side == Side::Sender && record.repaired_parts > 0 {
        return;
    }
    metrics::counter!("baton_rooms_total", "outcome" => record.outcome.name()).increment(1);
    if let Some(contents) = record.contents.as_ref().filter(|_| record.outcome != Outcome::Aborted)
    {
        for pool in &contents.pools {
            metrics::counter!("baton_transfer_bytes_total", "pool" => pool.name.clone())
                .increment(pool.bytes);
        }
        metrics::histogram!("baton_room_seconds").record(record.elapsed_us as f64 / 1e6);
    }
}

fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o750).create(folder)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{audit::Rooms, room::RoomId};

    fn record(number: u64) -> Record {
        Record::new(Side::Receiver, RoomId { incarnation: 1, number }, "request")
    }

    #[test]
    fn the_log_rotates_and_keeps_the_newest_records_within_its_size() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("copied.jsonl"), "").unwrap();
        let log = AuditLog::open(folder.path().into(), 64_000).unwrap();
        for number in 0..2000 {
            log.write(&record(number));
        }

        let files = crate::audit::verify::logs_in(folder.path()).unwrap();
        let bytes: u64 = files.iter().map(|path| path.metadata().unwrap().len()).sum();
        assert!(files.len() > 10 && (50_000..70_000).contains(&bytes), "{bytes}");
        assert!(folder.path().join("copied.jsonl").exists());
        let rooms = Rooms::read(&[folder.path().into()]).unwrap();
        assert_eq!(rooms.story(&record(1999).room).len(), 1);
        assert!(rooms.story(&record(0).room).is_empty());
    }

    #[test]
    fn writing_goes_on_after_the_folder_has_been_removed() {
        let folder = tempfile::tempdir().unwrap();
        let log = AuditLog::open(folder.path().into(), 1 << 20).unwrap();
        log.write(&record(1));
        fs::remove_dir_all(&folder).unwrap();
        log.write(&record(2));
        assert_eq!(Rooms::read(&[folder.path().into()]).unwrap().summary().rooms, 1);
    }
}
