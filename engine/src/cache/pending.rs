//! The prefixes that running requests are about to cache, so that others wait rather than repeat them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use baton_prefix::Key;

use super::{KvCache, Purpose};

/// By the number of the request.
#[derive(Default)]
pub struct PendingPrefixes(BTreeMap<u64, Pending>);

struct Pending {
    keys: Arc<[Key]>,
    purpose: Purpose,
    /// The pages that it has.
    done: usize,
    /// The numbers of pages after which it is to take a snapshot.
    stops: BTreeSet<usize>,
}

/// Withdraws a request's promise when it is dropped.
pub struct PendingPrefix {
    pub cache: KvCache,
    pub allocation_number: u64,
}

impl PendingPrefixes {
    pub fn add(
        &mut self,
        allocation_number: u64,
        keys: Arc<[Key]>,
        purpose: Purpose,
        done: usize,
        stops: BTreeSet<usize>,
    ) {
        self.0.insert(allocation_number, Pending { keys, purpose, done, stops });
    }

    /// Whether another request will soon have at least `least` of `keys`, with a snapshot there
    /// if that is wanted. One that computes is told to take it.
    pub fn follow(&mut self, keys: &[Key], least: usize, wants_snapshot: bool) -> bool {
        self.0.values_mut().any(|other| {
            let shares = |pages: usize| {
                keys.get(pages - 1).is_some_and(|key| other.keys.get(pages - 1) == Some(key))
            };
            if !shares(least.max(other.done + 1)) {
                return false;
            }
            let common = (least..).take_while(|&pages| shares(pages + 1)).count() + least;
            if other.purpose == Purpose::Compute {
                other.stops.extend(wants_snapshot.then_some(common));
                return true;
            }
            // A room's pages come all at once, and with a snapshot only at their end.
            let saves_half =
                2 * (common - other.done.max(least - 1)) >= other.keys.len() - other.done;
            if wants_snapshot { common == other.keys.len() } else { saves_half }
        })
    }
}

impl PendingPrefix {
    /// Notes that it has `pages`, and says whether it is to take a snapshot there.
    pub fn reach(&self, pages: usize) -> bool {
        let mut bookkeeping = self.cache.0.bookkeeping.lock();
        bookkeeping.pending.0.get_mut(&self.allocation_number).is_some_and(|own| {
            own.done = pages;
            own.stops.remove(&pages)
        })
    }

    /// The number of pages after which its next snapshot is due.
    pub fn next_stop(&self) -> Option<usize> {
        self.cache
            .0
            .bookkeeping
            .lock()
            .pending
            .0
            .get(&self.allocation_number)?
            .stops
            .first()
            .copied()
    }
}

impl Drop for PendingPrefix {
    fn drop(&mut self) {
        self.cache.0.bookkeeping.lock().pending.0.remove(&self.allocation_number);
    }
}
