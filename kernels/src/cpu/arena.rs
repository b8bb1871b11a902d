//! Keeps weights end to end, so that small matrices too lie in huge pages.

use std::{ops::Range, sync::Arc};

use crate::{BackendError, HostMemory};

/// What is left over of one is never touched, and so costs nothing.
const SLAB_BYTES: usize = 256 << 20;
const CACHE_LINE: usize = 64;

#[derive(Default)]
pub struct Arena(Option<Stretch>);

/// Bytes that nothing else names. A slab goes when all of its stretches have.
pub struct Stretch {
    slab: Arc<HostMemory>,
    bytes: Range<usize>,
}

impl Arena {
    /// `fill` is given zeros.
    pub fn add(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Stretch, BackendError> {
        let room = len.next_multiple_of(CACHE_LINE);
        let free = match self.0.take().filter(|free| free.bytes.len() >= room) {
            Some(free) => free,
            None => {
                let size = room.max(SLAB_BYTES);
                Stretch { slab: HostMemory::in_huge_pages(size)?.into(), bytes: 0..size }
            }
        };
        let Stretch { slab, bytes: Range { start, end } } = free;
        slab.write(start..start + len, fill);
        self.0 = Some(Stretch { slab: slab.clone(), bytes: start + room..end });
        Ok(Stretch { slab, bytes: start..start + len })
    }
}

impl Stretch {
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        self.slab.read(self.bytes.clone())
    }
}
