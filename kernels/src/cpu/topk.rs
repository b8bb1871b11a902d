//! Top-k indices in host memory.

use memmap2::MmapMut;

use super::arena::{Allocation, Arena};
use crate::{BackendError, memory::anonymous};

/// Stands in place of a list's length if a score that it was chosen from was NaN.
const HAS_NAN: u32 = u32::MAX;

/// A list of ids for each token. Each is stored as its length, and then space for `width` ids.
pub struct TopkIndices {
    memory: Lists,
    width: usize,
}

enum Lists {
    Results(MmapMut),
    /// A checkpoint's table, which lies among the weights.
    Table(Allocation),
}

impl TopkIndices {
    pub(super) fn new(capacity: usize, width: usize) -> Result<Self, BackendError> {
        let bytes = capacity.saturating_mul(width + 1).saturating_mul(size_of::<u32>());
        Ok(Self { memory: Lists::Results(anonymous(bytes)?), width })
    }

    pub(super) fn table(
        ids: &[u32],
        width: usize,
        arena: &mut Arena,
    ) -> Result<Self, BackendError> {
        let table = arena.add(ids.len() / width * (width + 1) * size_of::<u32>(), |lists| {
            let lists = bytemuck::cast_slice_mut(lists).chunks_mut(width + 1);
            for (list, ids) in lists.zip(ids.chunks(width)) {
                fill(list, ids.iter().copied());
            }
        })?;
        Ok(Self { memory: Lists::Table(table), width })
    }

    pub(super) fn width(&self) -> usize {
        self.width
    }

    /// `None` if the list is marked as NaN.
    #[inline(always)]
    pub(super) fn list(&self, token: usize) -> Option<&[u32]> {
        let bytes = match &self.memory {
            Lists::Results(results) => results,
            Lists::Table(table) => table.bytes(),
        };
        let list: &[u32] = &bytemuck::cast_slice(bytes)[token * (self.width + 1)..];
        (list[0] != HAS_NAN).then(|| &list[1..][..list[0] as usize])
    }

    /// The first `count` lists as they are stored, each to be given to [`fill`] or [`mark_nan`].
    pub(super) fn lists(&mut self, count: usize) -> &mut [u32] {
        let Lists::Results(results) = &mut self.memory else { panic!("a table is constant") };
        &mut bytemuck::cast_slice_mut(results)[..count * (self.width + 1)]
    }
}

/// Stores `ids` in ascending order, so that the order in which they were found changes no bit.
pub fn fill(list: &mut [u32], ids: impl ExactSizeIterator<Item = u32>) -> &[u32] {
    list[0] = ids.len() as u32;
    let list = &mut list[1..][..ids.len()];
    list.iter_mut().zip(ids).for_each(|(to, id)| *to = id);
    list.sort_unstable();
    list
}

pub fn mark_nan(list: &mut [u32]) {
    list[0] = HAS_NAN;
}
