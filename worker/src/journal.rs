//! Writes audit records on a thread of their own, so that a stalled disk stops no room and no call.

use std::{
    io,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use baton_transfer::audit::{Journal, Record};

use crate::incoming::blocking;

/// A room waits so long for its record, which is thus on disk before the reply unless that stalls.
const WRITE_PATIENCE: Duration = Duration::from_millis(250);
/// Minutes of a busy worker's rooms.
const BACKLOG_RECORDS: usize = 16_384;

pub struct BackgroundJournal(mpsc::SyncSender<(Record, mpsc::Sender<()>)>);

impl BackgroundJournal {
    pub fn start(log: Arc<dyn Journal>) -> io::Result<Self> {
        let (records, backlog) = mpsc::sync_channel::<(_, mpsc::Sender<()>)>(BACKLOG_RECORDS);
        thread::Builder::new().name("audit".into()).spawn(move || {
            for (record, written) in backlog {
                log.write(&record);
                let _ = written.send(());
            }
        })?;
        Ok(Self(records))
    }
}

impl Journal for BackgroundJournal {
    fn write(&self, record: &Record) {
        let (written, is_written) = mpsc::channel();
        if self.0.try_send((record.clone(), written)).is_err() {
            metrics::counter!("baton_audit_write_failures_total").increment(1);
            return tracing::error!("an audit record was dropped, as the disk has stalled");
        }
        let _ = blocking(|| is_written.recv_timeout(WRITE_PATIENCE));
    }
}

#[cfg(test)]
mod tests {
    use baton_transfer::{audit::Side, room::RoomId};
    use parking_lot::Mutex;

    use super::*;

    struct Disk(Mutex<mpsc::Sender<String>>);

    impl Journal for Disk {
        fn write(&self, record: &Record) {
            self.0.lock().send(record.request_id.clone()).unwrap();
        }
    }

    #[tokio::test]
    async fn a_stalled_disk_holds_up_no_room_and_loses_no_record() {
        let (written, on_disk) = mpsc::channel();
        let disk = Arc::new(Disk(written.into()));
        let journal = BackgroundJournal::start(disk.clone()).unwrap();
        let stall = disk.0.lock();
        for request in ["first", "second"] {
            journal.write(&Record::new(Side::Receiver, RoomId::default(), request));
        }
        assert!(on_disk.try_recv().is_err());
        drop(stall);
        assert!(on_disk.iter().take(2).eq(["first", "second"]));
    }
}
