use std::sync::Arc;

use crate::{Batch, CacheMemory, Collectives, Draw, NotFinite, Ops, Profiling, Sampled, Timing};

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

/// The life cycle of a step on one device.
///
/// A step is [`begin`](Self::begin), any number of [operations](Ops), then
/// [`sample`](Self::sample) or [`finish`](Self::finish).
pub trait Backend: Ops + Collectives {
    fn device(&self) -> Device;

    /// Makes the cache, and returns a handle to it that other threads may use.
    fn allocate_cache(&mut self, bytes: usize) -> Result<Arc<dyn CacheMemory>, BackendError>;

    fn begin(&mut self, batch: &Batch);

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
    fn read_topk_indices(
        &mut self,
        topk: &Self::TopkIndices,
    ) -> Result<Vec<Vec<u32>>, BackendError>;

    /// Waits for the step, and draws one token from the first rows of `logits`, one for each draw.
    fn sample(
        &mut self,
        logits: &Self::Rows,
        draws: &[Draw],
    ) -> Result<Vec<Result<Sampled, NotFinite>>, BackendError>;
}
