//! Gives a request all its blocks at once: those of a cached prefix, and new ones for the rest.
//!
//! ```text
//!  pages    0          usable        matched       keys.len()   pages_for(tokens)
//!           |  cached,   |  cached, but |   whole,    |  unfinished  |
//!           |  shared    |  past the    |   not       |              |
//!           |            |  last        |   cached    |              |
//!           |            |  snapshot    |             |              |
//!           '-- prefix --'------------------ new pages --------------'
//!  snapshots          resumed        a fork's      the prompt's
//! ```
//!
//! Without state, and for a room, all that is matched is usable.

use std::sync::{Arc, atomic::Ordering};

use baton_prefix::Key;

use super::{
    Extent, KvCache, Miss, Name, PrefixMatch, Reuse, Sealed,
    kv_cache::{Block, Bookkeeping},
    layout::Kind,
    pending::PendingPrefix,
    prefix_match::Found,
};

/// A request waits for another's pages only if that saves it this many tokens.
const WORTH_WAITING_TOKENS: usize = 64;

/// What a request wants of the cache.
#[derive(Clone)]
pub struct AllocationRequest {
    /// The key of no tokens, and then those of the whole pages that may come from the cache.
    pub root: Key,
    pub keys: Arc<[Key]>,
    /// How many tokens it wants pages for.
    pub tokens: usize,
    pub purpose: Purpose,
    /// It runs only when others leave time, so none may wait for its pages.
    pub is_background: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It can begin only where there is a snapshot, if the model has state.
    Compute,
    /// A peer will send the missing pages and the state.
    Receive,
}

/// How much of the cache is looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lookup {
    Nothing,
    Device,
    AllTiers,
}

/// Why a request cannot have its pages yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Pages,
    Slot,
    Snapshot,
    /// Another request is about to cache much of what it lacks.
    Sibling,
}

/// A verified prefix, and blocks for the rest which nobody has written or been told of.
pub struct Reserved {
    pub(super) need: AllocationRequest,
    pub(super) allocation_number: u64,
    pub(super) pending: Option<PendingPrefix>,
    pub(super) prefix: Vec<Sealed>,
    /// The snapshot at the end of the prefix, of which `state` is a copy.
    pub(super) resumed: Option<Sealed>,
    pub(super) pages: Vec<Block>,
    /// For the state after the last of the keys, if that is not cached.
    pub(super) snapshot: Option<Block>,
    pub(super) state: Block,
    pub reuse: Reuse,
}

impl KvCache {
    /// Takes everything for `need` if `spare_pages` would still be available, or else nothing.
    pub fn allocate(
        &self,
        need: &AllocationRequest,
        spare_pages: usize,
        lookup: Lookup,
    ) -> Result<PrefixMatch, Wait> {
        let layout = self.layout();
        let keys = &need.keys;
        let bookkeeping = &mut *self.0.bookkeeping.lock();
        if bookkeeping[Kind::State].available() == 0 {
            return Err(Wait::Slot);
        }
        let (matched, usable) = self.find(bookkeeping, need, lookup);
        let resumes = layout.has_state() && need.purpose == Purpose::Compute;
        let worth_waiting = usable + layout.pages_for(WORTH_WAITING_TOKENS);
        if lookup > Lookup::Nothing && bookkeeping.pending.follow(keys, worth_waiting, resumes) {
            return Err(Wait::Sibling);
        }

        let prefix = (0..usable).map(|page| Name::page(keys[page], page));
        let snapshot_at = |pages: usize| Some(Name::snapshot(keys[pages.checked_sub(1)?], pages));
        let resumed = snapshot_at(usable).filter(|_| resumes);
        let prompt_snapshot = snapshot_at(keys.len()).filter(|name| match need.purpose {
            Purpose::Compute => resumes && usable < keys.len(),
            Purpose::Receive => layout.has_state() && !self.has(bookkeeping, name, lookup),
        });
        let is_held = |name: &Name| bookkeeping[name.kind].is_held(name);
        let pages = layout.pages_for(need.tokens);
        let pages_to_take = pages - prefix.clone().filter(is_held).count();
        if bookkeeping[Kind::Page].available() < pages_to_take + spare_pages {
            return Err(Wait::Pages);
        }
        let snapshots_to_take = resumed.filter(|name| !is_held(name)).iter().count()
            + usize::from(prompt_snapshot.is_some());
        if bookkeeping[Kind::Snapshot].available() < snapshots_to_take {
            return Err(Wait::Snapshot);
        }

        let miss = keys.get(usable).map(|&key| match lookup {
            _ if usable < matched => Miss::NoSnapshot,
            Lookup::AllTiers => self.0.directory.why_missing(Name::page(key, usable)),
            Lookup::Device | Lookup::Nothing => Miss::Unloaded,
        });

        let allocation_number = 1 + self.0.tiers.allocations.fetch_add(1, Ordering::Relaxed);
        // All that is on the device is held before anything is taken, since taking may evict.
        let hold = |name| (name, Sealed::unverified(self, bookkeeping, name, allocation_number));
        let held = Vec::from_iter(prefix.chain(resumed).map(hold));
        let mut take = |kind, ordinal| self.take_from(bookkeeping, kind, ordinal);
        let found = held.into_iter().map(|(name, held)| match held {
            Some(sealed) => (name, Found::OnDevice(sealed)),
            None => (name, Found::Below(take(name.kind, name.ordinal as usize))),
        });
        let found = found.collect();
        let reserved = Reserved {
            need: need.clone(),
            allocation_number,
            pending: Some(PendingPrefix { cache: self.clone(), allocation_number }),
            prefix: Vec::new(),
            resumed: None,
            pages: (usable..pages).map(|page| take(Kind::Page, page)).collect(),
            snapshot: prompt_snapshot.map(|_| take(Kind::Snapshot, keys.len())),
            state: take(Kind::State, 0),
            reuse: Reuse {
                matched_tokens: matched * layout.page_tokens(),
                miss,
                ..Reuse::default()
            },
        };
        // Where the cached pages end, this conversation forks from another.
        let due = [matched, keys.len()].into_iter().filter(|&pages| resumes && pages > usable);
        bookkeeping.pending.add(allocation_number, need, usable, due.collect());
        Ok(PrefixMatch { found, reserved })
    }

