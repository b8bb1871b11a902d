//! DeepSeek's attention over a sliding window and, in most layers, over compressed entries too.
//!
//! All heads share one row of `head_dim` for each token or entry, as both key and value. Heads are
//! split over the ranks. A family declares its windows as its first piece of state, and a pool of
//! entries as its first pool.

use std::ops::Range;

use baton_kernels::{
    Allocator, Backend, BackendError, MlaInputs, MlaOps, Paged, Pairing, Rope, RowFormat, Shapes,
    Window, WindowOps,
};
use serde::Deserialize;

use super::{
    linear::{RowParallel, parts_buffer},
    norm::RmsNorm,
    rope::RopeConfig,
};
use crate::{
    Layout, LoadError, Options,
    cache::StateSpec,
    checkpoint::JsonFile,
    loader::Loader,
    models::{Outline, Pass, outline::size},
    rank::Rank,
};

#[derive(Clone, Copy, Deserialize)]
pub struct Sizes {
    #[serde(deserialize_with = "size")]
    pub head_dim: usize,
    #[serde(deserialize_with = "size")]
    pub qk_rope_head_dim: usize,
    #[serde(deserialize_with = "size")]
    pub q_lora_rank: usize,
    #[serde(deserialize_with = "size")]
    o_groups: usize,
    #[serde(deserialize_with = "size")]
    o_lora_rank: usize,
    #[serde(deserialize_with = "size")]
    pub sliding_window: usize,
    #[serde(deserialize_with = "size")]
    pub index_n_heads: usize,
    #[serde(deserialize_with = "size")]
    pub index_head_dim: usize,
    #[serde(deserialize_with = "size")]
    pub index_topk: usize,
}

pub struct WindowAttentionConfig {
    pub outline: Outline,
    pub sizes: Sizes,
    /// The tokens of each layer's entries, or 0 if it has only its window. The blocks of the drafter
    /// that is run count as the layers after the last.
    pub ratios: Vec<usize>,
    /// The RoPE of the layers that have only their window, and that of the others.
    pub window_rope: RopeConfig,
    pub compressed_rope: RopeConfig,
    /// Whether each head of a query is divided by its root mean square.
    normalises_queries: bool,
}

pub struct WindowAttention<A: Allocator> {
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
    local_heads: usize,
    rope: Rope,
    query_eps: Option<f32>,
}

/// A `raw_` buffer holds the input of a norm.
pub struct WindowAttentionBuffers<A: Allocator> {
    /// `[tokens, q_lora_rank]` each.
    raw_q_lora: A::Rows,
    pub q_lora: A::Rows,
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

impl WindowAttentionConfig {
    pub fn parse(
        file: &JsonFile,
        outline: &Outline,
        normalises_queries: bool,
    ) -> Result<Self, LoadError> {
        #[derive(Deserialize)]
        struct Keys {
            compress_ratios: Vec<usize>,
            compress_rope_theta: f32,
        }

        let sizes: Sizes = file.parse()?;
        let Keys { compress_ratios: mut ratios, compress_rope_theta } = file.parse()?;
        let layers = outline.num_hidden_layers;
        file.require(ratios.len() >= layers, "compress_ratios must list every layer")?;
        // Any further ratios are those of a drafter, whose blocks have only their sliding windows.
        let further = ratios.split_off(layers);
        if outline.has_dspark() {
            let is_valid = !further.is_empty() && further.iter().all(|&ratio| ratio == 0);
            file.require(is_valid, "compress_ratios must end with a 0 for each block of DSpark")?;
            ratios.extend(further);
        }
        ratios.extend(outline.has_mtp().then_some(0));
        file.require(
            sizes.qk_rope_head_dim.is_multiple_of(2)
                && sizes.qk_rope_head_dim <= sizes.head_dim.min(sizes.index_head_dim),
            "qk_rope_head_dim must be even, and at most head_dim and index_head_dim",
        )?;
        file.require(
            (outline.num_attention_heads * sizes.head_dim).is_multiple_of(sizes.o_groups),
            "o_groups must divide num_attention_heads * head_dim",
        )?;
        file.require(compress_rope_theta > 1.0, "compress_rope_theta must be above 1")?;
        file.only("num_key_value_heads", 1)?;
        file.only("attention_bias", false)?;
        let rope = RopeConfig::parse(file)?;
        Ok(Self {
            outline: outline.clone(),
            sizes,
            ratios,
            window_rope: rope.unscaled(),
            compressed_rope: rope.with_theta(compress_rope_theta),
            normalises_queries,
        })
    }

