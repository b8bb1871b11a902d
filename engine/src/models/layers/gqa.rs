//! Grouped-query attention (GQA) with RoPE.
//!
//! Query heads are split over the ranks. Every rank computes and caches every KV head, so that all
//! ranks' caches hold the same bytes, and attends only to those that its queries belong to.

use std::ops::Range;

use baton_kernels::{
    Allocator, Backend, BackendError, CacheDtype, Paged, Pairing, Rope, RowFormat, Shapes,
};

use super::{
    Sublayer,
    linear::{Linear, RowParallel, parts_buffer, project},
    rope::{RopeConfig, RopeTable},
};
use crate::{LoadError, cache::PoolSpec, loader::Loader, models::Pass, rank::Rank};

pub struct GqaConfig {
    pub hidden_size: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub has_bias: bool,
    pub rope: RopeConfig,
}

pub struct Qkv<A: Allocator> {
    /// `[heads * head_dim, hidden_size]`, column-parallel.
    q_proj: Linear<A>,
    /// `[kv_heads * head_dim, hidden_size]` each, replicated.
    k_proj: Linear<A>,
    v_proj: Linear<A>,
}

pub struct Gqa<A: Allocator> {
    qkv: Qkv<A>,
    /// `[hidden_size, heads * head_dim]`, row-parallel.
    o_proj: RowParallel<A>,
    k_cache: Paged,
    v_cache: Paged,
    /// The KV heads that this rank's queries read.
    local_kv_heads: Range<usize>,
    rope: Rope,
}

pub struct GqaBuffers<A: Allocator> {
    pub rope: RopeTable<A>,
    /// `[tokens, local heads * head_dim]` each.
    query: A::Rows,
    attended: A::Rows,
    /// `[tokens, kv_heads * head_dim]` each.
    key: A::Rows,
    value: A::Rows,
    parts: A::Rows,
}

impl GqaConfig {
    pub fn can_split(&self, ranks: usize) -> bool {
        self.kv_heads.is_multiple_of(ranks)
    }

    /// The pools of the keys and of the values.
    pub fn pools(&self, layers: Range<usize>, dtype: CacheDtype) -> [PoolSpec; 2] {
        let row = self.row(dtype);
        ["k", "v"].map(|name| PoolSpec {
            name,
            layers: layers.clone(),
            tokens_per_entry: 1,
            heads: self.kv_heads,
            row,
        })
    }

    pub fn shapes(&self, dtype: CacheDtype) -> Shapes {
        Shapes { keys: self.row(dtype), value_width: self.head_dim, index_keys: None }
    }

    fn row(&self, dtype: CacheDtype) -> RowFormat {
        RowFormat { dtype, width: self.head_dim, bf16_tail: 0 }
    }

    /// Loads the input projections, which [`load_output`](Self::load_output) makes a layer of.
    pub fn load_qkv<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        prefix: &str,
    ) -> Result<Qkv<A>, LoadError> {
        let q_width = self.heads * self.head_dim;
        let kv_width = self.kv_heads * self.head_dim;
        let q_shard = loader.rank.dense.of(q_width);
        let mut load = |name, outputs, shard| {
            let name = format!("{prefix}.{name}");
            let shape = [outputs, self.hidden_size];
            Linear::column_parallel(loader, &name, shape, (shard, self.head_dim), self.has_bias)
        };
        Ok(Qkv {
            k_proj: load("k_proj", kv_width, 0..kv_width)?,
            v_proj: load("v_proj", kv_width, 0..kv_width)?,
            q_proj: load("q_proj", q_width, q_shard)?,
        })
    }

    /// The caches are this layer's parts of the two [`pools`](Self::pools).
    pub fn load_output<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        prefix: &str,
        qkv: Qkv<A>,
        [k_cache, v_cache]: [Paged; 2],
    ) -> Result<Gqa<A>, LoadError> {
        let name = format!("{prefix}.o_proj");
        let q_width = self.heads * self.head_dim;
        let shape = [self.hidden_size, q_width];
        let cuts = loader.rank.dense.cuts(q_width);
        Ok(Gqa {
            qkv,
            o_proj: RowParallel::load(loader, &name, shape, cuts, self.has_bias)?,
            k_cache,
            v_cache,
            local_kv_heads: loader.rank.dense.of(self.kv_heads),
            rope: Rope::leading(self.head_dim, Pairing::Halves),
        })
    }

    pub fn buffers<A: Allocator>(
        &self,
        device: &mut A,
        rank: Rank,
        tokens: usize,
    ) -> Result<GqaBuffers<A>, BackendError> {
        let q_width = self.heads / rank.dense.ranks * self.head_dim;
        let kv_width = self.kv_heads * self.head_dim;
        Ok(GqaBuffers {
            rope: self.rope.table(device, tokens, self.head_dim)?,
            query: device.rows(tokens, q_width)?,
            attended: device.rounded_rows(tokens, q_width)?,
            key: device.rows(tokens, kv_width)?,
            value: device.rows(tokens, kv_width)?,
            parts: parts_buffer(device, rank.dense, [tokens, self.hidden_size])?,
        })
    }
}

impl<B: Backend> Sublayer<B> for Gqa<B> {
    type Buffers = GqaBuffers<B>;

    fn forward(
        &self,
        pass: &mut Pass<'_, B>,
        input: &B::Rows,
        GqaBuffers { rope, query, attended, key, value, parts }: &mut GqaBuffers<B>,
        out: &mut B::Rows,
    ) {
        let Qkv { q_proj, k_proj, v_proj } = &self.qkv;
        project(pass, input, [(q_proj, query), (k_proj, key), (v_proj, value)]);
        pass.rope(query, &rope.angles, self.rope);
        pass.rope(key, &rope.angles, self.rope);
        pass.trace("query", query);
        pass.trace("key", key);
        pass.trace("value", value);
        pass.store(key, self.k_cache);
        pass.store(value, self.v_cache);
        if pass.ends_with_cache() {
            return;
        }

        let keys = self.k_cache.narrowed(self.local_kv_heads.clone());
        let values = self.v_cache.narrowed(self.local_kv_heads.clone());
        pass.attend_gqa(query, keys, values, attended);
        pass.trace("attention", attended);
        self.o_proj.forward(pass, attended, parts, out);
        pass.trace("attention output", out);
    }
}
