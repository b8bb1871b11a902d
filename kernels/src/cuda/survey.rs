//! Finds what a model will take of a GPU, by running the host code without the GPU.

use super::{Cuda, gpu::Result};
use crate::BackendError;

/// What NVIDIA's CCCL budgets for a node of an instantiated graph. No call tells the true size.
const GRAPH_NODE_BYTES: usize = 10_240;
/// The driver aligns allocations to this, and may put as much between them.
const ALLOCATION_GRAIN: usize = 512;

/// What a rank has yet to take of its GPU after a survey, apart from its cache.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// Weights as they are packed, and activations.
    pub model_bytes: usize,
    pub graph_bytes: usize,
}

impl Footprint {
    pub(super) fn add_allocation(&mut self, bytes: usize) {
        let taken =
            bytes.saturating_add(2 * ALLOCATION_GRAIN) / ALLOCATION_GRAIN * ALLOCATION_GRAIN;
        self.model_bytes = self.model_bytes.saturating_add(taken);
    }

    pub(super) fn add_graph(&mut self, nodes: usize) {
        self.graph_bytes += nodes * GRAPH_NODE_BYTES;
    }
}

impl Cuda {
    /// Runs `rehearse`, whose allocations and graphs are only counted and whose steps are only
    /// recorded. Afterwards each kernel that it named is loaded, and each workspace is as large as
    /// its steps need. The buffers that it made must not be used again.
    pub fn survey<E: From<BackendError>>(
        &mut self,
        rehearse: impl FnOnce(&mut Self) -> std::result::Result<(), E>,
    ) -> std::result::Result<Footprint, E> {
        self.queue.stream.start_survey();
        let rehearsed = rehearse(self);
        let footprint = self.queue.stream.end_survey();
        rehearsed?;
        self.grow_workspaces()?;
        Ok(footprint)
    }

    fn grow_workspaces(&mut self) -> Result<()> {
        self.queue.reserve_scratch()?;
        self.step.inputs.reserve(0)?;
        self.sampler.reserve()?;
        self.drafted.reserve(0)?;
        if let Some(held) = &mut self.held {
            held.end_survey()?;
        }
        self.queue.finish()
    }
}
