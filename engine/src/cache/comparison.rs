//! Compares the pages that two workers have of one prefix.
//!
//! Decode writes a reply's pages, and prefill computes them again in the next turn. Equal CRCs
//! vouch for both workers' weights, kernels and devices, which a transfer's checksum cannot.

use std::{sync::Arc, time::Duration};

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
    /// Throws the page and all that follow it out of every tier. It blocks for a while.
    pub fn forget(self) {
        let Self { page, cache, keys } = self;
        let later = keys.iter().enumerate().skip(page);
        let names = later.flat_map(|(at, &key)| [Name::page(key, at), Name::snapshot(key, at + 1)]);
        let names = Vec::from_iter(names);
        for name in &names {
            cache.0.bookkeeping.lock()[name.kind].forget(name);
        }
        cache.write_through(WRITE_PATIENCE);
        for name in &names {
            for tier in cache.0.tiers.all() {
                tier.remove(name);
            }
            cache.0.directory.explain(*name, Miss::Damaged);
        }
    }
}
