//! Packs weights as `cuda/weights.cuh` says, and puts them on a card.

use std::sync::Arc;

use super::{
    arguments::{self, Format},
    card::Result,
    stream::{Buffer, Stream},
};
use crate::{Encoding, Weights, weights::is_e4m3_nan};

const TILE: usize = 16;
const STEP: usize = 64;
const RUN: usize = 8;

pub struct Matrix {
    pub(super) place: arguments::Matrix,
    pub(super) format: Format,
    _memory: Buffer,
}

pub struct Stack {
    /// Where each matrix is.
    pub(super) table: Buffer,
    /// Those that occur, each once.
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

    fn scale_bytes_per_step(self) -> usize {
        [0, 0, 4, 2 * TILE, 4 * TILE][self as usize]
    }
}

impl Matrix {
    pub(super) fn new(weights: &Weights<'_>, stream: &Arc<Stream>) -> Result<Self> {
        let (format, outputs, inputs) = (Format::of(weights), weights.outputs(), weights.inputs());
        let (steps, step_bytes) =
            (outputs.div_ceil(TILE) * inputs.div_ceil(STEP), TILE * STEP * format.bits() / 8);
        let mut bytes = vec![0u8; steps * (step_bytes + format.scale_bytes_per_step())];
        let (codes, scales) = bytes.split_at_mut(steps * step_bytes);
        for (step, codes) in codes.chunks_mut(step_bytes).enumerate() {
            let corner = [step / inputs.div_ceil(STEP) * TILE, step % inputs.div_ceil(STEP) * STEP];
            pack_codes(weights, format, corner, codes);
            let each = format.scale_bytes_per_step();
            pack_scales(weights, format, corner, codes, &mut scales[step * each..][..each]);
        }
        let memory = stream.upload(&bytes)?;
        let place = arguments::Matrix {
            codes: memory.start,
            scales: memory.start + steps * step_bytes,
            outputs: outputs as u32,
            inputs: inputs as u32,
            overall: if format == Format::NvFp4 { weights.overall_scale() } else { 1.0 },
            format: format as u16,
            twice: weights.decides.into(),
        };
        Ok(Self { place, format, _memory: memory })
    }

    /// Its outputs and its inputs.
    pub(super) fn shape(&self) -> [usize; 2] {
        [self.place.outputs as usize, self.place.inputs as usize]
    }
}

impl Stack {
    pub(super) fn new(matrices: Vec<Matrix>, stream: &Arc<Stream>) -> Result<Self> {
        assert!(matrices.iter().all(|matrix| matrix.shape() == matrices[0].shape()));
        let mut formats = Vec::from_iter(matrices.iter().map(|matrix| matrix.format));
        formats.sort_unstable();
        formats.dedup();
        let table = stream.upload(&Vec::from_iter(matrices.iter().map(|matrix| matrix.place)))?;
        Ok(Self { table, formats, matrices })
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        self.matrices[0].shape()
    }
}

fn pack_codes(
    weights: &Weights<'_>,
    format: Format,
    [first_output, first_input]: [usize; 2],
    to: &mut [u8],
) {
    // A run of eight has as many bytes as each of them has bits.
    let (bits, words) = (format.bits(), to.as_chunks_mut::<4>().0);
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
                gathered[at * bits / 8..].iter_mut().zip(bytes).for_each(|(to, byte)| *to |= byte);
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
        // The kernels widen a NaN as a number, so the scale spoils its outputs instead.
        let spoilt = codes.iter().fold(false, |spoilt, &code| spoilt | is_e4m3_nan(code));
        return to.copy_from_slice(
            &if spoilt { f32::NAN } else { weights.scale(output, input) }.to_le_bytes(),
        );
    }
    let blocks = to.len() / TILE;
    for (at, to) in to.iter_mut().enumerate() {
        let (output, input) = (output + at / blocks, input + at % blocks * STEP / blocks);
        if output < weights.outputs() && input < weights.inputs() {
            *to = weights.scale_bits(output, input) as u8;
        }
    }
}
