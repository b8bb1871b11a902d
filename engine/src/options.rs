//! What a worker asks of its engine.

use std::{path::PathBuf, time::Duration};

use baton_kernels::{Bucket, CacheDtype, Parallelism, Split};

use crate::{
    Speculation, Target,
    drafter::{Drafter, LONGEST_DRAFT},
    models::Capacity,
};

#[derive(Clone, Debug)]
pub struct Options {
    pub target: Target,
    /// How the target's ranks share the model.
    pub split: Split,
    /// How many parts each sum is cut into. Bits depend on this, and not on the ranks.
    pub sum_parts: usize,
    /// Whether the weights are random, and made from `config.json` alone.
    pub dummy_weights: bool,
    pub cache_dtype: CacheDtype,
    pub index_dtype: CacheDtype,
    /// Of each data-parallel rank. By default, as the memory allows.
    pub cache_tokens: Option<usize>,
    /// Whether a GPU's cache has a copy in pinned host memory, which then bounds it too.
    pub is_staged: bool,
    /// By default, the model's own.
    pub max_context: Option<usize>,
    /// The most prompt tokens in one step.
    pub chunk_tokens: usize,
    /// The most requests that hold pages at once.
    pub max_running: usize,
    pub max_queued: usize,
    /// Whether it generates tokens. One that only computes prompts needs no CUDA graphs.
    pub decodes: bool,
    pub speculation: Option<Speculation>,
    /// How many snapshots of a request's state the device keeps. At least 2.
    pub snapshots: usize,
    /// A prompt that lacks fewer tokens than this is computed here, even if a peer could do it.
    pub local_prefill_below: usize,
    /// How long a request may wait for pages.
    pub queue_timeout: Duration,
    /// Whether a GPU's kernels are compared with the CPU's before the model is loaded.
    pub self_test: bool,
    /// What a page holds before it is written. Tests use 0xFF, which is NaN in every format.
    pub blank_byte: u8,
    /// Where the digests of host tables are remembered. Without it they are read at each start.
    pub digest_cache: Option<PathBuf>,
    /// Whether the model has host tables. A blueprint sets it.
    pub fetches_rows: bool,
    /// For measurements: only so many of the model's first layers.
    pub layers: Option<usize>,
    /// For measurements: the target's one rank does the work of the first of so many.
    pub looped_ranks: Option<usize>,
}

impl Options {
    /// For one sequence of `tokens`, with the default formats.
    pub fn for_one_sequence(tokens: usize, target: Target) -> Self {
        Self {
            split: Split::Tensor,
            sum_parts: target.ranks(),
            target,
            dummy_weights: false,
            cache_dtype: CacheDtype::Bf16,
            index_dtype: CacheDtype::Bf16,
            cache_tokens: Some(tokens),
            is_staged: false,
            max_context: None,
            chunk_tokens: 256,
            max_running: 1,
            max_queued: 0,
            decodes: true,
            speculation: None,
            snapshots: 2,
            local_prefill_below: 0,
            queue_timeout: Duration::MAX,
            self_test: false,
            blank_byte: 0xFF,
            digest_cache: None,
            fetches_rows: false,
            layers: None,
            looped_ranks: None,
        }
    }

    pub fn parallelism(&self) -> Parallelism {
        Parallelism::new(self.split, self.looped_ranks.unwrap_or(self.target.ranks()))
    }

    /// How many separate caches its ranks have.
    pub(crate) fn caches(&self) -> usize {
        self.parallelism().data_ranks().min(self.target.ranks())
    }

    /// Shares a worker's limits among its data-parallel ranks.
    pub(crate) fn for_one_cache(self) -> Self {
        let share = |count: usize| count.div_ceil(self.parallelism().data_ranks());
        Self {
            chunk_tokens: share(self.chunk_tokens),
            max_running: share(self.max_running),
            snapshots: share(self.snapshots).max(2),
            ..self
        }
    }

    /// A GPU is given its next step while it runs this one, and so is each stage of a pipeline. A
    /// draft or a host table needs the last token on the host, and a CPU has no time to spare.
    pub(crate) fn steps_in_flight(&self) -> usize {
        match (self.parallelism(), &self.target) {
            _ if self.verifies_drafts() => 1,
            (Parallelism { split: Split::Pipeline, ranks }, _) => ranks + 1,
            (_, Target::Cuda(_)) if !(self.fetches_rows && self.decodes) => 2,
            _ => 1,
        }
    }

    /// Whether a step may take tokens that the step before it has yet to draw. A pipeline draws
    /// them on another rank than the one that would need them.
    pub(crate) fn feeds_drawn_tokens(&self) -> bool {
        self.parallelism().split != Split::Pipeline && !self.fetches_rows
    }

    pub(crate) fn drafter(&self) -> Drafter {
        match self.speculation {
            Some(Speculation::Mtp) => Drafter::Mtp,
            Some(Speculation::Dspark) if self.decodes => Drafter::Dspark,
            Some(Speculation::Dspark) => Drafter::DsparkContext,
            _ => Drafter::None,
        }
    }

    pub(crate) fn verifies_drafts(&self) -> bool {
        self.decodes && self.speculation.is_some()
    }

    /// The rows of logits that a step may have for drafts, beyond one for each request. They end
    /// where CUDA graphs do.
    pub(crate) fn draft_rows(&self) -> usize {
        let in_graph = (Bucket::MOST_ROWS / self.parallelism().data_ranks())
            .saturating_sub(self.max_running)
            .max(LONGEST_DRAFT);
        if self.verifies_drafts() { in_graph.min(self.max_running * LONGEST_DRAFT) } else { 0 }
    }

    pub(crate) fn capacity(&self) -> Capacity {
        let logit_rows = self.max_running + self.draft_rows();
        Capacity { tokens: self.chunk_tokens + logit_rows, logit_rows }
    }
}
