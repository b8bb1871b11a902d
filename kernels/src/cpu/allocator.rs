//! A model's buffers in host memory.

use super::{Cpu, Rows, TopkIndices, Vector, matrix::Matrix};
use crate::{Allocator, BackendError, Weights};

impl Allocator for Cpu {
    type Matrix = Matrix;
    type Stack = Vec<Matrix>;
    type F32Matrix = Matrix;
    type Vector = Vector;
    type Rows = Rows;
    type TopkIndices = TopkIndices;
    type HostRows = Vec<u8>;

    fn matrix(&mut self, weights: &Weights<'_>) -> Result<Matrix, BackendError> {
        Matrix::pack(self.isa, weights, &mut self.weights, &mut self.threads)
    }

    fn stack(&mut self, matrices: Vec<Matrix>) -> Result<Vec<Matrix>, BackendError> {
        Ok(matrices)
    }

    fn f32_matrix(&mut self, weights: &Weights<'_>) -> Result<Matrix, BackendError> {
        self.matrix(weights)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vector, BackendError> {
        self.weights.vector(values)
    }

    fn rows(&mut self, capacity: usize, width: usize) -> Result<Rows, BackendError> {
        Rows::new(capacity, width)
    }

    fn topk_indices(&mut self, capacity: usize, width: usize) -> Result<TopkIndices, BackendError> {
        TopkIndices::new(capacity, width)
    }

    fn host_rows(&mut self, _: usize, _: usize) -> Result<Vec<u8>, BackendError> {
        Ok(Vec::new())
    }

    fn table(&mut self, ids: &[u32], width: usize) -> Result<TopkIndices, BackendError> {
        TopkIndices::table(ids, width, &mut self.weights)
    }
}
