//! The names of what is cached, and the list of them that routers follow.

use std::collections::{HashMap, hash_map::Entry};

use baton_prefix::Key;
use parking_lot::Mutex;
use tokio::sync::broadcast;

use super::{Miss, layout::Kind};

/// A follower that falls further behind than this starts again.
const UNREAD_CHANGES: usize = 1 << 14;
/// The tags in each of the two generations of [`Departed`].
const MOST_DEPARTED: usize = 1 << 15;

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
    departed: Mutex<Departed>,
}

/// Why the tags that left last did, or will. The newer generation is first.
#[derive(Default)]
struct Departed([HashMap<u64, Miss>; 2]);

impl Departed {
    fn get(&self, tag: u64) -> Option<Miss> {
        self.0.iter().find_map(|generation| generation.get(&tag)).copied()
    }

    fn put(&mut self, tag: u64, why: Miss) {
        if self.0[0].len() == MOST_DEPARTED {
            self.0[1].clear();
            self.0.reverse();
        }
        self.0[0].insert(tag, why);
    }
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
        let changes = broadcast::Sender::new(UNREAD_CHANGES);
        Self { copies: Mutex::default(), changes, departed: Mutex::default() }
    }
}

impl Directory {
    pub fn add(&self, name: Name) {
        let mut copies = self.copies.lock();
        if *copies.entry(name.tag()).and_modify(|count| *count += 1).or_insert(1) == 1 {
            let _ = self.changes.send(Change::Added(name.tag()));
            for generation in &mut self.departed.lock().0 {
                generation.remove(&name.tag());
            }
        }
    }

    pub fn remove(&self, name: Name) {
        if let Entry::Occupied(mut count) = self.copies.lock().entry(name.tag()) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                let _ = self.changes.send(Change::Removed(count.remove_entry().0));
                let mut departed = self.departed.lock();
                let why = departed.get(name.tag()).unwrap_or(Miss::Evicted);
                departed.put(name.tag(), why);
            }
        }
    }

    /// Says why it has left or is about to, if that is no eviction.
    pub fn explain(&self, name: Name, why: Miss) {
        self.departed.lock().put(name.tag(), why);
    }

    pub fn explain_all(&self, why: Miss) {
        let copies = self.copies.lock();
        let mut departed = self.departed.lock();
        for &tag in copies.keys() {
            departed.put(tag, why);
        }
    }

    pub fn why_missing(&self, name: Name) -> Miss {
        self.departed.lock().get(name.tag()).unwrap_or(Miss::Unseen)
    }

    pub fn follow(&self) -> (Vec<u64>, broadcast::Receiver<Change>) {
        let copies = self.copies.lock();
        (copies.keys().copied().collect(), self.changes.subscribe())
    }
}
