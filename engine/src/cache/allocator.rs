//! The blocks of one kind: which are free, and which are kept under a name.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    ops::Range,
    sync::Arc,
};

use super::directory::{Directory, Name};

/// The LRU order of eviction: what the oldest request used last, from its end. A request
/// uses all of a prefix, so no page goes before those that follow it.
pub type LruKey = (u64, Reverse<u32>);

pub struct BlockAllocator {
    count: u32,
    /// Ids are taken lowest first, which keeps a request's pages adjacent and the rest untouched.
    returned: BTreeSet<u32>,
    /// Every id from here on is free, and none of them is in `returned`.
    unused_from: u32,
    /// No id from here on has been handed out since memory was last trimmed.
    untouched_from: u32,
    shared: HashMap<u32, Shared>,
    ids: HashMap<Name, u32>,
    /// Those with a name and no holder.
    idle: BTreeSet<(LruKey, u32)>,
    directory: Arc<Directory>,
}

/// A block that has had a name, and so may have several holders.
struct Shared {
    name: Option<Name>,
    lru_key: LruKey,
    holders: u32,
    checksums: Arc<[u32]>,
    /// This worker computed it, and no peer has been found to have the same.
    is_unconfirmed: bool,
}

impl BlockAllocator {
    pub fn new(count: u32, directory: Arc<Directory>) -> Self {
        let (returned, shared, ids, idle) = Default::default();
        Self { count, returned, unused_from: 0, untouched_from: 0, shared, ids, idle, directory }
    }

    pub fn free(&self) -> usize {
        (self.count - self.unused_from) as usize + self.returned.len()
    }

    pub fn idle(&self) -> usize {
        self.idle.len()
    }

    pub fn available(&self) -> usize {
        self.free() + self.idle()
    }

    pub fn has(&self, name: &Name) -> bool {
        self.ids.contains_key(name)
    }

    pub fn is_held(&self, name: &Name) -> bool {
        self.ids.get(name).is_some_and(|id| self.shared[id].holders > 0)
    }

    /// One must be available.
    pub fn take(&mut self) -> u32 {
        if self.free() == 0 {
            let name = self.idle.first().and_then(|(_, id)| self.shared[id].name);
            if let Some(name) = name {
                self.forget(&name);
            }
        }
        assert!(self.free() > 0);
        self.returned.pop_first().unwrap_or_else(|| {
            self.unused_from += 1;
            self.untouched_from = self.untouched_from.max(self.unused_from);
            self.unused_from - 1
        })
    }

    pub fn give_back(&mut self, id: u32) {
        if let Some(shared) = self.shared.get_mut(&id) {
            shared.holders -= 1;
            match (shared.holders, shared.name) {
                (0, None) => drop(self.shared.remove(&id)),
                (0, Some(_)) => return self.idle.extend([(shared.lru_key, id)]),
                _ => return,
            }
        }
        self.returned.insert(id);
        while self.unused_from > 0 && self.returned.remove(&(self.unused_from - 1)) {
            self.unused_from -= 1;
        }
    }

    /// Adds a holder to the block of that name, for the allocation of that number.
    pub fn hold(&mut self, name: &Name, allocation_number: u64) -> Option<(u32, Arc<[u32]>)> {
        let id = *self.ids.get(name)?;
        let shared = self.shared.get_mut(&id)?;
        self.idle.remove(&(shared.lru_key, id));
        shared.holders += 1;
        shared.lru_key.0 = shared.lru_key.0.max(allocation_number);
        Some((id, shared.checksums.clone()))
    }

    /// Names a block that has one holder. If another has the name, that one counts as used instead.
    pub fn keep(&mut self, id: u32, name: Name, checksums: Arc<[u32]>, allocation_number: u64) {
        if let Some((other, _)) = self.hold(&name, allocation_number) {
            return self.give_back(other);
        }
        let lru_key = (allocation_number, Reverse(name.ordinal));
        let shared =
            Shared { name: Some(name), lru_key, holders: 1, checksums, is_unconfirmed: false };
        self.shared.insert(id, shared);
        self.ids.insert(name, id);
        self.directory.add(name);
    }

    pub fn mark_computed_here(&mut self, id: u32) {
        self.shared.entry(id).and_modify(|shared| shared.is_unconfirmed = true);
    }

    /// Says whether it was computed here, and is confirmed for the first time.
    pub fn confirm(&mut self, id: u32) -> bool {
        self.shared.get_mut(&id).is_some_and(|shared| std::mem::take(&mut shared.is_unconfirmed))
    }

    /// Its holders keep the block, and nobody else will find it.
    pub fn forget(&mut self, name: &Name) {
        if let Some((id, _)) = self.hold(name, 0) {
            self.ids.remove(name);
            self.shared.entry(id).and_modify(|shared| shared.name = None);
            self.directory.remove(*name);
            self.give_back(id);
        }
    }

    pub fn forget_all(&mut self) {
        for name in Vec::from_iter(self.ids.keys().copied()) {
            self.forget(&name);
        }
    }

    /// The free ids that have been used since this was last asked.
    pub fn trim(&mut self) -> Range<u32> {
        self.unused_from..std::mem::replace(&mut self.untouched_from, self.unused_from)
    }
}
