//! The indexer of a CSA layer, which chooses the top-k compressed entries to attend to.
//!
//! Its keys (index-K) come from a compressor of its own. All its weights are replicated.

use baton_kernels::{Allocator, BackendError, Candidates, Carry};

use super::{
    V4Ops,
    compressor::{Compressor, CompressorBuffers},
    config::{CARRY_STATE, CSA, Config, INDEX_POOL},
};
use crate::{
    Layout, LoadError,
    loader::Loader,
    models::{Pass, layers::window_attention::Sizes},
};

pub struct Indexer<A: Allocator> {
    compressor: Compressor<A>,
    /// `[index_n_heads * index_head_dim, q_lora_rank]`, high-precision.
    wq_b: A::Matrix,
    /// `[index_n_heads, hidden_size]`, high-precision: gives each head's weight in the score.
    weights_proj: A::Matrix,
}

pub struct IndexerBuffers<A: Allocator> {
    compressor: CompressorBuffers<A>,
    /// `[tokens, index_n_heads * index_head_dim]`.
    queries: A::Rows,
    /// `[tokens, index_n_heads]`.
    head_weights: A::Rows,
    /// `[tokens, index_topk]`.
    pub topk: A::TopkIndices,
}

impl<A: Allocator> IndexerBuffers<A> {
    pub fn new(keys: &Sizes, device: &mut A, tokens: usize) -> Result<Self, BackendError> {
        Ok(Self {
            compressor: CompressorBuffers::new(device, tokens, CSA, keys.index_head_dim)?,
            queries: device.rows(tokens, keys.index_n_heads * keys.index_head_dim)?,
            head_weights: device.rows(tokens, keys.index_n_heads)?,
            topk: device.topk_indices(tokens, keys.index_topk)?,
        })
    }
}

impl<A: Allocator> Indexer<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        layer: usize,
    ) -> Result<Self, LoadError> {
        let Sizes { head_dim, q_lora_rank, index_n_heads, index_head_dim, .. } =
            config.attention.sizes;
        let prefix = format!("{}.attn.indexer", config.attention.prefix(layer));
        let cache = layout.paged(INDEX_POOL, config.count_below(layer, CSA));
        let state =
            layout.slotted(CARRY_STATE, config.carry_below(layer) + Carry::bytes(head_dim, true));
        let wq_b_shape = [index_n_heads * index_head_dim, q_lora_rank];
        let weights_shape = [index_n_heads, config.attention.outline.hidden_size];
        Ok(Self {
            compressor: Compressor::load(config, loader, &prefix, cache, state)?,
            wq_b: loader.high_precision(&format!("{prefix}.wq_b"), wq_b_shape)?,
            weights_proj: loader
                .high_precision(&format!("{prefix}.weights_proj"), weights_shape)?,
        })
    }
}

impl<B: V4Ops> Indexer<B> {
    pub fn project(&self, pass: &mut Pass<'_, B>, input: &B::Rows, b: &mut IndexerBuffers<B>) {
        self.compressor.project(pass, input, &mut b.compressor);
        // The reference scales the head weights by a constant, which changes no top-k.
        pass.matmul(input, &mut [(&self.weights_proj, &mut b.head_weights)]);
    }

    /// `group_angles` are those of the first token of each token's group.
    pub fn store_keys(
        &self,
        pass: &mut Pass<'_, B>,
        group_angles: &B::Rows,
        b: &mut IndexerBuffers<B>,
    ) {
        self.compressor.store(pass, group_angles, &mut b.compressor);
        pass.trace("index key", &b.compressor.entry);
    }

    pub fn store_carry(&self, pass: &mut Pass<'_, B>, b: &IndexerBuffers<B>) {
        self.compressor.store_carry(pass, &b.compressor);
    }

    /// Finds each token's top-k indices. `q_lora` is attention's `[tokens, q_lora_rank]`.
    pub fn select(
        &self,
        pass: &mut Pass<'_, B>,
        q_lora: &B::Rows,
        angles: &B::Rows,
        IndexerBuffers { queries, head_weights, topk, .. }: &mut IndexerBuffers<B>,
    ) {
        let Compressor { rope, cache, .. } = self.compressor;
        pass.matmul(q_lora, &mut [(&self.wq_b, queries)]);
        pass.index_topk(queries, (angles, rope), head_weights, cache, Candidates::All, topk);
        pass.trace_topk_indices("index choice", topk);
    }
}
