use std::{ops::Range, sync::Arc};

use crate::{
    Batch, CacheMemory, Collectives, Drafted, Draw, Edit, NotFinite, Ops, Profiling, Sampled,
    Timing,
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
    NoGpu,
    #[error("the self-test failed at {0}")]
    SelfTest(String),
    #[error(
        "rank {rank}'s weights have changed in memory since they were loaded, in {changed} MiB or less"
    )]
    WeightsChanged { rank: usize, changed: usize },
    #[error("{0}")]
    Cuda(String),
}

/// Cuts weights into the stretches of [`Backend::weight_checksums`].
pub(crate) fn stretches(bytes: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    const STRETCH_BYTES: usize = 1 << 20;
    bytes.clone().step_by(STRETCH_BYTES).map(move |at| at..bytes.end.min(at + STRETCH_BYTES))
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
/// A step is [`begin`](Self::begin), any number of [operations](Ops), [`launch`](Self::launch),
/// [`draw`](Self::draw) and [`end_step`](Self::end_step). The next one may begin before
/// [`wait_for_step`](Self::wait_for_step) has given its tokens.
pub trait Backend: Ops + Collectives {
    /// Whether a step goes on after [`end_step`](Self::end_step) has returned.
    const IS_ASYNCHRONOUS: bool;

    fn device(&self) -> Device;

    /// Has the model that is loaded next round as little as the device can, whatever that costs.
    fn be_precise(&mut self) {}

    /// Makes the cache, and returns a handle to it that other threads may use.
    ///
    /// # Safety
    ///
    /// While a step or an edit uses some bytes, the handle must not write them, nor read those
    /// that are being written.
    #[allow(unsafe_code)]
    unsafe fn allocate_cache(&mut self, bytes: usize)
    -> Result<Arc<dyn CacheMemory>, BackendError>;

    /// Changes the cache, after the steps launched so far and before those to come.
    fn edit(&mut self, edits: &[Edit]) -> Result<(), BackendError>;

    /// Prepares for steps that have drafts, and up to `logit_rows` rows of logits. With 0, none
    /// may have any. It must come before a graph is captured.
    fn expect_drafts(&mut self, _logit_rows: usize) -> Result<(), BackendError> {
        Ok(())
    }

    fn begin(&mut self, batch: &Batch);

    /// Whether the step will replay a CUDA graph, so that its operations may be left out.
    fn has_graph(&self) -> bool {
        false
    }

    /// Gives the step's operations to the device, and does not wait for them.
    fn launch(&mut self) -> Result<(), BackendError>;

    /// Starts to draw a token from each of the first rows of `logits`. The draws of an earlier
    /// step must have been waited for.
    ///
    /// Each draft is then accepted as far as it has the drawn tokens, and its sequence's state is
    /// committed that far. Only the first rank has draws, but all ranks must call this.
    fn draw(&mut self, logits: &Self::Rows, draws: &[Draw]) -> Result<(), BackendError>;

    fn end_step(&mut self) -> Result<(), BackendError>;

    /// Waits for the oldest step that has ended, and for no later one.
    fn wait_for_step(&mut self) -> Result<Vec<Result<Sampled, NotFinite>>, BackendError>;

    /// The tokens of the first `rows` of a block draft, which has been waited for.
    fn drafted(&self, rows: usize) -> Vec<Drafted>;

    /// The CRCs of bytes of the cache that no step in flight writes. It waits neither for those
    /// steps nor for another thread's copies.
    fn checksums(&mut self, ranges: &[Range<usize>]) -> Result<Vec<u32>, BackendError>;

    /// The CRCs of all weights, as they lie in memory now, in stretches of up to a mebibyte. The
    /// cache must have been made.
    fn weight_checksums(&mut self) -> Result<Vec<u32>, BackendError>;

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

    /// Ends the only step in flight, and waits for its tokens.
    fn sample(
        &mut self,
        logits: &Self::Rows,
        draws: &[Draw],
    ) -> Result<Vec<Result<Sampled, NotFinite>>, BackendError> {
        self.launch()?;
        self.draw(logits, draws)?;
        self.end_step()?;
        self.wait_for_step()
    }
}