    pub fn can_split(&self, ranks: usize) -> bool {
        self.outline.num_attention_heads.is_multiple_of(ranks)
            && self.sizes.o_groups.is_multiple_of(ranks)
    }

    pub fn narrowest_sum(&self) -> usize {
        self.sizes.o_groups * self.sizes.o_lora_rank
    }

    pub fn drafter_layers(&self) -> Range<usize> {
        self.outline.num_hidden_layers..self.ratios.len()
    }

    /// What the names of a layer's tensors begin with.
    pub fn prefix(&self, layer: usize) -> String {
        match layer.checked_sub(self.outline.num_hidden_layers) {
            None => format!("layers.{layer}"),
            Some(block) => format!("mtp.{block}"),
        }
    }

    /// The formats of a window row or an entry, and of an index key.
    pub fn rows(&self, options: &Options) -> [RowFormat; 2] {
        let Sizes { head_dim, qk_rope_head_dim, index_head_dim, .. } = self.sizes;
        [
            RowFormat { dtype: options.cache_dtype, width: head_dim, bf16_tail: qk_rope_head_dim },
            RowFormat { dtype: options.index_dtype, width: index_head_dim, bf16_tail: 0 },
        ]
    }

    pub fn shapes(&self, options: &Options) -> Shapes {
        let [keys, index_keys] = self.rows(options);
        Shapes { keys, value_width: keys.width, index_keys: Some(index_keys) }
    }

    pub fn windows(&self, options: &Options, layers: &Range<usize>) -> StateSpec {
        let bytes = self.sizes.sliding_window * self.rows(options)[0].bytes();
        StateSpec { name: "window", bytes: layers.start * bytes..layers.end * bytes }
    }

    pub fn window(&self, layout: &Layout, layer: usize) -> Window {
        let (row, tokens) = (layout.row(0), self.sizes.sliding_window);
        Window { place: layout.slotted(0, layer * tokens * row.bytes()), tokens, row }
    }

    /// RoPE rotates the last `qk_rope_head_dim` channels of each head.
    pub fn rope(&self, head_width: usize) -> Rope {
        let first_channel = head_width - self.sizes.qk_rope_head_dim;
        Rope { first_channel, ..Rope::leading(head_width, Pairing::Interleaved) }
    }

    /// Only the drafter's layers take `block_tokens`.
    pub fn load<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        layer: usize,
        block_tokens: usize,
    ) -> Result<WindowAttention<A>, LoadError> {
        let Sizes { head_dim, q_lora_rank, o_groups, o_lora_rank, .. } = self.sizes;
        let Outline { hidden_size, num_attention_heads: heads, rms_norm_eps: eps, .. } =
            self.outline;
        let name = |tensor| format!("{}.attn.{tensor}", self.prefix(layer));
        let share = loader.rank.dense;
        let q_width = heads * head_dim;
        let o_width = o_groups * o_lora_rank;
        let wo_a_shape = [o_width, q_width / o_groups];
        Ok(WindowAttention {
            wq_a: loader.high_precision(&name("wq_a"), [q_lora_rank, hidden_size])?,
            q_norm: RmsNorm::load(loader, &name("q_norm"), q_lora_rank, eps)?,
            wq_b: loader.column_parallel(
                &name("wq_b"),
                [q_width, q_lora_rank],
                share.of(q_width),
                head_dim,
            )?,
            wkv: loader.matrix(&name("wkv"), [head_dim, hidden_size])?,
            kv_norm: RmsNorm::load(loader, &name("kv_norm"), head_dim, eps)?,
            attn_sink: loader.vector_shard(&name("attn_sink"), &[heads], share.of(heads))?,
            wo_a: loader.pack_matrix(&name("wo_a"), wo_a_shape, |device, weights| {
                let group =
                    |g| device.matrix(&weights.rows(g * o_lora_rank..(g + 1) * o_lora_rank));
                let groups = share.of(o_groups).map(group).collect::<Result<_, _>>()?;
                device.stack(groups)
            })?,
            wo_b: RowParallel::load(
                loader,
                &name("wo_b"),
                [hidden_size, o_width],
                share.cuts(o_width),
                false,
            )?,
            window: self.window(layout, layer),
            block_tokens: if self.drafter_layers().contains(&layer) { block_tokens } else { 0 },
            local_heads: heads / share.ranks,
            rope: self.rope(head_dim),
            query_eps: self.normalises_queries.then_some(eps),
        })
    }

