//! The indexer of DeepSeek sparse attention (DSA), which chooses the top-k tokens to attend to.
//!
//! It has a small key for each token (index-K), in a pool of its own. Its weights are replicated
//! and high-precision, so that every rank makes the same choice and rounding seldom flips it.

use baton_kernels::{
    Allocator, Backend, BackendError, CacheDtype, Candidates, IndexerOps, Paged, Pairing, Rope,
    RowFormat,
};

use super::norm::RmsNorm;
use crate::{LoadError, loader::Loader, models::Pass};

/// The key's LayerNorm has this epsilon, whatever `rms_norm_eps` is.
const NORM_EPS: f32 = 1e-6;

#[derive(Clone, Copy)]
pub struct IndexerConfig {
    pub hidden_size: usize,
    pub q_lora_rank: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub topk: usize,
}

pub struct Indexer<A: Allocator> {
    /// `[heads * head_dim, q_lora_rank]`.
    wq_b: A::Matrix,
    /// `[head_dim, hidden_size]`.
    wk: A::Matrix,
    /// With the mean subtracted before and the bias added after, this is a LayerNorm.
    k_norm: RmsNorm<A>,
    k_norm_bias: A::Vector,
    /// `[heads, hidden_size]`: gives each head's weight in the score.
    weights_proj: A::Matrix,
    k_cache: Paged,
    rope: Rope,
}

pub struct IndexerBuffers<A: Allocator> {
    /// `[tokens, head_dim]`, before and after the norm.
    raw_key: A::Rows,
    key: A::Rows,
    /// `[tokens, heads * head_dim]`.
    queries: A::Rows,
    /// `[tokens, heads]`.
    head_weights: A::Rows,
    /// `[tokens, topk]`. A layer with no indexer finds here the choice of the last one that had.
    pub topk: A::TopkIndices,
}

impl IndexerConfig {
    pub fn row(&self, dtype: CacheDtype) -> RowFormat {
        RowFormat { dtype, width: self.head_dim, bf16_tail: 0 }
    }

    pub fn load<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        prefix: &str,
        k_cache: Paged,
    ) -> Result<Indexer<A>, LoadError> {
        let Self { hidden_size, q_lora_rank, heads, head_dim, .. } = *self;
        let name = |tensor| format!("{prefix}.{tensor}");
        Ok(Indexer {
            wq_b: loader.high_precision(&name("wq_b"), [heads * head_dim, q_lora_rank])?,
            wk: loader.high_precision(&name("wk"), [head_dim, hidden_size])?,
            k_norm: RmsNorm::load(loader, &name("k_norm"), head_dim, NORM_EPS)?,
            k_norm_bias: loader.vector(&name("k_norm.bias"), &[head_dim])?,
            weights_proj: loader.high_precision(&name("weights_proj"), [heads, hidden_size])?,
            k_cache,
            rope: Rope::leading(head_dim, Pairing::Interleaved),
        })
    }

    pub fn buffers<A: Allocator>(
        &self,
        device: &mut A,
        tokens: usize,
    ) -> Result<IndexerBuffers<A>, BackendError> {
        Ok(IndexerBuffers {
            raw_key: device.rows(tokens, self.head_dim)?,
            key: device.rows(tokens, self.head_dim)?,
            queries: device.rows(tokens, self.heads * self.head_dim)?,
            head_weights: device.rows(tokens, self.heads)?,
            topk: device.topk_indices(tokens, self.topk)?,
        })
    }
}

impl<B: Backend + IndexerOps> Indexer<B> {
    pub fn project(
        &self,
        pass: &mut Pass<'_, B>,
        input: &B::Rows,
        buffers: &mut IndexerBuffers<B>,
    ) {
        let IndexerBuffers { raw_key, head_weights, .. } = buffers;
        // The reference scales the head weights by a constant, which changes no top-k.
        pass.matmul(input, &mut [(&self.wk, raw_key), (&self.weights_proj, head_weights)]);
    }

    /// Caches each token's key, after [`project`](Self::project).
    pub fn store_key(
        &self,
        pass: &mut Pass<'_, B>,
        angles: &B::Rows,
        buffers: &mut IndexerBuffers<B>,
    ) {
        let IndexerBuffers { raw_key, key, .. } = buffers;
        pass.subtract_mean(raw_key);
        self.k_norm.forward(pass, raw_key, key);
        pass.add_bias(key, &self.k_norm_bias);
        pass.rope(key, angles, self.rope);
        pass.trace("index key", key);
        pass.store(key, self.k_cache);
    }

    /// Finds each token's top-k indices. `q_lora` is attention's `[tokens, q_lora_rank]`.
    pub fn select(
        &self,
        pass: &mut Pass<'_, B>,
        q_lora: &B::Rows,
        angles: &B::Rows,
        IndexerBuffers { queries, head_weights, topk, .. }: &mut IndexerBuffers<B>,
    ) {
        pass.matmul(q_lora, &mut [(&self.wq_b, queries)]);
        pass.index_topk(
            queries,
            (angles, self.rope),
            head_weights,
            self.k_cache,
            Candidates::All,
            topk,
        );
        pass.trace_topk_indices("index choice", topk);
    }
}
