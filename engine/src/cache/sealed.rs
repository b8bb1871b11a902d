//! Blocks that will never change again, with their CRCs.

use std::sync::Arc;

use super::{
    Extent, KvCache, Name,
    kv_cache::{Block, Bookkeeping},
};

/// A page, a snapshot or a request's last state, with the CRCs of its parts. Clones share it.
#[derive(Clone)]
pub struct Sealed {
    pub(super) block: Arc<Block>,
    pub(super) checksums: Arc<[u32]>,
}

impl Sealed {
    /// Takes the CRCs of its parts from the step that filled it, or from wherever it was sealed.
    /// Computing them afresh after a move would bless any damage.
    pub(super) fn with(block: Block, checksums: &mut impl Iterator<Item = u32>) -> Self {
        let checksums = checksums.take(block.extents().count()).collect();
        Self { block: block.into(), checksums }
    }

    /// Holds the cached block of that name, whose bytes may have been damaged since it was sealed.
    pub(super) fn unverified(
        cache: &KvCache,
        bookkeeping: &mut Bookkeeping,
        name: Name,
        allocation_number: u64,
    ) -> Option<Self> {
        let (id, checksums) = bookkeeping[name.kind].hold(&name, allocation_number)?;
        let block = Block { cache: cache.clone(), kind: name.kind, id, ordinal: name.ordinal };
        Some(Self { block: block.into(), checksums })
    }

    /// Lets later requests find it, here and in the lower tiers.
    pub(super) fn publish(&self, name: Name, allocation_number: u64) {
        let Block { cache, kind, id, .. } = &*self.block;
        cache.0.bookkeeping.lock()[*kind].keep(
            *id,
            name,
            self.checksums.clone(),
            allocation_number,
        );
        cache.offer(name, self, allocation_number);
    }

    /// Puts the bytes where the data plane reads them.
    pub fn export(all: &[Self]) {
        if let Some(first) = all.first() {
            let extents = all.iter().flat_map(|sealed| sealed.block.extents());
            first.block.cache.memory().export(&Extent::ranges(extents));
        }
    }

    /// Where the parts' bytes count from, in the data plane's memory.
    pub fn data_plane_start(&self) -> usize {
        self.block.cache.memory().data_plane_start()
    }

    /// Each part, with the CRC that it had when it was sealed.
    pub fn parts(&self) -> impl Iterator<Item = (Extent, u32)> {
        self.block.extents().zip(self.checksums.iter().copied())
    }
}
