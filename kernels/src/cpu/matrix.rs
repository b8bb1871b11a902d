//! Weights packed in panels.
//!
//! A panel holds 32 outputs, input by input, so a product reads it front to back and keeps one
//! running sum for each output. No sum is ever split across lanes, tiles or threads.

use memmap2::{Advice, MmapMut};

use super::{
    simd::{Simd, first},
    threads::Threads,
};
use crate::{BackendError, Encoding, Weights, memory::anonymous};

pub const PANEL: usize = 32;
pub const HALF_PANEL: usize = PANEL / 2;

/// How one input's 32 weights are laid out in a panel.
pub trait Format {
    const BYTES: usize;

    fn pack(bits: [u32; PANEL], to: &mut [u8]);

    /// The weights of outputs `lane..` and of outputs `16 + lane..`.
    fn unpack<S: Simd>(simd: S, packed: &[u8], lane: usize) -> [S::F32s; 2];
}

pub struct F32;

impl Format for F32 {
    const BYTES: usize = 4 * PANEL;

    fn pack(bits: [u32; PANEL], to: &mut [u8]) {
        to.copy_from_slice(bytemuck::bytes_of(&bits));
    }

    #[inline(always)]
    fn unpack<S: Simd>(_: S, packed: &[u8], lane: usize) -> [S::F32s; 2] {
        [first(&packed[4 * lane..]), first(&packed[4 * (HALF_PANEL + lane)..])]
    }
}

pub struct F16;

impl Format for F16 {
    const BYTES: usize = 2 * PANEL;

    fn pack(bits: [u32; PANEL], to: &mut [u8]) {
        to.copy_from_slice(bytemuck::bytes_of(&bits.map(|bits| bits as u16)));
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, packed: &[u8], lane: usize) -> [S::F32s; 2] {
        [simd.f16s(&packed[2 * lane..]), simd.f16s(&packed[2 * (HALF_PANEL + lane)..])]
    }
}

/// Outputs `j` and `16 + j` share a word, so a shift and a mask widen them.
pub struct Bf16;

impl Format for Bf16 {
    const BYTES: usize = 2 * PANEL;

    fn pack(bits: [u32; PANEL], to: &mut [u8]) {
        let words: [u32; HALF_PANEL] =
            std::array::from_fn(|j| bits[j] | bits[HALF_PANEL + j] << 16);
        to.copy_from_slice(bytemuck::bytes_of(&words));
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, packed: &[u8], lane: usize) -> [S::F32s; 2] {
        simd.bf16_pairs(&packed[4 * lane..])
    }
}

/// Runs `$body` with `$name` as the [`Format`] of `$encoding`.
macro_rules! with_format {
    ($encoding:expr, |$name:ident| $body:expr) => {
        with_format!(@each $encoding, $name, $body, F32 F16 Bf16)
    };
    (@each $encoding:expr, $name:ident, $body:expr, $($format:ident)*) => {
        match $encoding {
            $($crate::Encoding::$format => {
                type $name = $crate::cpu::matrix::$format;
                $body
            })*
        }
    };
}
pub(super) use with_format;

pub struct Matrix {
    pub(super) outputs: usize,
    pub(super) inputs: usize,
    pub(super) encoding: Encoding,
    panel_bytes: usize,
    panels: MmapMut,
}

impl Matrix {
    pub(super) fn pack(weights: &Weights<'_>, threads: &mut Threads) -> Result<Self, BackendError> {
        let &Weights { outputs, inputs, encoding, .. } = weights;
        let panel_bytes = inputs * with_format!(encoding, |F| F::BYTES);
        let mut panels = anonymous(outputs.div_ceil(PANEL) * panel_bytes)?;
        // Only a hint: without huge pages the weights stream a little more slowly.
        let _ = panels.advise(Advice::HugePage);
        threads.for_chunks(&mut panels, panel_bytes, 1, |panel, to, _| {
            with_format!(encoding, |F| pack_panel::<F>(weights, panel * PANEL, to));
        });
        Ok(Self { outputs, inputs, encoding, panel_bytes, panels })
    }

    pub(super) fn panels(&self) -> usize {
        self.outputs.div_ceil(PANEL)
    }

    #[inline(always)]
    pub(super) fn panel(&self, panel: usize) -> &[u8] {
        &self.panels[panel * self.panel_bytes..][..self.panel_bytes]
    }

    /// Unpacks one output's weights, so that a tied embedding needs no copy of its own.
    #[inline(always)]
    pub(super) fn read_output<S: Simd>(&self, simd: S, output: usize, to: &mut [f32]) {
        let (half, lane) = (output % PANEL / HALF_PANEL, output % HALF_PANEL);
        let (first_lane, mut lanes) = (lane - lane % S::LANES, [0.0; HALF_PANEL]);
        with_format!(self.encoding, |F| {
            for (packed, to) in self.panel(output / PANEL).chunks_exact(F::BYTES).zip(to) {
                simd.store(F::unpack(simd, packed, first_lane)[half], &mut lanes);
                *to = lanes[lane - first_lane];
            }
        });
    }
}

fn pack_panel<F: Format>(weights: &Weights<'_>, first_output: usize, to: &mut [u8]) {
    for (input, to) in to.chunks_exact_mut(F::BYTES).enumerate() {
        let mut bits = [0; PANEL];
        for (bits, output) in bits.iter_mut().zip(first_output..weights.outputs) {
            *bits = weights.bits(output, input);
        }
        F::pack(bits, to);
    }
}
