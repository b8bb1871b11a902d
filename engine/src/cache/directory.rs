//! The names of what is cached, and the list of them that routers follow.

use std::collections::{HashMap, hash_map::Entry};

use baton_prefix::Key;
use parking_lot::Mutex;
use tokio::sync::broadcast;

use super::layout::Kind;

/// A follower that falls further behind than this starts again.
const UNREAD_CHANGES: usize = 1 << 14;

/// A prefix's last page, or the snapshot at its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    pub(super) key: Key,
    pub(super) kind: Kind,
    /// The pages before it.
    pub(super) ordinal: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Added(u64),
    Removed(u64),
}

/// In how many tiers each tag is.
pub struct Directory {
    copies: Mutex<HashMap<u64, u8>>,
    changes: broadcast::Sender<Change>,
}

impl Name {
    pub(super) fn page(key: Key, ordinal: usize) -> Self {
        Self { key, kind: Kind::Page, ordinal: ordinal as u32 }
    }

    pub(super) fn snapshot(key: Key, pages: usize) -> Self {
        Self { key, kind: Kind::Snapshot, ordinal: pages as u32 }
    }

    fn tag(self) -> u64 {
        if self.kind == Kind::Page { self.key.page_tag() } else { self.key.snapshot_tag() }
    }
}

impl Default for Directory {
    fn default() -> Self {
        Self { copies: Mutex::default(), changes: broadcast::Sender::new(UNREAD_CHANGES) }
    }
}

impl Directory {
    pub fn add(&self, name: Name) {
        let mut copies = self.copies.lock();
        if *copies.entry(name.tag()).and_modify(|count| *count += 1).or_insert(1) == 1 {
            let _ = self.changes.send(Change::Added(name.tag()));
        }
    }

    pub fn remove(&self, name: Name) {
        if let Entry::Occupied(mut count) = self.copies.lock().entry(name.tag()) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                let _ = self.changes.send(Change::Removed(count.remove_entry().0));
            }
        }
    }

    pub fn follow(&self) -> (Vec<u64>, broadcast::Receiver<Change>) {
        let copies = self.copies.lock();
        (copies.keys().copied().collect(), self.changes.subscribe())
    }
}
