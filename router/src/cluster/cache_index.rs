//! The router's index of the prefixes that one worker has cached, kept from the worker's reports.

use std::{
    collections::HashSet,
    hash::{BuildHasherDefault, Hasher},
};

use baton_prefix::Key;
use baton_proto::CacheChanges;

/// Beyond this many, a worker's further pages go unnoticed.
const MOST_TAGS: usize = 1 << 23;

#[derive(Default)]
pub struct CacheIndex(HashSet<u64, BuildHasherDefault<IdentityHasher>>);

/// Uses a tag as its own hash, since tags are cut from BLAKE3 hashes.
#[derive(Default)]
struct IdentityHasher(u64);

impl CacheIndex {
    pub fn apply(&mut self, CacheChanges { replaces, added, removed }: CacheChanges) {
        if replaces {
            self.0.clear();
        }
        for tag in &removed {
            self.0.remove(tag);
        }
        self.0.extend(added.into_iter().take(MOST_TAGS - self.0.len()));
    }

    /// The length in pages of the longest prefix of `keys` from which the worker could resume.
    pub fn resumable(&self, keys: &[Key], needs_snapshot: bool) -> usize {
        // Caches evict a prefix from its end, so the pages that remain are contiguous and can be
        // bisected.
        let matched = keys.partition_point(|key| self.0.contains(&key.page_tag()));
        let is_stop = |key: &Key| !needs_snapshot || self.0.contains(&key.snapshot_tag());
        keys[..matched].iter().rposition(is_stop).map_or(0, |last| last + 1)
    }
}

impl Hasher for IdentityHasher {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |hash, &byte| hash.rotate_left(8) ^ u64::from(byte));
    }

    fn write_u64(&mut self, tag: u64) {
        self.0 = tag;
    }
}
