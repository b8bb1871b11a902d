//! V4's attention: over a sliding window and, in most layers, over compressed entries too.
//!
//! | Ratio | Beside its window, a token attends to |
//! | --- | --- |
//! | 0 | nothing |
//! | 4 (CSA) | the top-k entries that the indexer chooses |
//! | 128 (HCA) | every complete entry |
//!
//! All heads share one row of `head_dim` for each token or entry, as both key and value. Heads are
//! split over the ranks.

use baton_kernels::{Allocator, BackendError, MlaInputs, Rope, Window};

use super::{
    V4Ops,
    compressor::{Compressor, CompressorBuffers},
    config::*,
    indexer::{Indexer, IndexerBuffers},
};
use crate::{
    Layout, LoadError,
    loader::Loader,
    models::{
        Outline, Pass,
        layers::{
            Sublayer,
            linear::{RowParallel, parts_buffer},
            norm::RmsNorm,
            rope::RopeTable,
        },
    },
    rank::Rank,
};

pub struct Attention<A: Allocator> {
    /// `[q_lora_rank, hidden_size]`, replicated. It feeds the indexer, so it is high-precision.
    wq_a: A::Matrix,
    q_norm: RmsNorm<A>,
    /// `[heads * head_dim, q_lora_rank]`, column-parallel.
    wq_b: A::Matrix,
    /// `[head_dim, hidden_size]`, replicated.
    wkv: A::Matrix,
    kv_norm: RmsNorm<A>,
    /// `[heads]`, split as the heads are.
    attn_sink: A::Vector,
    /// `[o_lora_rank, heads * head_dim / o_groups]` for each of this rank's groups of heads.
    wo_a: A::Stack,
    /// `[hidden_size, o_groups * o_lora_rank]`, row-parallel.
    wo_b: RowParallel<A>,
    window: Window,
    /// In a block of DSpark, the rows of each sequence, which are never stored. Otherwise 0.
    block_tokens: usize,
    compressor: Option<Compressor<A>>,
    indexer: Option<Indexer<A>>,
    local_heads: usize,
    rope: Rope,
    eps: f32,
}

/// A `raw_` buffer holds the input of a norm.
pub struct AttentionBuffers<A: Allocator> {
    window_rope: RopeTable<A>,
    compressed_rope: RopeTable<A>,
    csa: Compression<A>,
    hca: Compression<A>,
    indexer: IndexerBuffers<A>,
    /// `[tokens, q_lora_rank]` each.
    raw_q_lora: A::Rows,
    q_lora: A::Rows,
    /// `[tokens, local heads * head_dim]` each.
    queries: A::Rows,
    attended: A::Rows,
    /// `[tokens, head_dim]` each.
    raw_kv: A::Rows,
    kv: A::Rows,
    /// `[tokens, local groups * o_lora_rank]`.
    o_lora: A::Rows,
    parts: A::Rows,
}

/// The buffers of the layers with one compression ratio.
struct Compression<A: Allocator> {
    /// `[tokens, qk_rope_head_dim]`: the RoPE angles of the first token of each token's group.
    group_angles: A::Rows,
    compressor: CompressorBuffers<A>,
}

impl<A: Allocator> AttentionBuffers<A> {
    pub fn new(
        config: &Config,
        device: &mut A,
        rank: Rank,
        tokens: usize,
    ) -> Result<Self, BackendError> {
        let Keys { head_dim, qk_rope_head_dim, q_lora_rank, o_groups, o_lora_rank, .. } =
            config.keys;
        let q_width = config.outline.num_attention_heads / rank.dense.ranks * head_dim;
        let mut compression = |ratio| {
            let group_angles = device.rows(tokens, qk_rope_head_dim)?;
            let compressor = CompressorBuffers::new(device, tokens, ratio, head_dim)?;
            Ok::<_, BackendError>(Compression { group_angles, compressor })
        };
        Ok(Self {
            csa: compression(CSA)?,
            hca: compression(HCA)?,
            window_rope: config.window_rope.table(device, tokens, qk_rope_head_dim)?,
            compressed_rope: config.compressed_rope.table(device, tokens, qk_rope_head_dim)?,
            indexer: IndexerBuffers::new(&config.keys, device, tokens)?,
            raw_q_lora: device.rows(tokens, q_lora_rank)?,
            q_lora: device.rows(tokens, q_lora_rank)?,
            queries: device.rounded_rows(tokens, q_width)?,
            attended: device.rounded_rows(tokens, q_width)?,
            raw_kv: device.rows(tokens, head_dim)?,
            kv: device.rows(tokens, head_dim)?,
            parts: parts_buffer(device, rank.dense, [tokens, config.outline.hidden_size])?,
            o_lora: device.rounded_rows(tokens, o_groups / rank.dense.ranks * o_lora_rank)?,
        })
    }
}

