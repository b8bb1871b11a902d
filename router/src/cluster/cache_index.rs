//! What one worker has cached, as it has told the router.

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

/// Tags are hashes already.
#[derive(Default)]
struct IdentityHasher(u64);

impl CacheIndex {
    pub fn apply(&mut self, CacheChanges { replaces, added, removed }: CacheChanges) {
        if replaces {
            self.0.clear();
        }
        removed.iter().for_each(|tag| _ = self.0.remove(tag));
        self.0.extend(added.into_iter().take(MOST_TAGS - self.0.len()));
    }

    /// After how many of the pages of `keys` the worker could resume.
    pub fn resumable(&self, keys: &[Key], needs_snapshot: bool) -> usize {
        // Tiers give up a prefix from its end.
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