    pub fn buffers<A: Allocator>(
        &self,
        device: &mut A,
        rank: Rank,
        tokens: usize,
    ) -> Result<WindowAttentionBuffers<A>, BackendError> {
        let Sizes { head_dim, q_lora_rank, o_groups, o_lora_rank, .. } = self.sizes;
        let q_width = self.outline.num_attention_heads / rank.dense.ranks * head_dim;
        Ok(WindowAttentionBuffers {
            raw_q_lora: device.rows(tokens, q_lora_rank)?,
            q_lora: device.rows(tokens, q_lora_rank)?,
            queries: device.rounded_rows(tokens, q_width)?,
            attended: device.rounded_rows(tokens, q_width)?,
            raw_kv: device.rows(tokens, head_dim)?,
            kv: device.rows(tokens, head_dim)?,
            parts: parts_buffer(device, rank.dense, [tokens, self.outline.hidden_size])?,
            o_lora: device.rounded_rows(tokens, o_groups / rank.dense.ranks * o_lora_rank)?,
        })
    }
}

/// A pass calls these in order, with its family's compressor and indexer in between.
impl<B: Backend + MlaOps + WindowOps> WindowAttention<B> {
    pub fn project(
        &self,
        pass: &mut Pass<'_, B>,
        input: &B::Rows,
        b: &mut WindowAttentionBuffers<B>,
    ) {
        pass.matmul(input, &mut [(&self.wq_a, &mut b.raw_q_lora), (&self.wkv, &mut b.raw_kv)]);
    }

    pub fn make_rows(
        &self,
        pass: &mut Pass<'_, B>,
        angles: &B::Rows,
        b: &mut WindowAttentionBuffers<B>,
    ) {
        self.kv_norm.forward(pass, &b.raw_kv, &mut b.kv);
        pass.rope(&mut b.kv, angles, self.rope);
        pass.trace("window row", &b.kv);
    }

    pub fn make_queries(&self, pass: &mut Pass<'_, B>, b: &mut WindowAttentionBuffers<B>) {
        self.q_norm.forward(pass, &b.raw_q_lora, &mut b.q_lora);
        pass.matmul(&b.q_lora, &mut [(&self.wq_b, &mut b.queries)]);
        pass.trace("query", &b.queries);
    }

    pub fn attend(
        &self,
        pass: &mut Pass<'_, B>,
        angles: &B::Rows,
        (entries, topk): (Option<Paged>, Option<&B::TopkIndices>),
        b: &mut WindowAttentionBuffers<B>,
        out: &mut B::Rows,
    ) {
        let attention = MlaInputs {
            query_eps: self.query_eps,
            rotation: Some((angles, self.rope)),
            heads: self.local_heads,
            scale: 1.0 / (self.rope.head_width as f32).sqrt(),
            window: Some((self.window, &b.kv)),
            block_tokens: self.block_tokens,
            entries,
            topk,
            sinks: Some(&self.attn_sink),
        };
        pass.attend_mla(&mut b.queries, &attention, &mut b.attended);
        pass.trace("attention", &b.attended);
        pass.matmul_groups(&b.attended, &self.wo_a, &mut b.o_lora);
        self.wo_b.forward(pass, &b.o_lora, &mut b.parts, out);
        pass.trace("attention output", out);
    }

    pub fn store_window(&self, pass: &mut Pass<'_, B>, b: &WindowAttentionBuffers<B>) {
        if self.block_tokens == 0 {
            pass.store_window(&b.kv, self.window);
        }
    }
}
