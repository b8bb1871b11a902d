//! Grouped-query attention (GQA) with RoPE.
//!
//! Query heads are split over the ranks. Every rank computes and caches every KV head, so that all
//! ranks' caches hold the same bytes, and attends only to those that its queries belong to.

use std::ops::Range;

use baton_kernels::{
    Allocator, Backend, BackendError, CacheDtype, Paged, Pairing, Rope, RowFormat, Shapes,
};
use serde::Deserialize;

use super::{
    Sublayer,
    linear::{Linear, RowParallel, parts_buffer, project},
    norm::RmsNorm,
    rope::{RopeConfig, RopeTable},
};
use crate::{
    LoadError,
    cache::PoolSpec,
    checkpoint::JsonFile,
    loader::Loader,
    models::{Outline, Pass},
    rank::Rank,
};

pub struct GqaConfig {
    pub hidden_size: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub has_bias: bool,
    pub rope: RopeConfig,
    pub head_norm: Option<HeadNormConfig>,
}

/// An RMSNorm of each query and each key, before RoPE.
#[derive(Clone, Copy)]
pub struct HeadNormConfig {
    pub eps: f32,
    /// A factor on both norms' weights.
    pub gain: f32,
}

pub struct Qkv<A: Allocator> {
    /// `[heads * head_dim, hidden_size]`, column-parallel.
    q_proj: Linear<A>,
    /// `[kv_heads * head_dim, hidden_size]` each, replicated.
    k_proj: Linear<A>,
    v_proj: Linear<A>,
    /// Of the queries and of the keys.
    head_norms: Option<[RmsNorm<A>; 2]>,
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
    /// The queries and the keys before their norms.
    projected: Option<[A::Rows; 2]>,
    parts: A::Rows,
}

impl GqaConfig {
    pub fn parse(file: &JsonFile, outline: &Outline, rope: RopeConfig) -> Result<Self, LoadError> {
        #[derive(Deserialize)]
        struct Keys {
            num_key_value_heads: Option<u16>,
            head_dim: Option<u16>,
            #[serde(default)]
            attention_bias: bool,
        }

        let keys: Keys = file.parse()?;
        let Outline { hidden_size, num_attention_heads: heads, .. } = *outline;
        let kv_heads = keys.num_key_value_heads.map_or(heads, usize::from);
        let head_dim = keys.head_dim.map_or(hidden_size / heads, usize::from);
        file.require(
            heads.is_multiple_of(kv_heads),
            "num_key_value_heads must divide num_attention_heads",
        )?;
        file.require(head_dim > 0 && head_dim.is_multiple_of(2), "head_dim must be even")?;
        let has_bias = keys.attention_bias;
        Ok(Self { hidden_size, heads, kv_heads, head_dim, has_bias, rope, head_norm: None })
    }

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
            head_norms: self.load_head_norms(loader, prefix)?,
        })
    }

    fn load_head_norms<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        prefix: &str,
    ) -> Result<Option<[RmsNorm<A>; 2]>, LoadError> {
        let Some(HeadNormConfig { eps, gain }) = self.head_norm else { return Ok(None) };
        let mut load = |name| {
            RmsNorm::load_scaled(loader, &format!("{prefix}.{name}"), self.head_dim, eps, gain)
        };
        Ok(Some([load("q_norm")?, load("k_norm")?]))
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
            projected: match self.head_norm {
                Some(_) => Some([device.rows(tokens, q_width)?, device.rows(tokens, kv_width)?]),
                None => None,
            },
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
        GqaBuffers { rope, query, attended, key, value, projected, parts }: &mut GqaBuffers<B>,
        out: &mut B::Rows,
    ) {
        let Qkv { q_proj, k_proj, v_proj, head_norms } = &self.qkv;
        if let (Some([q_norm, k_norm]), Some([raw_query, raw_key])) = (head_norms, projected) {
            project(pass, input, [(q_proj, raw_query), (k_proj, raw_key), (v_proj, value)]);
            q_norm.forward(pass, raw_query, query);
            k_norm.forward(pass, raw_key, key);
        } else {
            project(pass, input, [(q_proj, query), (k_proj, key), (v_proj, value)]);
        }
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
