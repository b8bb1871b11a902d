//! Packs weights as `cuda/weights.cuh` says, and puts them on a GPU.

use std::{sync::Arc, thread};

use super::{
    arguments::{self, Format},
    gpu::Result,
    kernel::Grid,
    module::Module,
    queue::Queue,
    stream::{Buffer, Stream},
};
use crate::{Encoding, Weights, noise::Noise, profile::MatrixSize, weights::is_e4m3_nan};

const TILE: usize = 16;
const STEP: usize = 64;
const RUN: usize = 8;
/// Fewer steps than this are not worth a thread.
const STEPS_PER_THREAD: usize = 256;

pub struct Matrix {
    pub(super) place: arguments::Matrix,
    pub(super) format: Format,
    memory: Buffer,
}

pub struct Stack {
    /// Each matrix's address and shape, on the GPU.
    pub(super) table: Buffer,
    /// Where each one's slice of a row of inputs begins, on the GPU.
    pub(super) first_inputs: Buffer,
    /// The distinct formats of the matrices, each of which needs a launch.
    pub(super) formats: Vec<Format>,
    pub(super) matrices: Vec<Matrix>,
}

impl Format {
    /// Weights whose scales do not line up with tiles and steps are widened, as F16 weights are.
    fn of(weights: &Weights<'_>) -> Self {
        match (weights.encoding, weights.scale_runs()) {
            (Encoding::Bf16, _) => Self::Bf16,
            (Encoding::Fp8, Some([outputs, inputs]))
                if outputs % TILE == 0 && inputs % STEP == 0 =>
            {
                Self::Fp8
            }
            (Encoding::MxFp4, Some([_, 32])) => Self::MxFp4,
            (Encoding::NvFp4, Some([_, 16])) => Self::NvFp4,
            _ => Self::F32,
        }
    }

    fn bits(self) -> usize {
        [32, 16, 8, 4, 4][self as usize]
    }

    fn code_bytes_per_step(self) -> usize {
        TILE * STEP * self.bits() / 8
    }

    fn scale_bytes_per_step(self) -> usize {
        [0, 0, 4, 2 * TILE, 4 * TILE][self as usize]
    }
}

impl Matrix {
    /// Stored weights are packed on as many as `threads`, and random ones are made on the GPU.
    pub(super) fn new(weights: &Weights<'_>, queue: &mut Queue, threads: usize) -> Result<Self> {
        let format = Format::of(weights);
        let steps = weights.outputs().div_ceil(TILE) * weights.inputs().div_ceil(STEP);
        let code_bytes = steps * format.code_bytes_per_step();
        let memory = queue.stream.allocate(code_bytes + steps * format.scale_bytes_per_step())?;
        let memory = memory.of_weights();
        let mut place = arguments::Matrix {
            codes: memory.start,
            scales: memory.start + code_bytes,
            outputs: weights.outputs() as u32,
            inputs: weights.inputs() as u32,
            overall: 1.0,
            format: format as u16,
            high_precision: weights.is_high_precision.into(),
        };
        if queue.stream.is_surveying() {
            return Ok(Self { place, format, memory });
        }
        if format == Format::NvFp4 {
            place.overall = weights.overall_scale();
        }
        match weights.noise {
            Some(noise) if format != Format::F32 => {
                randomize(weights, noise, format, place, queue)?
            }
            _ => queue.stream.copy_in(&[(memory.start, &pack(weights, format, threads))])?,
        }
        Ok(Self { place, format, memory })
    }

    pub(super) fn size(&self) -> MatrixSize {
        (self.shape(), self.memory.bytes)
    }

    /// Its outputs and its inputs.
    pub(super) fn shape(&self) -> [usize; 2] {
        [self.place.outputs as usize, self.place.inputs as usize]
    }
}

impl Stack {
    pub(super) fn new(matrices: Vec<Matrix>, stream: &Arc<Stream>) -> Result<Self> {
        assert!(matrices.iter().all(|matrix| matrix.shape()[0] == matrices[0].shape()[0]));
        let mut formats = Vec::from_iter(matrices.iter().map(|matrix| matrix.format));
        formats.sort_unstable();
        formats.dedup();
        let table = stream.upload(&Vec::from_iter(matrices.iter().map(|matrix| matrix.place)))?;
        let starts = matrices
            .iter()
            .scan(0, |end, own| Some(std::mem::replace(end, *end + own.place.inputs)));
        let first_inputs = stream.upload(&Vec::from_iter(starts))?.of_weights();
        Ok(Self { table: table.of_weights(), first_inputs, formats, matrices })
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        self.matrices[0].shape()
    }
}

