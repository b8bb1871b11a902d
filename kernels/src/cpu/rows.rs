use memmap2::MmapMut;

use crate::{BackendError, memory::anonymous};

/// Activations, one f32 row for each token.
pub struct Rows {
    memory: MmapMut,
    width: usize,
    len: usize,
}

impl Rows {
    pub(super) fn new(capacity: usize, width: usize) -> Result<Self, BackendError> {
        let bytes = capacity.saturating_mul(width).saturating_mul(size_of::<f32>());
        Ok(Self { memory: anonymous(bytes)?, width, len: 0 })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn width(&self) -> usize {
        self.width
    }

    #[inline(always)]
    pub(super) fn values(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.memory)[..self.len * self.width]
    }

    #[inline(always)]
    pub(super) fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.width..][..self.width]
    }

    /// Sets the number of rows, and gives all their values to be written.
    pub(super) fn resize(&mut self, len: usize) -> &mut [f32] {
        self.len = len;
        &mut bytemuck::cast_slice_mut(&mut self.memory)[..len * self.width]
    }
}
