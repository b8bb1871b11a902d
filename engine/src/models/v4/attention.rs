//! Attention over a window of rows and, in most layers, over compressed entries too.

use baton_kernels::{Allocator, Backend, BackendError, Carry, Mla, Rope, Window};

use super::{
    compressor::{self, Compressor},
    config::*,
    rope_of,
};
use crate::{Layout, LoadError, loader::Loader, models::Pass, rank::Rank};

pub struct Attention<A: Allocator> {
    query_down: A::Matrix,
    query_norm: A::Vector,
    query_up: A::Matrix,
    row: A::Matrix,
    row_norm: A::Vector,
    sinks: A::Vector,
    output_groups: A::Stack,
    output: A::Matrix,
    window: Window,
    compressor: Option<Compressor<A>>,
    indexer: Option<Indexer<A>>,
    heads: usize,
    rope: Rope,
    eps: f32,
}

struct Indexer<A: Allocator> {
    compressor: Compressor<A>,
    queries: A::Matrix,
    weights: A::Matrix,
    rope: Rope,
}

pub struct Buffers<A: Allocator> {
    frequencies: [A::Vector; 2],
    /// Of each token, in layers without and with entries.
    angles: [A::Rows; 2],
    csa: (A::Rows, compressor::Buffers<A>),
    hca: (A::Rows, compressor::Buffers<A>),
    index: compressor::Buffers<A>,
    raw_low_query: A::Rows,
    low_query: A::Rows,
    queries: A::Rows,
    raw_row: A::Rows,
    row: A::Rows,
    index_queries: A::Rows,
    index_weights: A::Rows,
    topk: A::TopkIndices,
    attended: A::Rows,
    low_output: A::Rows,
}

impl<A: Allocator> Buffers<A> {
    pub fn new(
        config: &Config,
        device: &mut A,
        rank: Rank,
        tokens: usize,
    ) -> Result<Self, BackendError> {
        let (keys, heads) = (&config.keys, config.outline.num_attention_heads / rank.count);
        let [plain, compressed] =
            config.rotaries.map(|rotary| rotary.frequencies(keys.qk_rope_head_dim));
        let mut compressing = |ratio, width| compressor::Buffers::new(device, tokens, ratio, width);
        let (csa, hca) = (compressing(CSA, keys.head_dim)?, compressing(HCA, keys.head_dim)?);
        let index = compressing(CSA, keys.index_head_dim)?;
        let mut rows = |width| device.rows(tokens, width);
        Ok(Self {
            angles: [rows(keys.qk_rope_head_dim)?, rows(keys.qk_rope_head_dim)?],
            csa: (rows(keys.qk_rope_head_dim)?, csa),
            hca: (rows(keys.qk_rope_head_dim)?, hca),
            index,
            raw_low_query: rows(keys.q_lora_rank)?,
            low_query: rows(keys.q_lora_rank)?,
            queries: rows(heads * keys.head_dim)?,
            raw_row: rows(keys.head_dim)?,
            row: rows(keys.head_dim)?,
            index_queries: rows(keys.index_n_heads * keys.index_head_dim)?,
            index_weights: rows(keys.index_n_heads)?,
            attended: rows(heads * keys.head_dim)?,
            low_output: rows(keys.o_groups / rank.count * keys.o_lora_rank)?,
            topk: device.topk_indices(tokens, keys.index_topk)?,
            frequencies: [device.vector(&plain)?, device.vector(&compressed)?],
        })
    }
}

impl<B: Backend> Buffers<B> {
    /// Finds the angles that all layers share.
    pub fn begin(&mut self, pass: &mut Pass<'_, B>) {
        let [plain, compressed] = &self.frequencies;
        pass.rope_angles(plain, 1, &mut self.angles[0]);
        pass.rope_angles(compressed, 1, &mut self.angles[1]);
        pass.rope_angles(compressed, CSA, &mut self.csa.0);
        pass.rope_angles(compressed, HCA, &mut self.hca.0);
    }
}

impl<A: Allocator> Attention<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        layer: usize,
    ) -> Result<Self, LoadError> {
        let Keys { head_dim, q_lora_rank, o_groups, o_lora_rank, sliding_window, .. } = config.keys;
        let (hidden, heads) = (config.outline.hidden_size, config.outline.num_attention_heads);
        let (at, ratio, row) =
            (config.name(layer) + ".attn", config.ratio(layer), layout.row(CSA_POOL));
        let place = layout.slotted(WINDOW_STATE, layer * sliding_window * row.bytes());
        let compressor = (ratio > 0).then(|| {
            let pool = if ratio == CSA { CSA_POOL } else { HCA_POOL };
            let entries = layout.paged(pool, config.count_below(layer, ratio));
            let carry = layout.slotted(CARRY_STATE, config.carry_below(layer));
            Compressor::load(config, loader, &at, entries, carry)
        });
        let (rank, queries, low) = (loader.rank, heads * head_dim, o_groups * o_lora_rank);
        let grouped = [low, queries / o_groups];
        Ok(Self {
            compressor: compressor.transpose()?,
            indexer: (ratio == CSA)
                .then(|| Indexer::load(config, loader, layout, layer))
                .transpose()?,
            query_down: loader.high_precision(&format!("{at}.wq_a"), q_lora_rank, hidden)?,
            query_norm: loader.gain(&format!("{at}.q_norm"), q_lora_rank)?,
            query_up: loader.outputs(
                &format!("{at}.wq_b"),
                [queries, q_lora_rank],
                rank.share(queries),
            )?,
            row: loader.matrix(&format!("{at}.wkv"), head_dim, hidden)?,
            row_norm: loader.gain(&format!("{at}.kv_norm"), head_dim)?,
            sinks: loader.part_of_vector(
                &format!("{at}.attn_sink"),
                &[heads],
                rank.share(heads),
            )?,
            output_groups: loader.views(&format!("{at}.wo_a"), grouped, |device, weights| {
                let group =
                    |g| device.matrix(&weights.rows(g * o_lora_rank..(g + 1) * o_lora_rank));
                let groups = rank.share(o_groups).map(group).collect::<Result<_, _>>()?;
                device.stack(groups)
            })?,
            output: loader.inputs(&format!("{at}.wo_b"), [hidden, low], rank.share(low))?,
            window: Window { place, tokens: sliding_window, row },
            heads: heads / rank.count,
            rope: rope_of(head_dim, config.keys.qk_rope_head_dim),
            eps: config.outline.rms_norm_eps,
        })
    }
}

