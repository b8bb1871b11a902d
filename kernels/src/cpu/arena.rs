//! Keeps weights end to end, so that small matrices too lie in huge pages.

use std::{ops::Range, sync::Arc};

use crate::{BackendError, HostMemory};

/// The unused end of a slab is never touched, and so takes no memory.
const SLAB_BYTES: usize = 256 << 20;
const CACHE_LINE: usize = 64;

#[derive(Default)]
pub struct Arena(Option<Allocation>);

/// A range of a slab that has one owner. The slab is freed with its last allocation.
pub struct Allocation {
    slab: Arc<HostMemory>,
    bytes: Range<usize>,
}

impl Arena {
    /// Allocates `len` zeroed bytes, and has `fill` write them.
    pub fn add(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Allocation, BackendError> {
        let padded = len.next_multiple_of(CACHE_LINE);
        let free = match self.0.take().filter(|free| free.bytes.len() >= padded) {
            Some(free) => free,
            None => {
                let size = padded.max(SLAB_BYTES);
                Allocation { slab: HostMemory::in_huge_pages(size)?.into(), bytes: 0..size }
            }
        };
        let Allocation { slab, bytes: Range { start, end } } = free;
        slab.write(start..start + len, fill);
        self.0 = Some(Allocation { slab: slab.clone(), bytes: start + padded..end });
        Ok(Allocation { slab, bytes: start..start + len })
    }
}

impl Allocation {
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        self.slab.read(self.bytes.clone())
    }
}
