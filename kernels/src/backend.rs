use std::sync::Arc;

use crate::{Batch, CacheMemory, Draw, HostMemory, NotFinite, Paged, Sampled, Weights};

/// Why a device could not do what it was asked.
#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    #[error("cannot allocate {bytes} bytes: {source}")]
    OutOfMemory { bytes: usize, source: std::io::Error },
    #[error("cannot start a compute thread: {0}")]
    Thread(std::io::Error),
}

/// What a backend runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    /// Devices of one kind give the same bits.
    pub kind: &'static str,
    /// The kernels chosen for this machine.
    pub kernels: &'static str,
}

/// Which channels rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Channel `2i` with `2i + 1`.
    Adjacent,
    /// Channel `i` with the one half the rotary width further on.
    Halves,
}

/// Where the rotary channels lie in a row of heads.
#[derive(Clone, Copy, Debug)]
pub struct Rope {
    pub head_width: usize,
    pub first_channel: usize,
    pub pairing: Pairing,
}

/// Coarse operations on opaque device buffers.
///
/// A step is [`begin`](Self::begin), any number of operations, then [`sample`](Self::sample).
/// Operations read positions and page tables from the batch given to `begin`. They return nothing,
/// so a device may run them asynchronously; `sample` is the one point that waits for it.
///
/// Shapes are the model's responsibility, and a mismatch panics.
pub trait Backend: Send + 'static {
    /// A weight matrix, packed as the device likes it.
    type Matrix: Send;
    /// A few f32 weights.
    type Vector: Send;
    /// One row of activations for each token. An operation sets how many rows its output holds.
    type Rows: Send;

    fn device(&self) -> Device;

    fn matrix(&mut self, weights: &Weights<'_>) -> Result<Self::Matrix, BackendError>;
    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector, BackendError>;
    fn rows(&mut self, capacity: usize, width: usize) -> Result<Self::Rows, BackendError>;

    /// Takes `memory` as the cache, and returns a handle to it that other threads may use.
    fn adopt(&mut self, memory: HostMemory) -> Arc<dyn CacheMemory>;

    fn begin(&mut self, batch: &Batch);

    /// Looks up each token's row of `table`.
    fn embed(&mut self, table: &Self::Matrix, out: &mut Self::Rows);

    /// Multiplies one input by each of several matrices.
    fn matmul(&mut self, input: &Self::Rows, products: &mut [(&Self::Matrix, &mut Self::Rows)]);

    /// `rows += other`.
    fn add(&mut self, rows: &mut Self::Rows, other: &Self::Rows);

    /// Adds `bias` to every row.
    fn add_bias(&mut self, rows: &mut Self::Rows, bias: &Self::Vector);

    fn rms_norm(&mut self, input: &Self::Rows, gain: &Self::Vector, eps: f32, out: &mut Self::Rows);

    /// `gate = silu(gate) * up`.
    fn swiglu(&mut self, gate: &mut Self::Rows, up: &Self::Rows);

    /// Writes a cosine and a sine for each frequency, at each token's position.
    fn angles(&mut self, frequencies: &Self::Vector, out: &mut Self::Rows);

    /// Turns every head of `rows` by [`angles`](Self::angles).
    fn rope(&mut self, rows: &mut Self::Rows, angles: &Self::Rows, rope: Rope);

    /// Rounds rows to the cache's format and writes them to their pages.
    fn store(&mut self, rows: &Self::Rows, to: Paged);

    /// Causal attention over the whole of each sequence, with grouped query heads.
    fn attend(&mut self, queries: &Self::Rows, keys: Paged, values: Paged, out: &mut Self::Rows);

    /// Keeps the rows of the tokens that the batch wants logits for.
    fn select_outputs(&mut self, input: &Self::Rows, out: &mut Self::Rows);

    /// Waits for the step, and draws one token from the first rows of `logits`, one for each draw.
    fn sample(
        &mut self,
        logits: &Self::Rows,
        draws: &[Draw],
    ) -> Result<Vec<Result<Sampled, NotFinite>>, BackendError>;
}
