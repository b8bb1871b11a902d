//! The prefixes that running requests are about to cache, so that others wait rather than repeat
//! them.
//!
//! ```text
//!  pages    0       published   scheduled     common
//!  leader   |===========|-----------|...........|............|
//!  follower |===================================|+++++++|
//!                                               a snapshot is asked for here
//! ```

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use baton_prefix::Key;

use super::{AllocationRequest, KvCache, Purpose};

/// By allocation number.
#[derive(Default)]
pub struct PendingPrefixes(BTreeMap<u64, Leader>);

struct Leader {
    keys: Arc<[Key]>,
    purpose: Purpose,
    is_background: bool,
    /// The pages that it has cached.
    published: usize,
    /// Those, and the pages that its steps in flight fill.
    scheduled: usize,
    /// The numbers of pages after which it is to take a snapshot.
    snapshots_due: BTreeSet<usize>,
}

/// One request's entry, which is withdrawn when this is dropped.
pub struct PendingPrefix {
    pub cache: KvCache,
    pub allocation_number: u64,
}

impl PendingPrefixes {
    pub fn add(
        &mut self,
        allocation_number: u64,
        need: &AllocationRequest,
        cached_pages: usize,
        snapshots_due: BTreeSet<usize>,
    ) {
        let leader = Leader {
            keys: need.keys.clone(),
            purpose: need.purpose,
            is_background: need.is_background,
            published: cached_pages,
            scheduled: cached_pages,
            snapshots_due,
        };
        self.0.insert(allocation_number, leader);
    }

    /// Whether another request will soon have cached at least `least` of `keys`, with a snapshot
    /// after them if that is wanted. A leader that computes is told to take that snapshot.
    pub fn follow(&mut self, keys: &[Key], least: usize, wants_snapshot: bool) -> bool {
        self.0.values_mut().filter(|leader| !leader.is_background).any(|leader| {
            let shares = |pages: usize| {
                keys.get(pages - 1).is_some_and(|key| leader.keys.get(pages - 1) == Some(key))
            };
            if !shares(least.max(leader.published + 1)) {
                return false;
            }
            let common = (least..).take_while(|&pages| shares(pages + 1)).count() + least;
            if leader.purpose == Purpose::Compute {
                if wants_snapshot && common > leader.scheduled {
                    leader.snapshots_due.insert(common);
                }
                return true;
            }
            // A room's pages come all at once, and with a snapshot only at their end.
            let saved = common - leader.published.max(least - 1);
            let saves_half = 2 * saved >= leader.keys.len() - leader.published;
            if wants_snapshot { common == leader.keys.len() } else { saves_half }
        })
    }
}

impl PendingPrefix {
    /// Notes that a step will bring it to `pages`, and says whether a snapshot is due there.
    pub fn schedule(&self, pages: usize) -> bool {
        self.with(|own| {
            own.scheduled = pages;
            own.snapshots_due.remove(&pages)
        })
    }

    pub fn publish(&self, pages: usize) {
        self.with(|own| own.published = pages);
    }

    /// The number of pages after which its next snapshot is due.
    pub fn next_snapshot(&self) -> Option<usize> {
        self.with(|own| own.snapshots_due.first().copied())
    }

    fn with<T: Default>(&self, action: impl FnOnce(&mut Leader) -> T) -> T {
        let mut bookkeeping = self.cache.0.bookkeeping.lock();
        bookkeeping.pending.0.get_mut(&self.allocation_number).map(action).unwrap_or_default()
    }
}

impl Drop for PendingPrefix {
    fn drop(&mut self) {
        self.cache.0.bookkeeping.lock().pending.0.remove(&self.allocation_number);
    }
}
