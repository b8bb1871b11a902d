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

pub(super) enum Task<T> {
    /// With the number of the allocation that used it last.
    Store(Name, u64, T),
    /// Answered when all tasks before it are done. If it `clears`, the tiers are emptied then.
    Barrier(Barrier),
}

#[derive(Clone)]
pub(super) struct Barrier {
    clears: bool,
    done: mpsc::Sender<()>,
    deadline: Instant,
}

impl Barrier {
    /// It is dropped if the queue stays full until its deadline, so a hung disk holds up no copy.
    fn enqueue<T>(self, queue: &SyncSender<Task<T>>) {
        while queue.try_send(Task::Barrier(self.clone())).is_err() && Instant::now() < self.deadline
        {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// From the device to the host.
pub struct Copier {
    offers: Receiver<Task<Sealed>>,
    to_disk: SyncSender<Task<Arc<Vec<u8>>>>,
    tiers: Arc<Tiers>,
}

/// From the host to the disk.
pub struct Writer {
    copies: Receiver<Task<Arc<Vec<u8>>>>,
    tiers: Arc<Tiers>,
}

pub(super) fn stages(
    layout: &Layout,
    tiers: &Arc<Tiers>,
) -> (SyncSender<Task<Sealed>>, Copier, Writer) {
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
            && self.0.offers.try_send(Task::Store(name, allocation_number, sealed.clone())).is_err()
        {
            for tier in &lacking {
                tier.count_unwritten("too many pages are waiting");
            }
        }
    }

    /// Waits until all that has been sealed is written through, and says whether it was in time.
    pub fn write_through(&self, patience: Duration) -> bool {
        self.barrier(false, patience)
    }

    /// Empties every tier, and says whether that was done in time.
    pub fn clear(&self, patience: Duration) -> bool {
        self.forget_all();
        self.barrier(true, patience)
    }

    fn barrier(&self, clears: bool, patience: Duration) -> bool {
        let (done, passed) = mpsc::channel();
        let deadline = Instant::now() + patience;
        Barrier { clears, done, deadline }.enqueue(&self.0.offers);
        passed.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_ok()
    }
}

impl Copier {
    /// Does one task, and says whether there was one. If it `waits`, there is none only once the KV
    /// cache has been dropped.
    pub fn turn(&self, waits: bool) -> bool {
        let Some(task) = next(&self.offers, waits) else { return false };
        match task {
            Task::Store(name, allocation_number, sealed) => {
                self.copy(name, allocation_number, sealed)
            }
            Task::Barrier(barrier) => {
                if barrier.clears
                    && let Some(host) = &self.tiers.host
                {
                    host.clear();
                }
                barrier.enqueue(&self.to_disk);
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
        if let Some(host) = &self.tiers.host {
            host.write(name, allocation_number, bytes.clone());
        }
        if let Some(disk) = &self.tiers.disk
            && self.to_disk.try_send(Task::Store(name, allocation_number, bytes)).is_err()
        {
            disk.count_unwritten("the disk is too slow");
        }
    }
}

impl Writer {
    /// As [`Copier::turn`].
    pub fn turn(&self, waits: bool) -> bool {
        let Some(task) = next(&self.copies, waits) else { return false };
        match task {
            Task::Store(name, allocation_number, bytes) => {
                if let Some(disk) = &self.tiers.disk {
                    disk.write(name, allocation_number, bytes);
                }
            }
            Task::Barrier(Barrier { clears, done, .. }) => {
                if clears && let Some(disk) = &self.tiers.disk {
                    disk.clear();
                }
                let _ = done.send(());
            }
        }
        true
    }
}

fn next<T>(tasks: &Receiver<T>, waits: bool) -> Option<T> {
    if waits { tasks.recv().ok() } else { tasks.try_recv().ok() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_barrier_gives_up_on_a_queue_that_stays_full() {
        let (queue, _hung) = sync_channel::<Task<()>>(0);
        let (done, passed) = mpsc::channel();
        Barrier { clears: false, done, deadline: Instant::now() }.enqueue(&queue);
        assert!(passed.recv().is_err());
    }
}
