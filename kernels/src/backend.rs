use std::sync::Arc;

use crate::{
    Batch, CacheMemory, Carry, Draw, Experts, Latent, Mixer, NotFinite, Paged, Profiling, Rope,
    Routing, Sampled, Timing, Weights, Window,
};

/// Why a device could not do what it was asked.
#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    #[error("cannot allocate {bytes} bytes: {source}")]
    OutOfMemory { bytes: usize, source: std::io::Error },
    #[error("cannot start a compute thread: {0}")]
    Thread(std::io::Error),
    #[error("another of the worker's threads has stopped")]
    RankLost,
    #[error("there is no CUDA card: libcuda.so.1 is not there; install NVIDIA's driver")]
    NoDriver,
    #[error("there is no CUDA card: the driver lists none")]
    NoCard,
    #[error("the self-test failed at {0}")]
    SelfTest(String),
    #[error("{0}")]
    Cuda(String),
}

/// What a backend runs on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub kind: &'static str,
    /// Devices that agree in this give the same bits.
    pub arithmetic: String,
    /// The kernels chosen for this machine.
    pub kernels: String,
}

/// Makes a device's buffers. This is all that loading a model needs.
pub trait Allocator: Sized + Send + 'static {
    /// A weight matrix, packed as the device likes it.
    type Matrix: Send;
    /// Matrices of one shape, among which the device itself may choose.
    type Stack: Send;
    /// A small matrix whose products are f32 throughout, on any device.
    type Exact: Send;
    /// A few f32 weights.
    type Vector: Send;
    /// One row of activations for each token. An operation sets how many rows its output holds.
    type Rows: Send;
    /// One list of at most so many entries or experts for each token.
    type Picks: Send;

    fn matrix(&mut self, weights: &Weights<'_>) -> Result<Self::Matrix, BackendError>;
    /// There must be at least one.
    fn stack(&mut self, matrices: Vec<Self::Matrix>) -> Result<Self::Stack, BackendError>;
    fn exact(&mut self, weights: &Weights<'_>) -> Result<Self::Exact, BackendError>;
    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector, BackendError>;
    fn rows(&mut self, capacity: usize, width: usize) -> Result<Self::Rows, BackendError>;
    fn picks(&mut self, capacity: usize, width: usize) -> Result<Self::Picks, BackendError>;
    /// Full lists of `width`, one after the other.
    fn table(&mut self, ids: &[u32], width: usize) -> Result<Self::Picks, BackendError>;
}

/// Coarse operations on opaque device buffers.
///
/// A step is [`begin`](Self::begin), any number of operations, then [`sample`](Self::sample) or
/// [`finish`](Self::finish).
/// Operations read positions and page tables from the batch given to `begin`. They return nothing,
/// so a device may run them asynchronously, and reports a failure when it is next waited for.
///
/// Shapes are the model's responsibility, and a mismatch panics.
pub trait Backend: Allocator {
    fn device(&self) -> Device;

    /// Makes the cache, and returns a handle to it that other threads may use.
    fn allocate_cache(&mut self, bytes: usize) -> Result<Arc<dyn CacheMemory>, BackendError>;

    fn begin(&mut self, batch: &Batch);

    /// Looks up each token's row of `table`.
    fn embed(&mut self, table: &Self::Matrix, out: &mut Self::Rows);

    /// Multiplies one input by each of several matrices.
    fn matmul(&mut self, input: &Self::Rows, products: &mut [(&Self::Matrix, &mut Self::Rows)]);

    /// Multiplies each equal share of the input by a matrix of its own, and joins the results.
    fn matmul_groups(&mut self, input: &Self::Rows, groups: &Self::Stack, out: &mut Self::Rows);

    /// Cuts each of `heads` into a first and a second part, as wide as those of the outputs.
    fn split(&mut self, input: &Self::Rows, heads: usize, parts: [&mut Self::Rows; 2]);

    /// The reverse of [`split`](Self::split).
    fn join(&mut self, parts: [&Self::Rows; 2], heads: usize, out: &mut Self::Rows);

    /// Fills each row with copies of the input's.
    fn repeat(&mut self, input: &Self::Rows, out: &mut Self::Rows);

    /// `rows += other`.
    fn add(&mut self, rows: &mut Self::Rows, other: &Self::Rows);

    /// Replaces each rank's rows by the sum of them all, taken in the order of the ranks.
    fn sum_ranks(&mut self, rows: &mut Self::Rows);

    /// Adds `bias` to every row.
    fn add_bias(&mut self, rows: &mut Self::Rows, bias: &Self::Vector);

    /// Each stretch that is as wide as `gain` has a norm of its own.
    fn rms_norm(&mut self, input: &Self::Rows, gain: &Self::Vector, eps: f32, out: &mut Self::Rows);

    /// Divides each head by its root mean square.
    fn normalize_heads(&mut self, rows: &mut Self::Rows, head_width: usize, eps: f32);

    /// Takes each row's mean from it.
    fn centre(&mut self, rows: &mut Self::Rows);

    /// `gate = silu(min(gate, limit)) * clamp(up, -limit, limit)`.
    fn swiglu(&mut self, gate: &mut Self::Rows, up: &Self::Rows, limit: f32);

    /// Writes a cosine and a sine for each frequency, at the first position of each token's group
    /// of `group_tokens`.
    fn angles(&mut self, frequencies: &Self::Vector, group_tokens: usize, out: &mut Self::Rows);

    /// Turns every head of `rows` by [`angles`](Self::angles).
    fn rope(&mut self, rows: &mut Self::Rows, angles: &Self::Rows, rope: Rope);

    /// Finds each token's weights between its streams, and reads the streams by them.
    fn read_streams(
        &mut self,
        streams: &Self::Rows,
        mixer: &Mixer<Self>,
        weights: &mut Self::Rows,
        out: &mut Self::Rows,
    );

    /// Mixes the streams and adds `update`, by the weights that `read_streams` left.
    fn write_streams(
        &mut self,
        streams: &mut Self::Rows,
        weights: &Self::Rows,
        update: &Self::Rows,
    );

    /// Gives each token the pooled values of its group so far, each channel weighted by a softmax
    /// of its gates plus `bias`, which has a row for each place in a group.
    fn compress(
        &mut self,
        values: &Self::Rows,
        gates: &Self::Rows,
        bias: &Self::Vector,
        carry: Carry,
        out: &mut Self::Rows,
    );

    /// Rounds the rows that complete an entry to the cache's format, and writes them.
    fn store(&mut self, rows: &Self::Rows, to: Paged);

    /// Rounds rows and writes them to their windows, once attention has read what they replace.
    fn store_window(&mut self, rows: &Self::Rows, to: Window);

    /// Gives each token the row of the one before it: of `rows`, or else of `last`, a window of one
    /// f32 row. Zeros come before a sequence's first.
    fn preceding(&mut self, rows: &Self::Rows, last: Window, out: &mut Self::Rows);

    /// Picks the entries with the highest sums over heads of `weight * max(0, query · key)`, or
    /// all if they fit. Of equal scores the earlier wins. A NaN among them spoils the token.
    fn select(
        &mut self,
        queries: &Self::Rows,
        weights: &Self::Rows,
        keys: Paged,
        out: &mut Self::Picks,
    );

    fn attend_latent(&mut self, attention: &Latent<'_, Self>, out: &mut Self::Rows);

    /// Picks each token's experts, and replaces their logits by their weights.
    fn route(&mut self, logits: &mut Self::Rows, routing: &Routing<Self>, out: &mut Self::Picks);

    /// Adds those of a token's experts that are here, by the weights and in the order of `route`.
    fn add_experts(
        &mut self,
        input: &Self::Rows,
        routes: (&Self::Picks, &Self::Rows),
        experts: &Experts<Self>,
        limit: f32,
        out: &mut Self::Rows,
    );

    /// Causal attention over the whole of each sequence, with grouped query heads.
    fn attend(&mut self, queries: &Self::Rows, keys: Paged, values: Paged, out: &mut Self::Rows);

    /// Keeps the rows of the tokens that the batch wants logits for.
    fn select_outputs(&mut self, input: &Self::Rows, out: &mut Self::Rows);

    /// Sets rows from the host, for the self-test.
    fn write(&mut self, values: &[f32], rows: &mut Self::Rows) -> Result<(), BackendError>;

    /// Waits for the step so far.
    fn finish(&mut self) -> Result<(), BackendError>;

    /// Ends a decode step by keeping it as a CUDA graph, and runs none of it. Later steps of its
    /// [`Bucket`](crate::Bucket) replay that. All ranks must capture the same steps in one order.
    fn capture(&mut self) -> Result<(), BackendError> {
        self.finish()
    }

    /// Sets what is timed from now on, and gives what has been since the last call.
    fn profile(&mut self, profiling: Profiling) -> Vec<Timing>;

    /// Waits for the step so far, and copies the rows out. It is for tracing.
    fn read(&mut self, rows: &Self::Rows) -> Result<Vec<f32>, BackendError>;

    /// As [`read`](Self::read), with each token's list.
    fn read_picks(&mut self, picks: &Self::Picks) -> Result<Vec<Vec<u32>>, BackendError>;

    /// Waits for the step, and draws one token from the first rows of `logits`, one for each draw.
    fn sample(
        &mut self,
        logits: &Self::Rows,
        draws: &[Draw],
    ) -> Result<Vec<Result<Sampled, NotFinite>>, BackendError>;
}
