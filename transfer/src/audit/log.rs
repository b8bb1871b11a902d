//! Appends a worker's records to the audit folder, which several processes may share.

use std::{io, path::PathBuf};

use baton_jsonl::{RotatingLog, Rotation};
use parking_lot::Mutex;

use super::{CacheDamage, DamageRecord, Journal, Outcome, Record, Side, record::VERSION};
use crate::Identity;

pub struct AuditLog(Mutex<RotatingLog>);

impl AuditLog {
    /// The oldest files are removed before the folder holds more than `folder_bytes`.
    pub fn open(folder: PathBuf, side: Side, folder_bytes: u64) -> io::Result<Self> {
        let prefixes = &["prefill", "decode"];
        let rotation = Rotation { folder, prefixes, folder_bytes, lifetime: None, mode: 0o750 };
        rotation.create_folder()?;
        metrics::counter!("baton_audit_write_failures_total").absolute(0);
        Ok(Self(RotatingLog::new(rotation, side.name()).into()))
    }

    pub fn note_damage(&self, side: Side, worker: &Identity, cache_damage: CacheDamage) {
        let time = jiff::Timestamp::now();
        let worker = worker.into();
        self.keep(&DamageRecord { version: VERSION, time, side, worker, cache_damage });
    }

    fn keep(&self, record: &impl serde::Serialize) {
        if let Err(error) = self.0.lock().append(record) {
            metrics::counter!("baton_audit_write_failures_total").increment(1);
            tracing::error!(%error, "an audit record could not be written");
        }
    }
}

impl Journal for AuditLog {
    fn write(&self, record: &Record) {
        measure(record);
        self.keep(record);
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

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::{audit::Rooms, room::RoomId};

    fn record(number: u64) -> Record {
        Record::new(Side::Receiver, RoomId { incarnation: 1, number }, "request")
    }

    #[test]
    fn the_log_rotates_and_keeps_the_newest_records_within_its_size() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("copied.jsonl"), "").unwrap();
        let log = AuditLog::open(folder.path().into(), Side::Receiver, 64_000).unwrap();
        for number in 0..2000 {
            log.write(&record(number));
        }

        let files = baton_jsonl::files_in(folder.path()).unwrap();
        let bytes: u64 = files.iter().map(|path| path.metadata().unwrap().len()).sum();
        assert!(files.len() > 10 && (50_000..70_000).contains(&bytes), "{bytes}");
        assert!(folder.path().join("copied.jsonl").exists());
        let rooms = Rooms::read(&[folder.path().into()]).unwrap();
        assert_eq!(rooms.story(|own| own.room == record(1999).room).len(), 1);
        assert!(rooms.story(|own| own.room == record(0).room).is_empty());
    }

    #[test]
    fn writing_goes_on_after_the_folder_has_been_removed() {
        let folder = tempfile::tempdir().unwrap();
        let log = AuditLog::open(folder.path().into(), Side::Receiver, 1 << 20).unwrap();
        log.write(&record(1));
        fs::remove_dir_all(&folder).unwrap();
        log.write(&record(2));
        assert_eq!(Rooms::read(&[folder.path().into()]).unwrap().summary().rooms, 1);
    }
}
