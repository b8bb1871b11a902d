//! Multi-head latent attention (MLA), over all tokens or over those that an indexer chooses.
//!
//! The cache has one row for each token, which all heads share:
//!
//! ```text
//! | kv latent: kv_lora_rank | k_rope: qk_rope_head_dim |
//! |<------- value --------->|
//! |<---------------------- key ----------------------->|
//! ```
//!
//! `kv_b_proj`, which would expand the latent to each head's key and value, is absorbed: its key
//! half is applied to the queries and its value half to the result. Heads are split over the ranks.

use std::ops::Range;

use baton_kernels::{
    Allocator, Backend, BackendError, CacheDtype, IndexerOps, MlaInputs, MlaOps, Paged, Pairing,
    Rope, RowFormat, Shapes, Weights,
};

use super::{
    Sublayer,
    indexer::{Indexer, IndexerBuffers, IndexerConfig},
    linear::{RowParallel, parts_buffer},
    norm::RmsNorm,
    rope::{RopeConfig, RopeTable},
};
use crate::{LoadError, Options, cache::PoolSpec, loader::Loader, models::Pass, rank::Rank};

pub struct MlaConfig {
    pub hidden_size: usize,
    pub heads: usize,
    pub q_lora_rank: usize,
    pub kv_lora_rank: usize,
    pub qk_nope_head_dim: usize,
    pub qk_rope_head_dim: usize,
    pub v_head_dim: usize,
    /// Of the two latents' norms.
    pub norm_eps: f32,
    pub rope: RopeConfig,
    /// With this, attention is sparse, and the first layer must have an indexer.
    pub indexer: Option<IndexerConfig>,
}

pub struct Mla<A: Allocator> {
    /// `[q_lora_rank, hidden_size]`, replicated. It feeds the indexer, so it is high-precision.
    q_a_proj: A::Matrix,
    q_a_norm: RmsNorm<A>,
    /// `[heads * (qk_nope_head_dim + qk_rope_head_dim), q_lora_rank]`, column-parallel.
    q_b_proj: A::Matrix,
    /// The first rows of `kv_a_proj_with_mqa`: `[kv_lora_rank, hidden_size]`, replicated.
    kv_a_proj: A::Matrix,
    /// Its last rows: `[qk_rope_head_dim, hidden_size]`, replicated.
    k_rope_proj: A::Matrix,
    kv_a_norm: RmsNorm<A>,
    /// The key half of `kv_b_proj`: `[kv_lora_rank, qk_nope_head_dim]` for each local head.
    w_uk: A::Stack,
    /// Its value half: `[v_head_dim, kv_lora_rank]` for each local head.
    w_uv: A::Stack,
    /// `[hidden_size, heads * v_head_dim]`, row-parallel.
    o_proj: RowParallel<A>,
    indexer: Option<Indexer<A>>,
    kv_cache: Paged,
    local_heads: usize,
    rope: Rope,
    softmax_scale: f32,
}

/// A `raw_` buffer holds the input of a norm.
pub struct MlaBuffers<A: Allocator> {
    pub rope: RopeTable<A>,
    /// `[tokens, q_lora_rank]` each.
    raw_q_lora: A::Rows,
    q_lora: A::Rows,
    /// `[tokens, local heads * (qk_nope_head_dim + qk_rope_head_dim)]`, and its two parts.
    q: A::Rows,
    q_nope: A::Rows,
    q_rope: A::Rows,
    /// `[tokens, local heads * kv_lora_rank]`: the absorbed `q_nope`, and then attention's result.
    latent_heads: A::Rows,
    /// `[tokens, local heads * (kv_lora_rank + qk_rope_head_dim)]`.
    absorbed_q: A::Rows,
    /// `[tokens, kv_lora_rank]` each.
    raw_kv_latent: A::Rows,
    kv_latent: A::Rows,
    /// `[tokens, qk_rope_head_dim]`.
    k_rope: A::Rows,
    /// `[tokens, kv_lora_rank + qk_rope_head_dim]`: what is cached.
    kv: A::Rows,
    /// `[tokens, local heads * v_head_dim]`.
    values: A::Rows,
    parts: A::Rows,
    indexer: Option<IndexerBuffers<A>>,
}

impl MlaConfig {
    pub fn can_split(&self, ranks: usize) -> bool {
        self.heads.is_multiple_of(ranks)
    }

    /// The pool of the KV rows, and then, if attention is sparse, that of the index keys.
    pub fn pools(
        &self,
        layers: Range<usize>,
        indexed_layers: Range<usize>,
        options: &Options,
    ) -> Vec<PoolSpec> {
        let pool =
            |name, layers, row| PoolSpec { name, layers, tokens_per_entry: 1, heads: 1, row };
        let mut pools = vec![pool("kv", layers, self.row(options.cache_dtype))];
        if let Some(indexer) = &self.indexer {
            pools.push(pool("index_k", indexed_layers, indexer.row(options.index_dtype)));
        }
        pools
    }