impl<B: V4Ops> AttentionBuffers<B> {
    /// Computes the RoPE angles that all layers share.
    pub fn fill_angles(&mut self, pass: &mut Pass<'_, B>) {
        self.window_rope.fill(pass);
        self.compressed_rope.fill(pass);
        self.compressed_rope.fill_grouped(pass, CSA, &mut self.csa.group_angles);
        self.compressed_rope.fill_grouped(pass, HCA, &mut self.hca.group_angles);
    }

    /// Those of the layers that have only their sliding window.
    pub fn window_angles(&self) -> &B::Rows {
        &self.window_rope.angles
    }
}

impl<A: Allocator> Attention<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        layer: usize,
    ) -> Result<Self, LoadError> {
        let Keys { head_dim, q_lora_rank, o_groups, o_lora_rank, .. } = config.keys;
        let Outline { hidden_size, num_attention_heads: heads, rms_norm_eps: eps, .. } =
            config.outline;
        let prefix = config.prefix(layer) + ".attn";
        let name = |tensor| format!("{prefix}.{tensor}");
        let rank = loader.rank;
        let ratio = config.ratio(layer);
        let q_width = heads * head_dim;
        let o_width = o_groups * o_lora_rank;
        let dspark = config.dspark.as_ref().filter(|_| config.drafter_layers().contains(&layer));

        let compressor = (ratio > 0).then(|| {
            let pool = if ratio == CSA { CSA_POOL } else { HCA_POOL };
            let cache = layout.paged(pool, config.count_below(layer, ratio));
            let state = layout.slotted(CARRY_STATE, config.carry_below(layer));
            Compressor::load(config, loader, &prefix, cache, state)
        });
        let compressor = compressor.transpose()?;
        let indexer = (ratio == CSA).then(|| Indexer::load(config, loader, layout, layer));
        let wo_a_shape = [o_width, q_width / o_groups];
        Ok(Self {
            compressor,
            indexer: indexer.transpose()?,
            wq_a: loader.high_precision(&name("wq_a"), [q_lora_rank, hidden_size])?,
            q_norm: RmsNorm::load(loader, &name("q_norm"), q_lora_rank, eps)?,
            wq_b: loader.column_parallel(
                &name("wq_b"),
                [q_width, q_lora_rank],
                rank.dense.of(q_width),
                head_dim,
            )?,
            wkv: loader.matrix(&name("wkv"), [head_dim, hidden_size])?,
            kv_norm: RmsNorm::load(loader, &name("kv_norm"), head_dim, eps)?,
            attn_sink: loader.vector_shard(&name("attn_sink"), &[heads], rank.dense.of(heads))?,
            wo_a: loader.pack_matrix(&name("wo_a"), wo_a_shape, |device, weights| {
                let group =
                    |g| device.matrix(&weights.rows(g * o_lora_rank..(g + 1) * o_lora_rank));
                let groups = rank.dense.of(o_groups).map(group).collect::<Result<_, _>>()?;
                device.stack(groups)
            })?,
            wo_b: RowParallel::load(
                loader,
                &name("wo_b"),
                [hidden_size, o_width],
                rank.dense.cuts(o_width),
                false,
            )?,
            window: config.window(layout, layer),
            block_tokens: dspark.map_or(0, |own| own.block().tokens),
            local_heads: heads / rank.dense.ranks,
            rope: config.rope(head_dim),
            eps,
        })
    }
}

impl<B: V4Ops> Sublayer<B> for Attention<B> {
    type Buffers = AttentionBuffers<B>;

