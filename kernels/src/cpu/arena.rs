//! Keeps weights end to end, so that small matrices too lie in huge pages, and all can be checked.

use std::{
    ops::{Deref, Range},
    sync::{Arc, Weak},
};

use crate::{BackendError, HostMemory, backend::stretches};

/// The unused end of a slab is never touched, and so takes no memory.
const SLAB_BYTES: usize = 256 << 20;
const CACHE_LINE: usize = 64;

#[derive(Default)]
pub struct Arena {
    free: Option<Allocation>,
    /// The slabs before that of `free`, with the bytes that are used of each.
    full: Vec<(Weak<HostMemory>, usize)>,
}

/// A range of a slab that has one owner. The slab is freed with its last allocation.
pub struct Allocation {
    slab: Arc<HostMemory>,
    bytes: Range<usize>,
}

pub struct Vector(Allocation);

impl Arena {
    /// Allocates `len` zeroed bytes, and has `fill` write them.
    pub fn add(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Allocation, BackendError> {
        let padded = len.next_multiple_of(CACHE_LINE);
        let too_small = self.free.take_if(|free| free.bytes.len() < padded);
        self.full.extend(too_small.as_ref().map(Allocation::used_before));
        let free = match self.free.take() {
            Some(free) => free,
            None => {
                let size = padded.max(SLAB_BYTES);
                Allocation { slab: HostMemory::in_huge_pages(size)?.into(), bytes: 0..size }
            }
        };
        let Allocation { slab, bytes: Range { start, end } } = free;
        slab.write(start..start + len, fill);
        self.free = Some(Allocation { slab: slab.clone(), bytes: start + padded..end });
        Ok(Allocation { slab, bytes: start..start + len })
    }

    pub fn vector(&mut self, values: &[f32]) -> Result<Vector, BackendError> {
        let bytes = bytemuck::cast_slice(values);
        self.add(bytes.len(), |to| to.copy_from_slice(bytes)).map(Vector)
    }

    pub fn checksums(&self) -> Vec<u32> {
        let slabs =
            self.full.iter().cloned().chain(self.free.as_ref().map(Allocation::used_before));
        let of_slab = |(slab, used): (Weak<HostMemory>, usize)| {
            Some(slab.upgrade()?.checksums_unlocked(&Vec::from_iter(stretches(0..used))))
        };
        slabs.filter_map(of_slab).flatten().collect()
    }
}

impl Allocation {
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        self.slab.read(self.bytes.clone())
    }

    fn used_before(&self) -> (Weak<HostMemory>, usize) {
        (Arc::downgrade(&self.slab), self.bytes.start)
    }
}

impl Deref for Vector {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(self.0.bytes())
    }
}