    /// Pages for a request that neither looks in the cache nor shares it.
    #[cfg(test)]
    pub(crate) fn reserve(&self, tokens: usize) -> Option<Reserved> {
        let need = AllocationRequest {
            root: Key(rand::random()),
            keys: [].into(),
            tokens,
            purpose: Purpose::Compute,
            is_background: false,
        };
        self.allocate(&need, 0, Lookup::Nothing).ok()?.load()
    }

    /// How many tokens `need` would find cached now.
    pub fn cached_tokens(&self, need: &AllocationRequest) -> usize {
        self.find(&self.0.bookkeeping.lock(), need, Lookup::AllTiers).1
            * self.layout().page_tokens()
    }

    /// How many of `need`'s pages are on the device, and whether a request is using the last one.
    pub(crate) fn pages_on_device(&self, need: &AllocationRequest) -> (usize, bool) {
        let bookkeeping = self.0.bookkeeping.lock();
        let (pages, _) = self.find(&bookkeeping, need, Lookup::Device);
        let last = pages.checked_sub(1).map(|last| Name::page(need.keys[last], last));
        (pages, last.is_some_and(|name| bookkeeping[Kind::Page].is_held(&name)))
    }

    /// How many pages are cached, and how many of them the request can use.
    fn find(
        &self,
        bookkeeping: &Bookkeeping,
        need: &AllocationRequest,
        lookup: Lookup,
    ) -> (usize, usize) {
        let pages = need.keys.iter().enumerate().map(|(page, &key)| Name::page(key, page));
        let matched = pages.take_while(|name| self.has(bookkeeping, name, lookup)).count();
        if !self.layout().has_state() || need.purpose == Purpose::Receive {
            return (matched, matched);
        }
        let resumable = |&pages: &usize| {
            self.has(bookkeeping, &Name::snapshot(need.keys[pages - 1], pages), lookup)
        };
        (matched, (1..=matched).rfind(resumable).unwrap_or(0))
    }

    fn has(&self, bookkeeping: &Bookkeeping, name: &Name, lookup: Lookup) -> bool {
        lookup >= Lookup::Device && bookkeeping[name.kind].has(name)
            || lookup == Lookup::AllTiers && self.0.tiers.all().any(|tier| tier.has(name))
    }
}

impl Reserved {
    /// Every part that is still to be written, in the order of a manifest.
    pub fn extents(&self) -> Vec<Extent> {
        self.pages
            .iter()
            .chain(&self.snapshot)
            .chain([&self.state])
            .flat_map(Block::extents)
            .collect()
    }

    /// Where the extents' bytes count from, in the data plane's memory.
    pub fn data_plane_start(&self) -> usize {
        self.state.cache.memory().data_plane_start()
    }

    /// The pages after the cached prefix, which prefill or a room must fill.
    pub fn pages(&self) -> usize {
        self.pages.len()
    }

    pub fn cached_pages(&self) -> usize {
        self.prefix.len()
    }
}
