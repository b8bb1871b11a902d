//! Packs weights as `cuda/weights.cuh` says.

use std::thread;

use super::arguments::Format;
use crate::{Encoding, ScaleEncoding, Weights, weights::is_e4m3_nan};

pub const TILE: usize = 16;
pub const STEP: usize = 64;
const RUN: usize = 8;
/// Fewer steps than this are not worth a thread.
const STEPS_PER_THREAD: usize = 256;
/// By so much is a bf16's exponent more biased than an E4M3's.
const E4M3_TO_BF16_BIAS: u32 = 120;
const BF16_NAN: u16 = 0x7FC0;

impl Format {
    /// Weights whose scales do not line up with tiles and steps are widened, as F16 weights are.
    /// The scales are judged as they are stored, so every layout's cut has the same format.
    pub(super) fn of(weights: &Weights<'_>, block_scaled: bool) -> Self {
        let has_blocks_of = |inputs: usize| {
            weights.scale_runs().is_some_and(|run| run[0] % TILE == 0 && run[1] % inputs == 0)
        };
        let fits_bf16 = |[code]: [u8; 1]| u32::from(code) + E4M3_TO_BF16_BIAS < 255;
        let is_one_power = |[code, next]: [u8; 2]| code == next && code & 0x87 == 0 && code > 0;
        match (weights.encoding, weights.inputs_per_scale()) {
            (Encoding::Bf16, _) => Self::Bf16,
            (Encoding::Fp8, _)
                if has_blocks_of(32) && weights.all_scales(ScaleEncoding::E8M0, fits_bf16) =>
            {
                Self::MxFp8
            }
            (Encoding::Fp8, _) if has_blocks_of(STEP) => Self::Fp8,
            (Encoding::MxFp4, 32) => Self::MxFp4,
            // NVFP4 that was made from MXFP4 goes back to it, which takes FP8 activations.
            (Encoding::NvFp4, 16)
                if block_scaled
                    && weights.stored_at(0, 0).1.is_multiple_of(32)
                    && !weights.is_transposed()
                    && weights.all_scales(ScaleEncoding::E4M3, is_one_power) =>
            {
                Self::MxFp4
            }
            (Encoding::NvFp4, 16) => Self::NvFp4,
            _ => Self::F32,
        }
    }

    pub(super) fn bits(self) -> usize {
        [32, 16, 8, 8, 4, 4][self as usize]
    }

    pub(super) fn code_bytes_per_step(self) -> usize {
        TILE * STEP * self.bits() / 8
    }

    pub(super) fn scale_bytes_per_step(self) -> usize {
        [0, 0, 4, 4, 2 * TILE, 4 * TILE][self as usize]
    }
}

/// The multiplier of a whole FP4 matrix. It is NaN if a block's scale is beyond what the kernels can widen, 2^33.
pub fn overall_scale(weights: &Weights<'_>) -> f32 {
    let fits = |[code]: [u8; 1]| code <= 127 + 33;
    let is_beyond =
        weights.encoding == Encoding::MxFp4 && !weights.all_scales(ScaleEncoding::E8M0, fits);
    if is_beyond { f32::NAN } else { weights.overall_scale() }
}

pub fn mxfp8_factor(weights: &Weights<'_>, output: usize, input: usize) -> u16 {
    ((weights.scale_bits(output, input) + E4M3_TO_BF16_BIAS) << 7) as u16
}

pub fn fp4_scale(weights: &Weights<'_>, format: Format, output: usize, input: usize) -> u8 {
    let bits = weights.scale_bits(output, input);
    let is_converted = format == Format::MxFp4 && weights.encoding == Encoding::NvFp4;
    (if is_converted { (bits >> 3) + E4M3_TO_BF16_BIAS } else { bits }) as u8
}

/// The bytes of a packed matrix: all its codes, and then all its scales.
pub fn pack(weights: &Weights<'_>, format: Format, threads: usize) -> Vec<u8> {
    let steps_per_tile = weights.inputs().div_ceil(STEP);
    let steps = weights.outputs().div_ceil(TILE) * steps_per_tile;
    let code_bytes = format.code_bytes_per_step();
    let scale_bytes = format.scale_bytes_per_step();
    let pack_steps = |first: usize, codes: &mut [u8], scales: &mut [u8]| {
        for (nth, codes) in codes.chunks_mut(code_bytes).enumerate() {
            let step = first + nth;
            let corner = [step / steps_per_tile * TILE, step % steps_per_tile * STEP];
            pack_codes(weights, format, corner, codes);
            let scales = &mut scales[nth * scale_bytes..][..scale_bytes];
            pack_scales(weights, format, corner, codes, scales);
        }
    };

    let mut bytes = vec![0u8; steps * (code_bytes + scale_bytes)];
    let (codes, mut scales) = bytes.split_at_mut(steps * code_bytes);
    let share = steps.div_ceil(threads).max(STEPS_PER_THREAD);
    thread::scope(|scope| {
        for (first, codes) in (0..).step_by(share).zip(codes.chunks_mut(share * code_bytes)) {
            let own_scales = scales.split_off_mut(..codes.len() / code_bytes * scale_bytes);
            let own_scales = own_scales.unwrap_or_default();
            if first + share < steps {
                scope.spawn(move || pack_steps(first, codes, own_scales));
            } else {
                pack_steps(first, codes, own_scales);
            }
        }
    });
    bytes
}

