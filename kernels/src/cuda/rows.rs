//! The buffers that have a row for each token of a step.

use std::ops::Deref;

use half::bf16;

use super::{
    arguments::{self, Address},
    pending::Access,
    stream::Buffer,
};

/// Activations.
pub struct Rows {
    pub(super) memory: Buffer,
    pub(super) view: View,
}

/// Rows in any memory. They are f32, or bf16 if rounded, and then each begins at a multiple of 16
/// bytes.
#[derive(Clone, Copy)]
pub struct View {
    pub(super) start: Address,
    pub(super) len: usize,
    pub(super) width: usize,
    pub(super) is_rounded: bool,
}

pub struct TopkIndices {
    pub(super) memory: Buffer,
    pub(super) width: usize,
}

impl Deref for Rows {
    type Target = View;

    fn deref(&self) -> &View {
        &self.view
    }
}

impl Rows {
    /// Sets the number of rows.
    pub(super) fn resize(&mut self, len: usize) -> View {
        self.view.len = len;
        assert!(self.bytes() <= self.memory.bytes);
        self.view
    }
}

impl View {
    /// It has no place yet.
    pub(super) fn new(len: usize, width: usize, is_rounded: bool) -> Self {
        Self { start: Address::default(), len, width, is_rounded }
    }

    pub(super) fn at(self, start: Address) -> Self {
        Self { start, ..self }
    }

    fn stride(self) -> usize {
        if self.is_rounded { self.width.next_multiple_of(8) } else { self.width }
    }

    fn channel_bytes(self) -> usize {
        if self.is_rounded { 2 } else { 4 }
    }

    pub(super) fn pitch(self) -> usize {
        self.stride() * self.channel_bytes()
    }

    pub(super) fn bytes(self) -> usize {
        self.len * self.pitch()
    }

    pub(super) fn place(self) -> arguments::Rows {
        self.from(0)
    }

    /// The rows from that channel on.
    pub(super) fn from(self, channel: usize) -> arguments::Rows {
        arguments::Rows {
            start: self.start + channel * self.channel_bytes(),
            stride: self.stride() as u32,
            is_rounded: self.is_rounded.into(),
        }
    }

    /// For a kernel that takes only f32.
    pub(super) fn floats(self) -> Address {
        assert!(!self.is_rounded);
        self.start
    }

    pub(super) fn read(self) -> Access {
        Access::to_rows(self.start, self.len, self.pitch())
    }

    pub(super) fn written(self) -> Access {
        self.read().written()
    }

    pub(super) fn encode(self, values: &[f32]) -> Vec<u8> {
        if !self.is_rounded {
            return bytemuck::cast_slice(values).into();
        }
        let padded = |row: &[f32]| {
            Vec::from_iter((0..self.stride()).map(|at| row.get(at).copied().unwrap_or(0.0)))
        };
        values
            .chunks(self.width)
            .flat_map(padded)
            .flat_map(|value| bf16::from_f32(value).to_le_bytes())
            .collect()
    }

    pub(super) fn decode(self, bytes: &[u8]) -> Vec<f32> {
        if !self.is_rounded {
            return bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        }
        let channels = bytes.chunks(self.pitch()).flat_map(|row| &row.as_chunks().0[..self.width]);
        channels.map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect()
    }
}

impl TopkIndices {
    pub(super) fn place(&self) -> arguments::TopkIndices {
        arguments::TopkIndices { lists: self.memory.start, width: self.width as u64 }
    }

    pub(super) fn read(&self, rows: usize) -> Access {
        Access::to_rows(self.memory.start, rows, 4 * (self.width + 1))
    }
}
