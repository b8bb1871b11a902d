//! An index source, which chooses the entries for its own layer and those after it. All its weights
//! are replicated and high-precision.

use std::cmp::Ordering;

use baton_kernels::{Allocator, BackendError, Candidates, Paged, Rope};

use super::{V41Ops, config::Config, sources::Inheritance};
use crate::{
    LoadError,
    loader::Loader,
    models::{Pass, layers::window_attention::Sizes},
};

pub struct Indexer<A: Allocator> {
    /// `[index_n_heads * index_head_dim, q_lora_rank]`.
    wq_b: A::Matrix,
    /// `[index_n_heads, hidden_size]`: gives each head's weight in the score.
    weights_proj: A::Matrix,
    keys: Paged,
    rope: Rope,
    /// Whether it is before the candidate source, is that, or comes after it.
    to_candidate_source: Ordering,
    block_entries: usize,
}

pub struct IndexerBuffers<A: Allocator> {
    /// `[tokens, index_n_heads * index_head_dim]`.
    queries: A::Rows,
    /// `[tokens, index_n_heads]`.
    head_weights: A::Rows,
    /// `[tokens, index_topk]`: the latest source's choice.
    pub topk: A::TopkIndices,
    /// `[tokens, candidate_topk_blocks]`.
    blocks: A::TopkIndices,
}

impl<A: Allocator> IndexerBuffers<A> {
    pub fn new(config: &Config, device: &mut A, tokens: usize) -> Result<Self, BackendError> {
        let Sizes { index_n_heads, index_head_dim, index_topk, .. } = config.attention.sizes;
        Ok(Self {
            queries: device.rows(tokens, index_n_heads * index_head_dim)?,
            head_weights: device.rows(tokens, index_n_heads)?,
            topk: device.topk_indices(tokens, index_topk)?,
            blocks: device.topk_indices(tokens, config.sources.candidate_topk_blocks)?,
        })
    }

    /// The top-k lists that cross between two pipeline stages.
    pub fn lists(&mut self, needed: Inheritance) -> impl Iterator<Item = &mut A::TopkIndices> {
        let topk = needed.selection.then_some(&mut self.topk);
        topk.into_iter().chain(needed.candidates.then_some(&mut self.blocks))
    }
}

impl<A: Allocator> Indexer<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layer: usize,
        keys: Paged,
    ) -> Result<Self, LoadError> {
        let Sizes { q_lora_rank, index_n_heads, index_head_dim, .. } = config.attention.sizes;
        let mut load = |tensor, shape| {
            loader.high_precision(&format!("layers.{layer}.attn.indexer.{tensor}"), shape)
        };
        Ok(Self {
            wq_b: load("wq_b", [index_n_heads * index_head_dim, q_lora_rank])?,
            weights_proj: load(
                "weights_proj",
                [index_n_heads, config.attention.outline.hidden_size],
            )?,
            keys,
            rope: config.attention.rope(index_head_dim),
            to_candidate_source: layer.cmp(&config.sources.candidate),
            block_entries: config.sources.candidate_block_size,
        })
    }
}

impl<B: V41Ops> Indexer<B> {
    pub fn project(&self, pass: &mut Pass<'_, B>, input: &B::Rows, b: &mut IndexerBuffers<B>) {
        // The reference scales the head weights by a constant, which changes no top-k.
        pass.matmul(input, &mut [(&self.weights_proj, &mut b.head_weights)]);
    }

    /// `q_lora` is attention's `[tokens, q_lora_rank]`.
    pub fn select(
        &self,
        pass: &mut Pass<'_, B>,
        q_lora: &B::Rows,
        angles: &B::Rows,
        IndexerBuffers { queries, head_weights, topk, blocks }: &mut IndexerBuffers<B>,
    ) {
        let candidates = match self.to_candidate_source {
            Ordering::Less => Candidates::All,
            Ordering::Equal => Candidates::Proposed(self.block_entries, blocks),
            Ordering::Greater => Candidates::Within(self.block_entries, &*blocks),
        };
        pass.matmul(q_lora, &mut [(&self.wq_b, queries)]);
        pass.index_topk(queries, (angles, self.rope), head_weights, self.keys, candidates, topk);
        pass.trace_topk_indices("index choice", topk);
    }
}