fn randomize(
    weights: &Weights<'_>,
    Noise { seed, keep, base, scale_bits, .. }: Noise,
    format: Format,
    place: arguments::Matrix,
    queue: &mut Queue,
) -> Result<()> {
    let (first_row, first_column) = weights.stored_at(0, 0);
    let noise = arguments::Noise {
        seed,
        keep,
        base,
        scales: match format {
            Format::Fp8 => weights.scale(0, 0).to_bits(),
            _ => u32::from_le_bytes([scale_bits as u8; 4]),
        },
        first_row: first_row as u32,
        first_column: first_column as u32,
        transposed: weights.is_transposed().into(),
        bits: format.bits() as u32,
    };
    let [outputs, inputs] = [weights.outputs(), weights.inputs()];
    let scale_words = format.scale_bytes_per_step() / 4;
    queue.launch(
        Module::Randomize,
        "randomize",
        Grid::new([outputs.div_ceil(TILE), 1, 1], 256),
        &[&noise, &outputs, &inputs, &place.codes, &place.scales, &scale_words],
    );
    queue.issue(None)
}

/// The bytes of a packed matrix: all its codes, and then all its scales.
fn pack(weights: &Weights<'_>, format: Format, threads: usize) -> Vec<u8> {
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
    let words = to.as_chunks_mut::<4>().0;
    for (lane, run) in (0..32).flat_map(|lane| (0..4).map(move |run| (lane, run))) {
        let output = first_output + lane / 4 + RUN * (run % 2);
        let input = first_input + STEP / 2 * (run / 2) + RUN * (lane % 4);
        if output >= weights.outputs() || input >= weights.inputs() {
            continue;
        }
        let mut gathered = [0; 4 * RUN];
        let stored = weights.stored(output, input..input + RUN).filter(|run| run.len() == bits);
        if stored.is_none() {
            for (at, input) in (input..weights.inputs()).take(RUN).enumerate() {
                let code = match format {
                    Format::F32 => weights.value(output, input).to_bits(),
                    _ => weights.bits(output, input),
                };
                let bytes = (code << (at * bits % 8)).to_le_bytes();
                for (to, byte) in gathered[at * bits / 8..].iter_mut().zip(bytes) {
                    *to |= byte;
                }
            }
        }
        for (word, bytes) in
            (run * bits / 4..).zip(stored.unwrap_or(&gathered[..bits]).as_chunks().0)
        {
            words[(word / 4 * 32 + lane) * 4 + word % 4] = *bytes;
        }
    }
}

fn pack_scales(
    weights: &Weights<'_>,
    format: Format,
    [output, input]: [usize; 2],
    codes: &[u8],
    to: &mut [u8],
) {
    if format == Format::Fp8 {
        // The kernels widen a NaN as a number, so the scale becomes NaN in its place.
        let has_nan = codes.iter().fold(false, |has_nan, &code| has_nan | is_e4m3_nan(code));
        return to.copy_from_slice(
            &if has_nan { f32::NAN } else { weights.scale(output, input) }.to_le_bytes(),
        );
    }
    let blocks = to.len() / TILE;
    for (at, to) in to.iter_mut().enumerate() {
        let output = output + at / blocks;
        let input = input + at % blocks * STEP / blocks;
        if output < weights.outputs() && input < weights.inputs() {
            *to = weights.scale_bits(output, input) as u8;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ScaleEncoding;

    #[test]
    fn any_number_of_threads_packs_the_same_bytes() {
        for (encoding, scales) in [
            (Encoding::Bf16, None),
            (Encoding::Fp8, Some((ScaleEncoding::F32, [128, 128]))),
            (Encoding::NvFp4, Some((ScaleEncoding::E4M3, [1, 16]))),
        ] {
            let weights = Weights::random([1000, 1008], encoding, scales, 1);
            let [alone, shared] =
                [1, 3].map(|threads| pack(&weights, Format::of(&weights), threads));
            assert!(alone == shared, "{encoding}");
        }
    }
}