    pub fn shapes(&self, options: &Options) -> Shapes {
        Shapes {
            keys: self.row(options.cache_dtype),
            value_width: self.kv_lora_rank,
            index_keys: self.indexer.map(|indexer| indexer.row(options.index_dtype)),
        }
    }

    fn row(&self, dtype: CacheDtype) -> RowFormat {
        let bf16_tail = self.qk_rope_head_dim;
        RowFormat { dtype, width: self.kv_lora_rank + bf16_tail, bf16_tail }
    }

    /// The caches are this layer's parts of the [`pools`](Self::pools). A sparse layer without an
    /// `index_cache` has no indexer, and reuses the top-k indices of the last layer that has one.
    pub fn load<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        prefix: &str,
        kv_cache: Paged,
        index_cache: Option<Paged>,
    ) -> Result<Mla<A>, LoadError> {
        let Self { hidden_size, heads, q_lora_rank, kv_lora_rank, .. } = *self;
        let name = |tensor| format!("{prefix}.{tensor}");
        let rank = loader.rank;
        let qk_head_dim = self.qk_nope_head_dim + self.qk_rope_head_dim;
        let q_width = heads * qk_head_dim;
        let v_width = heads * self.v_head_dim;

        let [kv_a_proj, k_rope_proj] = self.load_kv_a(loader, &name("kv_a_proj_with_mqa"))?;
        let [w_uk, w_uv] = self.load_kv_b(loader, &name("kv_b_proj"))?;
        let indexer = self.indexer.zip(index_cache);
        let indexer = indexer.map(|(config, cache)| config.load(loader, &name("indexer"), cache));
        Ok(Mla {
            kv_a_proj,
            k_rope_proj,
            w_uk,
            w_uv,
            indexer: indexer.transpose()?,
            q_a_proj: loader.high_precision(&name("q_a_proj"), [q_lora_rank, hidden_size])?,
            q_a_norm: RmsNorm::load(loader, &name("q_a_layernorm"), q_lora_rank, self.norm_eps)?,
            q_b_proj: loader.column_parallel(
                &name("q_b_proj"),
                [q_width, q_lora_rank],
                rank.dense.of(q_width),
                qk_head_dim,
            )?,
            kv_a_norm: RmsNorm::load(loader, &name("kv_a_layernorm"), kv_lora_rank, self.norm_eps)?,
            o_proj: RowParallel::load(
                loader,
                &name("o_proj"),
                [hidden_size, v_width],
                rank.dense.cuts(v_width),
                false,
            )?,
            kv_cache,
            local_heads: heads / rank.dense.ranks,
            rope: Rope::leading(self.qk_rope_head_dim, Pairing::Interleaved),
            softmax_scale: 1.0 / (qk_head_dim as f32).sqrt(),
        })
    }

    /// Splits `kv_a_proj_with_mqa` into the projections of the KV latent and of the rotary key.
    fn load_kv_a<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        name: &str,
    ) -> Result<[A::Matrix; 2], LoadError> {
        let outputs = self.kv_lora_rank + self.qk_rope_head_dim;
        loader.pack_matrix(name, [outputs, self.hidden_size], |device, both: &Weights<'_>| {
            let latent = device.matrix(&both.rows(0..self.kv_lora_rank).high_precision())?;
            let rope = device.matrix(&both.rows(self.kv_lora_rank..outputs).high_precision())?;
            Ok([latent, rope])
        })
    }

    /// Splits `kv_b_proj` into each local head's transposed key half and its value half.
    fn load_kv_b<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        name: &str,
    ) -> Result<[A::Stack; 2], LoadError> {
        let head_outputs = self.qk_nope_head_dim + self.v_head_dim;
        let shape = [self.heads * head_outputs, self.kv_lora_rank];
        let local_heads = loader.rank.dense.of(self.heads);
        loader.pack_matrix(name, shape, |device, all: &Weights<'_>| {
            let mut w_uk = Vec::new();
            let mut w_uv = Vec::new();
            for start in local_heads.map(|head| head * head_outputs) {
                let middle = start + self.qk_nope_head_dim;
                w_uk.push(device.matrix(&all.rows(start..middle).transposed())?);
                w_uv.push(device.matrix(&all.rows(middle..start + head_outputs))?);
            }
            Ok([device.stack(w_uk)?, device.stack(w_uv)?])
        })
    }

    pub fn buffers<A: Allocator>(
        &self,
        device: &mut A,
        rank: Rank,
        tokens: usize,
    ) -> Result<MlaBuffers<A>, BackendError> {
        let Self { kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, .. } = *self;
        let heads = self.heads / rank.dense.ranks;
        let mut rounded = |width| device.rounded_rows(tokens, heads * width);
        let [q_nope, latent_heads] = [rounded(qk_nope_head_dim)?, rounded(kv_lora_rank)?];
        let [absorbed_q, values] =
            [rounded(kv_lora_rank + qk_rope_head_dim)?, rounded(self.v_head_dim)?];
        let mut rows = |width| device.rows(tokens, width);
        Ok(MlaBuffers {
            q_nope,
            latent_heads,
            absorbed_q,
            values,
            raw_q_lora: rows(self.q_lora_rank)?,
            q_lora: rows(self.q_lora_rank)?,
            q: rows(heads * (qk_nope_head_dim + qk_rope_head_dim))?,
            q_rope: rows(heads * qk_rope_head_dim)?,
            raw_kv_latent: rows(kv_lora_rank)?,
            kv_latent: rows(kv_lora_rank)?,
            k_rope: rows(qk_rope_head_dim)?,
            kv: rows(kv_lora_rank + qk_rope_head_dim)?,
            parts: parts_buffer(device, rank.dense, [tokens, self.hidden_size])?,
            rope: self.rope.table(device, tokens, qk_rope_head_dim)?,
            indexer: self.indexer.map(|indexer| indexer.buffers(device, tokens)).transpose()?,
        })
    }
}

