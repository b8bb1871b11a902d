//! A model's buffers in GPU memory.

use super::{
    Cuda,
    bucket::Bucket,
    engram::HostRows,
    gpu::Result,
    matrix::{Matrix, Stack},
    rows::{Rows, TopkIndices, View},
    stream::Buffer,
};
use crate::{Allocator, Weights};

impl Cuda {
    fn new_rows(&mut self, largest: View) -> Result<Rows> {
        let memory = self.queue.stream.allocate(largest.bytes())?;
        Ok(Rows { view: View { len: 0, ..largest.at(memory.start) }, memory })
    }
}

impl Allocator for Cuda {
    const SHARES_OUTPUTS: bool = true;

    type Matrix = Matrix;
    type Stack = Stack;
    type F32Matrix = Buffer;
    type Vector = Buffer;
    type Rows = Rows;
    type TopkIndices = TopkIndices;
    type HostRows = HostRows;

    fn matrix(&mut self, weights: &Weights<'_>) -> Result<Matrix> {
        Matrix::new(weights, &mut self.queue, self.packing_threads)
    }

    fn stack(&mut self, matrices: Vec<Matrix>) -> Result<Stack> {
        Stack::new(matrices, &self.queue.stream)
    }

    fn f32_matrix(&mut self, weights: &Weights<'_>) -> Result<Buffer> {
        if self.queue.stream.is_surveying() {
            return self.queue.stream.allocate(4 * weights.outputs() * weights.inputs());
        }
        let row = |output| (0..weights.inputs()).map(move |input| weights.value(output, input));
        self.vector(&Vec::from_iter((0..weights.outputs()).flat_map(row)))
    }

    fn vector(&mut self, values: &[f32]) -> Result<Buffer> {
        self.queue.stream.upload(values).map(Buffer::of_weights)
    }

    fn rows(&mut self, capacity: usize, width: usize) -> Result<Rows> {
        self.new_rows(View::new(Bucket::rows_for(capacity), width, false))
    }

    /// An exchange in two shots cuts them into equal shares, which may reach past the last row.
    fn rounded_rows(&mut self, capacity: usize, width: usize) -> Result<Rows> {
        let rows = Bucket::rows_for(capacity) + self.queue.exchange.ranks();
        self.new_rows(View::new(rows, width, !self.queue.is_precise))
    }

    fn topk_indices(&mut self, capacity: usize, width: usize) -> Result<TopkIndices> {
        Ok(TopkIndices {
            memory: self.queue.stream.allocate(4 * Bucket::rows_for(capacity) * (width + 1))?,
            width,
        })
    }

    fn host_rows(&mut self, capacity: usize, bytes: usize) -> Result<HostRows> {
        HostRows::new(&self.queue.stream, capacity * bytes)
    }

    fn table(&mut self, ids: &[u32], width: usize) -> Result<TopkIndices> {
        let lists =
            ids.chunks(width).flat_map(|ids| [width as u32].into_iter().chain(ids.iter().copied()));
        let memory = self.queue.stream.upload(&Vec::from_iter(lists))?.of_weights();
        Ok(TopkIndices { memory, width })
    }
}
