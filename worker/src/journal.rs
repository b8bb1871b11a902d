//! Writes audit records on a thread of their own, so that a stalled disk stops no room and no call.

use std::{io, sync::mpsc, thread, time::Duration};

use baton_transfer::audit::{Journal, Record};

use crate::blocking;

/// A room waits so long for its record, which is thus on disk before the reply unless that stalls.
const WRITE_PATIENCE: Duration = Duration::from_millis(250);
/// Minutes of a busy worker's rooms.
const BACKLOG_RECORDS: usize = 16_384;

type Write<L> = Box<dyn FnOnce(&L) + Send>;

pub struct BackgroundJournal<L>(mpsc::SyncSender<Write<L>>);

impl<L: Send + 'static> BackgroundJournal<L> {
    pub fn start(log: L) -> io::Result<Self> {
        let (writes, backlog) = mpsc::sync_channel::<Write<L>>(BACKLOG_RECORDS);
        let run = move || backlog.into_iter().for_each(|write| write(&log));
        thread::Builder::new().name("audit".into()).spawn(run)?;
        Ok(Self(writes))
    }

    /// Runs `write` on the journal's thread, and waits a short while for it.
    pub fn with_log(&self, write: impl FnOnce(&L) + Send + 'static) {
        let (written, is_written) = mpsc::channel();
        let write = move |log: &L| {
            write(log);
            let _ = written.send(());
        };
        if self.0.try_send(Box::new(write)).is_err() {
            metrics::counter!("baton_audit_write_failures_total").increment(1);
            return tracing::error!("an audit record was dropped, as the disk has stalled");
        }
        let _ = blocking(|| is_written.recv_timeout(WRITE_PATIENCE));
    }
}

impl<L: Journal + 'static> Journal for BackgroundJournal<L> {
    fn write(&self, record: &Record) {
        let record = record.clone();
        self.with_log(move |log| log.write(&record));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use baton_transfer::{audit::Side, room::RoomId};
    use parking_lot::Mutex;

    use super::*;

    #[derive(Clone)]
    struct Disk(Arc<Mutex<mpsc::Sender<String>>>);

    impl Journal for Disk {
        fn write(&self, record: &Record) {
            self.0.lock().send(record.request_id.clone()).unwrap();
        }
    }

    #[tokio::test]
    async fn a_stalled_disk_holds_up_no_room_and_loses_no_record() {
        let (written, on_disk) = mpsc::channel();
        let disk = Disk(Arc::new(written.into()));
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
