//! Compares the pages that two workers have of one prefix.
//!
//! Decode writes a reply's pages, and prefill computes them again in the next turn. Equal CRCs
//! vouch for both workers' weights, kernels and devices, which a transfer's checksum cannot.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use baton_prefix::Key;

use super::{BlockTable, KvCache, Miss, Name, Reserved, Sealed, Verified, layout::Kind};

/// How long the copies that are on their way to the lower tiers are waited for.
const WRITE_PATIENCE: Duration = Duration::from_secs(5);

/// A page that two workers have with different CRCs. Either may be wrong, and so may all that
/// either has computed after it.
#[must_use]
pub struct Dispute {
    pub page: usize,
    cache: KvCache,
    keys: Arc<[Key]>,
}

impl Sealed {
    /// One CRC for all its parts.
    fn checksum(&self) -> u32 {
        crc32fast::hash(&Vec::from_iter(self.checksums.iter().flat_map(|own| own.to_le_bytes())))
    }
}

impl Reserved {
    /// A CRC for each page of the cached prefix.
    pub fn prefix_checksums(&self) -> Vec<u32> {
        self.prefix.iter().map(Sealed::checksum).collect()
    }
}

impl BlockTable {
    /// The first of the prompt's pages that is not as in a peer's
    /// [checksums](Reserved::prefix_checksums).
    pub fn compare(&self, theirs: &[u32]) -> Option<Dispute> {
        let mut pairs = self.sealed().iter().zip(theirs);
        let page = pairs.position(|(own, &theirs)| own.checksum() != theirs)?;
        Some(Dispute { page, cache: self.cache().clone(), keys: self.prompt_keys() })
    }
}

impl Verified {
    /// The sender has the cached prefix with the same CRCs. Gives the number of its pages that this
    /// worker computed itself, and that no peer had vouched for.
    pub fn confirm_prefix(&self) -> usize {
        let Reserved { prefix, state, .. } = &self.pages;
        let allocator = &mut state.cache.0.bookkeeping.lock()[Kind::Page];
        prefix.iter().filter(|page| allocator.confirm(page.block.id)).count()
    }

    /// The sender has that page of the cached prefix with another CRC.
    pub fn dispute(self, page: usize) -> Dispute {
        Dispute { page, cache: self.pages.state.cache.clone(), keys: self.pages.need.keys.clone() }
    }
}

impl Dispute {
    /// Throws the page and all that follow it out of every rank and tier. It may block for a while.
    pub fn forget(self) {
        let Self { page, cache, keys } = self;
        let later = keys.iter().enumerate().skip(page);
        let names = later.flat_map(|(at, &key)| [Name::page(key, at), Name::snapshot(key, at + 1)]);
        let names = Vec::from_iter(names);
        let ranks = Vec::from_iter(cache.0.tiers.caches.lock().iter().filter_map(Weak::upgrade));
        for name in &names {
            for rank in &ranks {
                rank.bookkeeping.lock()[name.kind].forget(name);
            }
        }
        if !cache.write_through(WRITE_PATIENCE) {
            cache.0.tiers.distrust_backlog();
        }
        for name in &names {
            for tier in cache.0.tiers.all() {
                tier.remove(name);
            }
            cache.0.directory.explain(*name, Miss::Damaged);
        }
    }
}

#[cfg(test)]
mod tests {
    use baton_kernels::{HostMemory, Replicas};

    use super::*;
    use crate::{
        Extent, Host, Layout, Tiers,
        cache::{AllocationRequest, Lookup, Purpose},
    };

    /// The copier and the writer run only after the dispute, as they would behind a slow disk.
    #[test]
    fn a_disputed_page_leaves_every_rank_and_is_not_written_late() {
        let layout = Layout::tiny(8, 2).unwrap();
        let memory = || Replicas::single(Arc::new(HostMemory::private(layout.bytes()).unwrap()));
        let tiers = Tiers::default().with_host(Host::default(), 1 << 20);
        let tiers = tiers.with_disk(Host::default(), 1 << 20);
        let (first, copier, writer) = KvCache::new(layout.clone(), memory(), 0, tiers, drop);
        let root = Key([0; 32]);
        let keys: Arc<[Key]> = root.chain(&[7; 8], layout.page_tokens()).into();
        let need = AllocationRequest {
            root,
            keys: keys.clone(),
            tokens: 8,
            purpose: Purpose::Receive,
            is_background: false,
        };
        let ranks = [first.sibling(memory()), first];
        for rank in &ranks {
            let pages = rank.allocate(&need, 0, Lookup::Device).ok().unwrap().load().unwrap();
            let ranges = Extent::ranges(pages.extents());
            let checksums = rank.memory().verify(&ranges, &vec![0; ranges.len()]);
            drop(BlockTable::from(pages.expose().check(&checksums).pages.ok().unwrap()));
        }
        let cached = || ranks.each_ref().map(|rank| rank.cached_tokens(&need));
        assert_eq!(cached(), [8, 8]);
        Dispute { page: 0, cache: ranks[1].clone(), keys }.forget();
        while copier.turn(false) || writer.turn(false) {}
        assert_eq!(cached(), [0, 0]);
    }
}
