//! What kernels are given. The device's side of each struct has the same name, in `cuda/`.

use std::ops::Add;

use bytemuck::{Pod, Zeroable};

pub const NOWHERE: u32 = u32::MAX;

/// A place in a GPU's memory. The default is null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Address(pub u64);

impl Add<usize> for Address {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }
}

/// How a matrix is packed on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Format {
    F32,
    Bf16,
    Fp8,
    MxFp8,
    MxFp4,
    NvFp4,
}

/// How a matrix takes its activations, as `cuda/operands.cuh` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operand {
    Plain,
    Twofold,
    Scaled,
}

impl Operand {
    /// The bytes that one token's 64 inputs take in this form.
    pub fn step_bytes(self) -> usize {
        [128, 256, 80][self as usize]
    }
}

pub trait Argument {
    fn write(&self, to: &mut dyn FnMut(&[u8]));
}

/// Counts and widths are 32 bits wide. Kernels widen them before they multiply rows by widths.
impl Argument for usize {
    fn write(&self, to: &mut dyn FnMut(&[u8])) {
        assert!(u32::try_from(*self).is_ok());
        to(&(*self as u32).to_ne_bytes());
    }
}

impl Argument for Address {
    fn write(&self, to: &mut dyn FnMut(&[u8])) {
        to(&self.0.to_ne_bytes());
    }
}

impl<T: Pod, const N: usize> Argument for [T; N] {
    fn write(&self, to: &mut dyn FnMut(&[u8])) {
        to(bytemuck::cast_slice(self));
    }
}

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type,)*
        }

        impl Argument for $name {
            fn write(&self, to: &mut dyn FnMut(&[u8])) {
                to(bytemuck::bytes_of(self));
            }
        }
    )*};
}
pub(super) use structs;

structs! {
    Token { id: u32, position: u32, slot: u32, first_row: u32, end_row: u32, first_page: u32, draft_row: u32, first_held: u32 }
    Step { tokens: Address, pages: Address, sampled: Address }
    RowFormat { dtype: u32, width: u32, bf16_tail: u32, bytes: u32 }
    Paged { start: Address, page_bytes: u64, entries_per_page: u32, tokens_per_entry: u32, row: RowFormat }
    Slotted { start: Address, slot_bytes: u64 }
    Ring { place: Slotted, held: Address, tokens: u32, row_bytes: u32 }
    Draft { first_row: u32, first_draw: u32 }
    Matrix { codes: Address, scales: Address, outputs: u32, inputs: u32, overall: f32, format: u16, operand: u16 }
    Rows { start: Address, stride: u32, is_rounded: u32 }
    Operands { start: Address, row_bytes: u64 }
    Rotation { angles: Address, pairs: u32, first_channel: u32 }
    Parts { rows: Rows, ranks: u32, rows_per_rank: u32, count: u32, width: u32 }
    Streams { rows: Rows, count: u32, width: u32 }
    Projection { sums: Address, base: Address, scale: Address, slices: u32, mixes: u32, norm_eps: f32, eps: f32 }
    Compressor { values: Address, gates: Address, bias: Address, carry: Ring, group: u32, overlaps: u32, width: u32, unused: u32 }
    TopkIndices { lists: Address, width: u64 }
    Blocks { lists: TopkIndices, entries: u32, are_given: u32 }
    Noise { seed: u32, keep: u32, base: u32, scales: u32, first_row: u32, first_column: u32, transposed: u32, bits: u32 }
    Run { expert: u32, first_visit: u32, visits: u32 }
    Job {
        matrix: Matrix, up: Matrix, matrices: Address, ups: Address, first_steps: Address,
        runs: Address, sources: Address, inputs: [Operands; 3], out: Rows,
        slice_sums: Address, arrivals: Address, limit: f32, is_gated: u32, rows: u32,
        slices: u32, output_blocks: u32, row_blocks: u32, first_block: u32, unused: u32,
    }
    Attention {
        keys: Paged, values: Paged, topk: TopkIndices, window: Slotted, new_rows: Address,
        sinks: Address, queries: Rows, out: Rows, rotation: Rotation,
        parts: Address, arrivals: Address,
        window_tokens: u32, draft_tokens: u32, heads: u32, group: u32, scale: f32, query_eps: f32,
        first_row: u32, end_row: u32, block_tokens: u32, block_heads: u32,
    }
    Indexing {
        queries: Rows, rotation: Rotation, weights: Address, keys: Paged, scores: Address,
        stride: u32, heads: u32, wanted: u32, first_row: u32, end_row: u32,
        tokens: u32, entries: u32, unused: u32,
    }
}

impl From<crate::RowFormat> for RowFormat {
    fn from(row: crate::RowFormat) -> Self {
        let [dtype, width, bf16_tail, bytes] =
            [row.dtype as usize, row.width, row.bf16_tail, row.bytes()].map(|n| n as u32);
        Self { dtype, width, bf16_tail, bytes }
    }
}

impl Paged {
    pub fn new(cache: Address, paged: crate::Paged) -> Self {
        Self {
            start: cache + paged.offset,
            page_bytes: paged.page_bytes as u64,
            entries_per_page: paged.entries_per_page as u32,
            tokens_per_entry: paged.tokens_per_entry as u32,
            row: paged.row.into(),
        }
    }
}

impl Slotted {
    pub fn new(cache: Address, place: crate::Slotted) -> Self {
        Self { start: cache + place.offset, slot_bytes: place.slot_bytes as u64 }
    }
}
