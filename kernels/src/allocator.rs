//! The buffers that a device holds for a model.

use crate::{BackendError, Weights};

/// Makes a device's buffers. This is all that loading a model needs.
pub trait Allocator: Sized + Send + 'static {
    /// Whether its tensor-parallel ranks [share](crate::Collectives::matmul_shared) a large product.
    const SHARES_OUTPUTS: bool = false;

    /// A weight matrix, packed as the device likes it.
    type Matrix: Send;
    /// Matrices of as many outputs that a kernel indexes on the device, such as a layer's experts.
    type Stack: Send;
    /// A small matrix whose products are f32 throughout, on any device.
    type F32Matrix: Send;
    /// A small f32 tensor, such as a norm's weight or a bias.
    type Vector: Send;
    /// One row of activations for each token. An operation sets how many rows its output holds.
    type Rows: Send;
    /// For each token, the ascending indices of at most k cache entries or experts.
    type TopkIndices: Send;
    /// For each token, some bytes that the host gives with each step.
    type HostRows: Send;

    fn matrix(&mut self, weights: &Weights<'_>) -> Result<Self::Matrix, BackendError>;
    /// `matrices` must not be empty.
    fn stack(&mut self, matrices: Vec<Self::Matrix>) -> Result<Self::Stack, BackendError>;
    fn f32_matrix(&mut self, weights: &Weights<'_>) -> Result<Self::F32Matrix, BackendError>;
    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector, BackendError>;
    fn rows(&mut self, capacity: usize, width: usize) -> Result<Self::Rows, BackendError>;
    /// Rows that a GPU keeps as bf16, unless it is [precise](crate::Backend::be_precise). They suit
    /// what only products, attention and other ranks take, since those round it anyway.
    fn rounded_rows(&mut self, capacity: usize, width: usize) -> Result<Self::Rows, BackendError> {
        self.rows(capacity, width)
    }
    fn topk_indices(
        &mut self,
        capacity: usize,
        width: usize,
    ) -> Result<Self::TopkIndices, BackendError>;
    fn host_rows(&mut self, capacity: usize, bytes: usize) -> Result<Self::HostRows, BackendError>;
    /// A constant table of indices. `ids` has its rows of `width`, one after the other.
    fn table(&mut self, ids: &[u32], width: usize) -> Result<Self::TopkIndices, BackendError>;
}
