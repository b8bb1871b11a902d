//! Weight matrices on a GPU.

use std::{ops::Range, sync::Arc};

use super::{
    arguments::{self, Format, Operand},
    gpu::Result,
    kernel::Grid,
    module::Module,
    packing::{self, STEP, TILE},
    queue::Queue,
    stream::{Buffer, Stream},
};
use crate::{Weights, noise::Noise, profile::MatrixSize};

pub struct Matrix {
    pub(super) place: arguments::Matrix,
    pub(super) kind: (Format, Operand),
    memory: Buffer,
}

pub struct Stack {
    /// Each matrix's address and shape, on the GPU.
    pub(super) table: Buffer,
    /// As groups, each one's slice of a row of inputs, and on the GPU its first step of operands.
    pub(super) inputs: Vec<Range<usize>>,
    pub(super) first_steps: Buffer,
    /// The matrices' distinct formats and operands, the widest format first.
    pub(super) kinds: Vec<(Format, Operand)>,
    pub(super) matrices: Vec<Matrix>,
}

impl Matrix {
    /// Stored weights are packed on as many as `threads`, and random ones are made on the GPU.
    pub(super) fn new(weights: &Weights<'_>, queue: &mut Queue, threads: usize) -> Result<Self> {
        let format = Format::of(weights, queue.block_scaled);
        let operand = match format {
            _ if weights.is_high_precision || queue.is_precise => Operand::Twofold,
            Format::Fp8 | Format::MxFp8 | Format::MxFp4 if queue.block_scaled => Operand::Scaled,
            _ => Operand::Plain,
        };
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
            operand: operand as u16,
        };
        let kind = (format, operand);
        if queue.stream.is_surveying() {
            return Ok(Self { place, kind, memory });
        }
        if format >= Format::MxFp4 {
            place.overall = packing::overall_scale(weights);
        }
        match weights.noise {
            Some(noise) if format != Format::F32 => {
                randomize(weights, noise, format, place, queue)?
            }
            _ => {
                queue.stream.copy_in(&[(memory.start, &packing::pack(weights, format, threads))])?
            }
        }
        Ok(Self { place, kind, memory })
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
        let mut kinds = Vec::from_iter(matrices.iter().map(|matrix| matrix.kind));
        kinds.sort_unstable();
        kinds.dedup();
        let table = stream.upload(&Vec::from_iter(matrices.iter().map(|matrix| matrix.place)))?;
        let (mut inputs, mut first_steps) = (Vec::new(), Vec::new());
        let (mut input, mut step) = (0, 0);
        for [_, width] in matrices.iter().map(Matrix::shape) {
            inputs.push(input..input + width);
            first_steps.push(step as u32);
            input += width;
            step += width.div_ceil(STEP);
        }
        let first_steps = stream.upload(&first_steps)?.of_weights();
        Ok(Self { table: table.of_weights(), inputs, first_steps, kinds, matrices })
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        self.matrices[0].shape()
    }
}

fn randomize(
    weights: &Weights<'_>,
    Noise { seed, keep, base, .. }: Noise,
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
            Format::MxFp8 => 0x1_0001 * u32::from(packing::mxfp8_factor(weights, 0, 0)),
            _ => u32::from_le_bytes([packing::fp4_scale(weights, format, 0, 0); 4]),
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