    fn forward(
        &self,
        pass: &mut Pass<'_, B>,
        input: &B::Rows,
        b: &mut AttentionBuffers<B>,
        out: &mut B::Rows,
    ) {
        self.project(pass, input, b);
        self.kv_norm.forward(pass, &b.raw_kv, &mut b.kv);
        pass.rope(&mut b.kv, self.angles(&b.window_rope, &b.compressed_rope), self.rope);
        pass.trace("window row", &b.kv);
        // Entries are stored before attention, because the token that completes one attends to it.
        self.compress(pass, b);
        if !pass.ends_with_cache() {
            self.attend(pass, b, out);
        }
    }
}

impl<B: V4Ops> Attention<B> {
    /// The angles of whichever RoPE this layer uses.
    fn angles<'a>(&self, window: &'a RopeTable<B>, compressed: &'a RopeTable<B>) -> &'a B::Rows {
        if self.compressor.is_some() { &compressed.angles } else { &window.angles }
    }

    /// All products of the input come together, so that a GPU does them in one launch.
    fn project(&self, pass: &mut Pass<'_, B>, input: &B::Rows, b: &mut AttentionBuffers<B>) {
        pass.matmul(input, &mut [(&self.wq_a, &mut b.raw_q_lora), (&self.wkv, &mut b.raw_kv)]);
        if let Some(compressor) = &self.compressor {
            let buffers = if self.indexer.is_some() { &mut b.csa } else { &mut b.hca };
            compressor.project(pass, input, &mut buffers.compressor);
        }
        if let Some(indexer) = &self.indexer {
            indexer.project(pass, input, &mut b.indexer);
        }
    }

    /// Must follow [`forward`](Sublayer::forward), which has read what this overwrites.
    pub fn store_state(&self, pass: &mut Pass<'_, B>, b: &AttentionBuffers<B>) {
        if self.block_tokens == 0 {
            pass.store_window(&b.kv, self.window);
        }
        if let Some(compressor) = &self.compressor {
            let buffers = if self.indexer.is_some() { &b.csa } else { &b.hca };
            compressor.store_carry(pass, &buffers.compressor);
        }
        if let Some(indexer) = &self.indexer {
            indexer.store_carry(pass, &b.indexer);
        }
    }

    fn compress(&self, pass: &mut Pass<'_, B>, b: &mut AttentionBuffers<B>) {
        let Compression { group_angles, compressor: buffers } =
            if self.indexer.is_some() { &mut b.csa } else { &mut b.hca };
        if let Some(compressor) = &self.compressor {
            compressor.store(pass, group_angles, buffers);
            pass.trace("compressor", &buffers.entry);
        }
        if let Some(indexer) = &self.indexer {
            indexer.store_keys(pass, group_angles, &mut b.indexer);
        }
    }

    fn attend(&self, pass: &mut Pass<'_, B>, b: &mut AttentionBuffers<B>, out: &mut B::Rows) {
        let angles = self.angles(&b.window_rope, &b.compressed_rope);
        self.q_norm.forward(pass, &b.raw_q_lora, &mut b.q_lora);
        pass.matmul(&b.q_lora, &mut [(&self.wq_b, &mut b.queries)]);
        pass.trace("query", &b.queries);
        if let Some(indexer) = &self.indexer {
            indexer.select(pass, &b.q_lora, angles, &mut b.indexer);
        }

        let attention = MlaInputs {
            query_eps: Some(self.eps),
            rotation: Some((angles, self.rope)),
            heads: self.local_heads,
            scale: 1.0 / (self.rope.head_width as f32).sqrt(),
            window: Some((self.window, &b.kv)),
            block_tokens: self.block_tokens,
            entries: self.compressor.as_ref().map(|compressor| compressor.cache),
            topk: self.indexer.as_ref().map(|_| &b.indexer.topk),
            sinks: Some(&self.attn_sink),
        };
        pass.attend_mla(&mut b.queries, &attention, &mut b.attended);
        pass.trace("attention", &b.attended);
        pass.matmul_groups(&b.attended, &self.wo_a, &mut b.o_lora);
        self.wo_b.forward(pass, &b.o_lora, &mut b.parts, out);
        pass.trace("attention output", out);
    }
}
