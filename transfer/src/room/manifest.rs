//! Sums over a room's list of parts.

use std::collections::BTreeMap;

use super::message::Entry;
use crate::audit::{Checksum, Contents, PoolContents};

/// Covers which parts there are and their order, as well as their bytes.
pub fn checksum<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for entry in entries {
        for word in [entry.pool.into(), entry.page.into(), entry.bytes, entry.checksum.into()] {
            hasher.update(&u64::to_le_bytes(word));
        }
    }
    hasher.finalize()
}

pub fn contents(manifest: &[Entry], pool_names: &[String]) -> Contents {
    let mut by_pool = BTreeMap::<u32, Vec<&Entry>>::new();
    for entry in manifest {
        by_pool.entry(entry.pool).or_default().push(entry);
    }
    let pools = by_pool.into_iter().map(|(pool, entries)| PoolContents {
        name: pool_name(pool_names, pool),
        pages: entries.len(),
        bytes: entries.iter().map(|entry| entry.bytes).sum(),
        checksum: Checksum(checksum(entries)),
    });
    Contents { checksum: Checksum(checksum(manifest)), pools: pools.collect() }
}

pub fn pool_name(names: &[String], pool: u32) -> String {
    names.get(pool as usize).cloned().unwrap_or_else(|| pool.to_string())
}