fn pack_codes(
    weights: &Weights<'_>,
    format: Format,
    [first_output, first_input]: [usize; 2],
    to: &mut [u8],
) {
    // A run of eight codes of `bits` bits takes `bits` bytes.
    let bits = format.bits();
    let inputs = first_input..first_input + STEP;
    for row in 0..TILE.min(weights.outputs() - first_output) {
        let gathered;
        let codes = match weights.stored(first_output + row, inputs.clone()) {
            Some(stored) if stored.len() == RUN * bits => stored,
            _ => {
                gathered = gather(weights, format, first_output + row, first_input);
                &gathered[..]
            }
        };
        match bits {
            4 => place_row::<4>(codes, row, to),
            8 => place_row::<8>(codes, row, to),
            16 => place_row::<16>(codes, row, to),
            _ => place_row::<32>(codes, row, to),
        }
    }
}

/// Deals one output's step out to its four lanes. A run has `BYTES`.
fn place_row<const BYTES: usize>(codes: &[u8], row: usize, to: &mut [u8]) {
    for (nth, codes) in codes.as_chunks::<BYTES>().0[..STEP / RUN].iter().enumerate() {
        let lane = row % RUN * 4 + nth % 4;
        let first = nth / 4 * BYTES / 2 + row / RUN;
        for (word, bytes) in (first..).step_by(2).zip(codes.as_chunks::<4>().0) {
            to.as_chunks_mut().0[(word / 4 * 32 + lane) * 4 + word % 4] = *bytes;
        }
    }
}

/// One output's step, where it is not stored in one piece and in that format.
fn gather(weights: &Weights<'_>, format: Format, output: usize, first: usize) -> [u8; 4 * STEP] {
    let bits = format.bits();
    let mut gathered = [0; 4 * STEP];
    for (at, input) in (first..weights.inputs()).take(STEP).enumerate() {
        let code = match format {
            Format::F32 => weights.value(output, input).to_bits(),
            _ => weights.bits(output, input),
        };
        let bytes = (code << (at * bits % 8)).to_le_bytes();
        for (to, byte) in gathered[at * bits / 8..].iter_mut().zip(bytes) {
            *to |= byte;
        }
    }
    gathered
}

fn pack_scales(
    weights: &Weights<'_>,
    format: Format,
    [output, input]: [usize; 2],
    codes: &[u8],
    to: &mut [u8],
) {
    // The kernels widen a NaN as a number, so the scale becomes NaN in its place.
    let has_nan = || codes.iter().fold(false, |has_nan, &code| has_nan | is_e4m3_nan(code));
    match format {
        Format::F32 | Format::Bf16 => {}
        Format::Fp8 => to.copy_from_slice(
            &if has_nan() { f32::NAN } else { weights.scale(output, input) }.to_le_bytes(),
        ),
        Format::MxFp8 => {
            let halves = [input, (input + STEP / 2).min(weights.inputs() - 1)];
            let factors = halves.map(|input| mxfp8_factor(weights, output, input));
            to.copy_from_slice(bytemuck::cast_slice(&if has_nan() {
                [BF16_NAN; 2]
            } else {
                factors
            }));
        }
        Format::MxFp4 | Format::NvFp4 => {
            let blocks = to.len() / TILE;
            let inputs = (input..weights.inputs()).step_by(STEP / blocks);
            for (output, to) in (output..weights.outputs()).zip(to.chunks_mut(blocks)) {
                for (input, to) in inputs.clone().zip(to) {
                    *to = fp4_scale(weights, format, output, input);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_threads_packs_the_same_bytes() {
        for (encoding, scales) in [
            (Encoding::Bf16, None),
            (Encoding::Fp8, Some((ScaleEncoding::F32, [128, 128]))),
            (Encoding::NvFp4, Some((ScaleEncoding::E4M3, [1, 16]))),
        ] {
            let weights = Weights::random([1000, 1008], encoding, scales, 1);
            let [alone, shared] =
                [1, 3].map(|threads| pack(&weights, Format::of(&weights, false), threads));
            assert!(alone == shared, "{encoding}");
        }
    }
}
