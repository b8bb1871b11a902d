//! The GPUs of one worker.

use std::{path::PathBuf, sync::Arc, time::Duration};

use super::gpu::{Gpu, Result};
use crate::BackendError;

#[derive(Clone, Debug)]
pub struct Gpus {
    /// One for each rank, as the driver numbers them.
    pub ordinals: Vec<u16>,
    /// Whether activations are rounded to FP8, for sm_120's block-scaled MMA.
    pub block_scaled: bool,
    /// Where compiled kernels are kept.
    pub kernel_cache: PathBuf,
    /// How long a step on several GPUs may last before all its ranks are aborted.
    pub gather_deadline: Duration,
}

impl Gpus {
    pub fn new(ordinals: Vec<u16>, kernel_cache: PathBuf) -> Self {
        Self {
            ordinals,
            block_scaled: false,
            kernel_cache,
            gather_deadline: Duration::from_secs(60),
        }
    }

    /// The memory of the GPU that has least.
    pub fn total_bytes(&self) -> Result<usize> {
        self.open()?.iter().try_fold(usize::MAX, |least, gpu| Ok(least.min(gpu.total_bytes()?)))
    }

    /// Whether a NIC can write the first GPU's memory, given a way to register it.
    pub fn have_gpudirect(&self) -> Result<bool> {
        self.open()?[0].has_gpudirect()
    }

    /// Whether the first GPU can hand its memory to a NIC as a dma-buf.
    pub fn have_dma_buf(&self) -> Result<bool> {
        self.open()?[0].has_dma_buf()
    }

    /// Makes the first GPU the one that this thread's CUDA calls go to, UCX's among them.
    pub fn bind_first(&self) -> Result<()> {
        self.open()?[0].bind()
    }

    /// There is at least one.
    pub(super) fn open(&self) -> Result<Vec<Arc<Gpu>>> {
        let gpus: Vec<_> = self.ordinals.iter().copied().map(Gpu::open).collect::<Result<_>>()?;
        let refuse = |why: String| Err(BackendError::Cuda(why));
        let Some(Gpu { name, architecture, .. }) = gpus.first().map(|gpu| &**gpu) else {
            return refuse("no card is named".into());
        };
        // Each rank computes its own copy of the cache, and the copies must agree.
        if gpus.iter().any(|gpu| gpu.architecture != *architecture) {
            return refuse("the cards of one worker must have one architecture".into());
        }
        if (1..gpus.len()).any(|at| self.ordinals[..at].contains(&self.ordinals[at])) {
            return refuse("each rank of a worker needs a card of its own".into());
        }
        if self.block_scaled && architecture / 10 != 12 {
            return refuse(format!(
                "--block-scaled-mma needs sm_120, and {name} is sm_{architecture}"
            ));
        }
        Ok(gpus)
    }
}
