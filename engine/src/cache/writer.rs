//! Writes what is sealed through to the lower tiers, in two stages. The first holds a page only for
//! a copy to the host, so a slow disk never keeps the device's pages from being reused.

use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver, SyncSender, sync_channel},
    },
    time::{Duration, Instant},
};

use super::{KvCache, Layout, Name, Sealed, Tiers, item::Item, layout::Kind};

/// The copies that may wait for the disk. Later ones are left out until they are next used.
const BACKLOG_BYTES: usize = 512 << 20;
const MOST_IN_BACKLOG: usize = 1 << 14;

pub(super) enum Errand<T> {
    Keep(Name, u64, T),
    /// Answered when all before it are done. With `true`, the tiers are emptied then.
    Settle(bool, mpsc::Sender<()>),
}

/// From the device to the host.
pub struct Copier {
    offers: Receiver<Errand<Sealed>>,
    to_disk: SyncSender<Errand<Arc<Vec<u8>>>>,
    tiers: Arc<Tiers>,
}

/// From the host to the disk.
pub struct Writer {
    copies: Receiver<Errand<Arc<Vec<u8>>>>,
    tiers: Arc<Tiers>,
}

pub(super) fn stages(
    layout: &Layout,
    tiers: &Arc<Tiers>,
) -> (SyncSender<Errand<Sealed>>, Copier, Writer) {
    let page_bytes: usize = layout.ranges(Kind::Page, 0..1).map(|(_, bytes)| bytes.len()).sum();
    let blocks = (layout.count(Kind::Page) + layout.count(Kind::Snapshot)) as usize;
    let (offer, offers) =
        sync_channel(if tiers.all().count() > 0 { blocks.min(1 << 16) } else { 1 });
    let (to_disk, copies) =
        sync_channel((BACKLOG_BYTES / page_bytes.max(1)).clamp(1, MOST_IN_BACKLOG));
    (
        offer,
        Copier { offers, to_disk, tiers: tiers.clone() },
        Writer { copies, tiers: tiers.clone() },
    )
}

impl KvCache {
    /// Counts it as used in the tiers that have it, and queues it for those that do not.
    pub(super) fn offer(&self, name: Name, sealed: &Sealed, allocation_number: u64) {
        let lacking =
            Vec::from_iter(self.0.tiers.all().filter(|tier| !tier.touch(name, allocation_number)));
        if !lacking.is_empty()
            && self
                .0
                .offers
                .try_send(Errand::Keep(name, allocation_number, sealed.clone()))
                .is_err()
        {
            lacking.iter().for_each(|tier| tier.count_unwritten("too many pages are waiting"));
        }
    }

    /// Waits until all that has been sealed is written through, and says whether it was in time.
    pub fn write_through(&self, patience: Duration) -> bool {
        self.settle(false, patience)
    }

    /// Empties every tier, and says whether that was done in time.
    pub fn clear(&self, patience: Duration) -> bool {
        self.forget_all();
        self.settle(true, patience)
    }

    fn settle(&self, clears: bool, patience: Duration) -> bool {
        let ((done, settled), deadline) = (mpsc::channel(), Instant::now() + patience);
        while self.0.offers.try_send(Errand::Settle(clears, done.clone())).is_err()
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        settled.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_ok()
    }
}

impl Copier {
    /// Does one errand, and says whether there was one. If it waits, that is until the allocator has gone.
    pub fn turn(&self, waits: bool) -> bool {
        let Some(errand) = next(&self.offers, waits) else { return false };
        match errand {
            Errand::Keep(name, allocation_number, sealed) => {
                self.copy(name, allocation_number, sealed)
            }
            Errand::Settle(clears, done) => {
                self.tiers.host.iter().filter(|_| clears).for_each(|host| host.clear());
                let _ = self.to_disk.send(Errand::Settle(clears, done));
            }
        }
        true
    }

    fn copy(&self, name: Name, allocation_number: u64, sealed: Sealed) {
        let (bytes, found) = Item::of(name, &sealed);
        if found != *sealed.checksums {
            return sealed.block.cache.compare(
                name,
                None,
                &sealed.block,
                &found,
                &sealed.checksums,
            );
        }
        let bytes = Arc::new(bytes);
        self.tiers.host.iter().for_each(|host| host.write(name, allocation_number, bytes.clone()));
        if let Some(disk) = &self.tiers.disk
            && self.to_disk.try_send(Errand::Keep(name, allocation_number, bytes)).is_err()
        {
            disk.count_unwritten("the disk is too slow");
        }
    }
}

impl Writer {
    /// As [`Copier::turn`].
    pub fn turn(&self, waits: bool) -> bool {
        let Some(errand) = next(&self.copies, waits) else { return false };
        match errand {
            Errand::Keep(name, allocation_number, bytes) => self
                .tiers
                .disk
                .iter()
                .for_each(|disk| disk.write(name, allocation_number, bytes.clone())),
            Errand::Settle(clears, done) => {
                self.tiers.disk.iter().filter(|_| clears).for_each(|disk| disk.clear());
                let _ = done.send(());
            }
        }
        true
    }
}

fn next<T>(errands: &Receiver<T>, waits: bool) -> Option<T> {
    if waits { errands.recv().ok() } else { errands.try_recv().ok() }
}