impl<A: Allocator> Indexer<A> {
    fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        layer: usize,
    ) -> Result<Self, LoadError> {
        let Keys { head_dim, q_lora_rank, index_n_heads: heads, index_head_dim: width, .. } =
            config.keys;
        let at = format!("layers.{layer}.attn.indexer");
        let keys = layout.paged(INDEX_POOL, config.count_below(layer, CSA));
        let carry =
            layout.slotted(CARRY_STATE, config.carry_below(layer) + Carry::bytes(head_dim, true));
        Ok(Self {
            compressor: Compressor::load(config, loader, &at, keys, carry)?,
            queries: loader.high_precision(&format!("{at}.wq_b"), heads * width, q_lora_rank)?,
            weights: loader.high_precision(
                &format!("{at}.weights_proj"),
                heads,
                config.outline.hidden_size,
            )?,
            rope: rope_of(width, config.keys.qk_rope_head_dim),
        })
    }
}

impl<B: Backend> Attention<B> {
    pub fn forward(
        &self,
        pass: &mut Pass<'_, B>,
        input: &B::Rows,
        b: &mut Buffers<B>,
        out: &mut B::Rows,
    ) {
        pass.matmul(
            input,
            &mut [(&self.query_down, &mut b.raw_low_query), (&self.row, &mut b.raw_row)],
        );
        pass.rms_norm(&b.raw_row, &self.row_norm, self.eps, &mut b.row);
        pass.rope(&mut b.row, &b.angles[self.angles()], self.rope);
        pass.trace("window row", &b.row);
        // The token that completes an entry already sees it.
        self.compress(pass, input, b);
        if !pass.ends_with_cache() {
            self.attend(pass, input, b, out);
        }
        pass.store_window(&b.row, self.window);
    }

    fn angles(&self) -> usize {
        self.compressor.is_some().into()
    }

    fn compress(&self, pass: &mut Pass<'_, B>, input: &B::Rows, b: &mut Buffers<B>) {
        let (angles, buffers) = if self.indexer.is_some() { &mut b.csa } else { &mut b.hca };
        if let Some(compressor) = &self.compressor {
            compressor.store(pass, input, angles, buffers);
            pass.trace("compressor", &buffers.entry);
        }
        if let Some(indexer) = &self.indexer {
            indexer.compressor.store(pass, input, angles, &mut b.index);
            pass.trace("index key", &b.index.entry);
        }
    }

    fn attend(
        &self,
        pass: &mut Pass<'_, B>,
        input: &B::Rows,
        b: &mut Buffers<B>,
        out: &mut B::Rows,
    ) {
        let angles = &b.angles[self.angles()];
        pass.rms_norm(&b.raw_low_query, &self.query_norm, self.eps, &mut b.low_query);
        pass.matmul(&b.low_query, &mut [(&self.query_up, &mut b.queries)]);
        pass.normalize_heads(&mut b.queries, self.rope.head_width, self.eps);
        pass.rope(&mut b.queries, angles, self.rope);
        pass.trace("query", &b.queries);
        if let Some(indexer) = &self.indexer {
            pass.matmul(&b.low_query, &mut [(&indexer.queries, &mut b.index_queries)]);
            pass.rope(&mut b.index_queries, angles, indexer.rope);
            // The weights' constant factor is left out, as it changes no choice.
            pass.matmul(input, &mut [(&indexer.weights, &mut b.index_weights)]);
            pass.index_topk(
                &b.index_queries,
                &b.index_weights,
                indexer.compressor.entries,
                &mut b.topk,
            );
            pass.trace_topk_indices("index choice", &b.topk);
        }

        let attention = Mla {
            queries: &b.queries,
            heads: self.heads,
            scale: 1.0 / (self.rope.head_width as f32).sqrt(),
            window: Some((self.window, &b.row)),
            entries: self.compressor.as_ref().map(|compressor| compressor.entries),
            topk: self.indexer.as_ref().map(|_| &b.topk),
            sinks: Some(&self.sinks),
        };
        pass.attend_mla(&attention, &mut b.attended);
        // The rows are the values too, and were turned as keys.
        pass.rope(&mut b.attended, angles, Rope { inverse: true, ..self.rope });
        pass.trace("attention", &b.attended);
        pass.matmul_groups(&b.attended, &self.output_groups, &mut b.low_output);
        pass.matmul(&b.low_output, &mut [(&self.output, out)]);
        pass.all_reduce(out);
        pass.trace("attention output", out);
    }
}
