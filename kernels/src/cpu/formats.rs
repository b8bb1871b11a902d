//! How each encoding lies in a panel, and how it is widened in registers.

use std::ops::Range;

use super::simd::{Simd, first};
use crate::{Weights, weights::is_e4m3_nan};

pub const PANEL: usize = 32;
pub const HALF_PANEL: usize = PANEL / 2;
/// [`Simd::e4m3_pairs`] gives values that are too small by this factor, which the scales make up.
const E4M3_SHORTFALL: f32 = 256.0;

/// How one input's 32 weights are laid out in a panel.
pub trait Format {
    const BYTES: usize;
    /// The bytes of 32 scales, which go before each run of inputs that share them.
    const SCALE_BYTES: usize = 0;

    /// Four-bit codes go to their `nibbles`, which depend on the instruction set.
    fn pack(bits: [u32; PANEL], nibbles: &[usize; PANEL], to: &mut [u8]);

    /// The weights of outputs `lane..` and of outputs `16 + lane..`.
    fn unpack<S: Simd>(simd: S, packed: &[u8], lane: usize) -> [S::F32s; 2];

    /// Packs the scales of `inputs` for one output of a panel.
    fn pack_scale(_: &Weights<'_>, _output: usize, _inputs: Range<usize>, _to: &mut [u8]) {}

    /// What [`unpack`](Self::unpack)'s values must be multiplied by.
    #[inline(always)]
    fn scales<S: Simd>(simd: S, _packed: &[u8], _lane: usize, _overall: f32) -> [S::F32s; 2] {
        [simd.splat(1.0); 2]
    }
}

pub struct F32;

impl Format for F32 {
    const BYTES: usize = 4 * PANEL;

    fn pack(bits: [u32; PANEL], _: &[usize; PANEL], to: &mut [u8]) {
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

    fn pack(bits: [u32; PANEL], _: &[usize; PANEL], to: &mut [u8]) {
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

    fn pack(bits: [u32; PANEL], _: &[usize; PANEL], to: &mut [u8]) {
        let words: [u32; HALF_PANEL] =
            std::array::from_fn(|j| bits[j] | bits[HALF_PANEL + j] << 16);
        to.copy_from_slice(bytemuck::bytes_of(&words));
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, packed: &[u8], lane: usize) -> [S::F32s; 2] {
        simd.bf16_pairs(&packed[4 * lane..])
    }
}

/// An output's place in an order in which outputs `j` and `16 + j` are neighbours.
fn paired(output: usize) -> usize {
    output % HALF_PANEL * 2 + output / HALF_PANEL
}

/// Scales are kept as f32, since there are few of them.
pub struct Fp8;

impl Format for Fp8 {
    const BYTES: usize = PANEL;
    const SCALE_BYTES: usize = 4 * PANEL;

    fn pack(bits: [u32; PANEL], _: &[usize; PANEL], to: &mut [u8]) {
        (0..PANEL).for_each(|j| to[paired(j)] = bits[j] as u8);
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, packed: &[u8], lane: usize) -> [S::F32s; 2] {
        simd.e4m3_pairs(&packed[2 * lane..])
    }

    fn pack_scale(weights: &Weights<'_>, output: usize, mut inputs: Range<usize>, to: &mut [u8]) {
        let scale = weights.scale(output, inputs.start) * E4M3_SHORTFALL;
        // The kernels widen a NaN as a number, so the scale becomes NaN in its place.
        let has_nan = inputs.any(|input| is_e4m3_nan(weights.bits(output, input) as u8));
        to.as_chunks_mut().0[output % PANEL] = if has_nan { f32::NAN } else { scale }.to_ne_bytes();
    }

    #[inline(always)]
    fn scales<S: Simd>(simd: S, packed: &[u8], lane: usize, _: f32) -> [S::F32s; 2] {
        F32::unpack(simd, packed, lane)
    }
}

/// Scales are kept as the checkpoint's bytes, and widened in registers.
pub struct Fp4<const E4M3_SCALES: bool>;
pub type MxFp4 = Fp4<false>;
pub type NvFp4 = Fp4<true>;

impl<const E4M3_SCALES: bool> Format for Fp4<E4M3_SCALES> {
    const BYTES: usize = HALF_PANEL;
    const SCALE_BYTES: usize = PANEL;

    fn pack(bits: [u32; PANEL], nibbles: &[usize; PANEL], to: &mut [u8]) {
        let mut codes = [0; PANEL];
        (0..PANEL).for_each(|j| codes[nibbles[j]] = bits[j] as u8);
        to.iter_mut().zip(codes.as_chunks().0).for_each(|(to, [low, high])| *to = low | high << 4);
    }

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, packed: &[u8], lane: usize) -> [S::F32s; 2] {
        simd.e2m1_pairs(packed, lane)
    }

    fn pack_scale(weights: &Weights<'_>, output: usize, inputs: Range<usize>, to: &mut [u8]) {
        let at = if E4M3_SCALES { paired(output % PANEL) } else { output % PANEL };
        to[at] = weights.scale_bits(output, inputs.start) as u8;
    }

    #[inline(always)]
    fn scales<S: Simd>(simd: S, packed: &[u8], lane: usize, overall: f32) -> [S::F32s; 2] {
        if !E4M3_SCALES {
            return [simd.e8m0s(&packed[lane..]), simd.e8m0s(&packed[HALF_PANEL + lane..])];
        }
        let overall = simd.splat(overall * E4M3_SHORTFALL);
        let [low, high] = simd.e4m3_pairs(&packed[2 * lane..]);
        [simd.mul(low, overall), simd.mul(high, overall)]
    }
}

/// Runs `$body` with `$name` as the [`Format`] of `$encoding`.
macro_rules! with_format {
    ($encoding:expr, |$name:ident| $body:expr) => {
        with_format!(@each $encoding, $name, $body, F32 F16 Bf16 Fp8 MxFp4 NvFp4)
    };
    (@each $encoding:expr, $name:ident, $body:expr, $($format:ident)*) => {
        match $encoding {
            $($crate::Encoding::$format => {
                type $name = $crate::cpu::formats::$format;
                $body
            })*
        }
    };
}
pub(super) use with_format;