impl<A: Allocator> MlaBuffers<A> {
    /// The choice of the last layer that had an indexer.
    pub fn topk(&mut self) -> Option<&mut A::TopkIndices> {
        self.indexer.as_mut().map(|indexer| &mut indexer.topk)
    }
}

impl<B: Backend + MlaOps + IndexerOps> Sublayer<B> for Mla<B> {
    type Buffers = MlaBuffers<B>;

    fn forward(
        &self,
        pass: &mut Pass<'_, B>,
        input: &B::Rows,
        b: &mut MlaBuffers<B>,
        out: &mut B::Rows,
    ) {
        let projections = &mut [
            (&self.q_a_proj, &mut b.raw_q_lora),
            (&self.kv_a_proj, &mut b.raw_kv_latent),
            (&self.k_rope_proj, &mut b.k_rope),
        ];
        pass.matmul(input, projections);
        if let Some((indexer, buffers)) = self.indexer.as_ref().zip(b.indexer.as_mut()) {
            indexer.project(pass, input, buffers);
        }
        self.kv_a_norm.forward(pass, &b.raw_kv_latent, &mut b.kv_latent);
        pass.rope(&mut b.k_rope, &b.rope.angles, self.rope);
        pass.join([&b.kv_latent, &b.k_rope], 1, &mut b.kv);
        pass.trace("latent row", &b.kv);
        pass.store(&b.kv, self.kv_cache);
        if let Some((indexer, buffers)) = self.indexer.as_ref().zip(b.indexer.as_mut()) {
            indexer.store_key(pass, &b.rope.angles, buffers);
        }
        if !pass.ends_with_cache() {
            self.attend(pass, b, out);
        }
    }
}

impl<B: Backend + MlaOps + IndexerOps> Mla<B> {
    fn attend(&self, pass: &mut Pass<'_, B>, b: &mut MlaBuffers<B>, out: &mut B::Rows) {
        let heads = self.local_heads;
        self.q_a_norm.forward(pass, &b.raw_q_lora, &mut b.q_lora);
        pass.matmul(&b.q_lora, &mut [(&self.q_b_proj, &mut b.q)]);
        pass.split(&b.q, heads, [&mut b.q_nope, &mut b.q_rope]);
        pass.rope(&mut b.q_rope, &b.rope.angles, self.rope);
        pass.matmul_groups(&b.q_nope, &self.w_uk, &mut b.latent_heads);
        pass.join([&b.latent_heads, &b.q_rope], heads, &mut b.absorbed_q);
        pass.trace("query", &b.absorbed_q);
        if let Some((indexer, buffers)) = self.indexer.as_ref().zip(b.indexer.as_mut()) {
            indexer.select(pass, &b.q_lora, &b.rope.angles, buffers);
        }

        let attention = MlaInputs {
            entries: Some(self.kv_cache),
            topk: b.indexer.as_ref().map(|indexer| &indexer.topk),
            ..MlaInputs::plain(heads, self.softmax_scale)
        };
        pass.attend_mla(&mut b.absorbed_q, &attention, &mut b.latent_heads);
        pass.trace("attention", &b.latent_heads);
        pass.matmul_groups(&b.latent_heads, &self.w_uv, &mut b.values);
        self.o_proj.forward(pass, &b.values, &mut b.parts, out);
        pass.trace("attention output", out);
    }
}
