//! Latent attention over the tokens that an indexer picks.
//!
//! The matrices that would expand a cached row into keys and values are applied to the queries
//! and to the result instead, so the cache is read as it is.

use baton_kernels::{Allocator, Backend, BackendError, Mla, Paged, Pairing, Rope, Weights};

use super::config::*;
use crate::{Layout, LoadError, loader::Loader, models::Pass, rank::Rank};

/// Of the norms inside attention, whatever the config says of the others.
const EPS: f32 = 1e-6;

pub struct Attention<A: Allocator> {
    query_down: A::Matrix,
    query_norm: A::Vector,
    query_up: A::Matrix,
    latent: A::Matrix,
    rotary_key: A::Matrix,
    latent_norm: A::Vector,
    heads: usize,
    /// For each head.
    into_latent: A::Stack,
    out_of_latent: A::Stack,
    output: A::Matrix,
    rows: Paged,
    indexer: Option<Indexer<A>>,
    rope: Rope,
    scale: f32,
}

struct Indexer<A: Allocator> {
    queries: A::Matrix,
    key: A::Matrix,
    key_gain: A::Vector,
    key_bias: A::Vector,
    weights: A::Matrix,
    keys: Paged,
    rope: Rope,
}

pub struct Buffers<A: Allocator> {
    frequencies: A::Vector,
    angles: A::Rows,
    raw_low_query: A::Rows,
    low_query: A::Rows,
    raw_queries: A::Rows,
    plain_queries: A::Rows,
    rotary_queries: A::Rows,
    /// First each head's query in the latent space, then its result.
    latent_heads: A::Rows,
    queries: A::Rows,
    raw_latent: A::Rows,
    latent: A::Rows,
    rotary_key: A::Rows,
    row: A::Rows,
    raw_index_key: A::Rows,
    index_key: A::Rows,
    index_queries: A::Rows,
    index_weights: A::Rows,
    /// Kept from layer to layer, for those without an indexer.
    topk: A::TopkIndices,
    values: A::Rows,
}

/// The first channels of each head turn.
fn rope_of(head_width: usize) -> Rope {
    Rope { head_width, first_channel: 0, pairing: Pairing::Interleaved, inverse: false }
}

impl<A: Allocator> Buffers<A> {
    pub fn new(
        config: &Config,
        device: &mut A,
        rank: Rank,
        tokens: usize,
    ) -> Result<Self, BackendError> {
        let (keys, heads) = (&config.keys, config.outline.num_attention_heads / rank.count);
        let Keys {
            kv_lora_rank: latent, qk_nope_head_dim: plain, qk_rope_head_dim: rotary, ..
        } = *keys;
        let mut rows = |width| device.rows(tokens, width);
        Ok(Self {
            angles: rows(rotary)?,
            raw_low_query: rows(keys.q_lora_rank)?,
            low_query: rows(keys.q_lora_rank)?,
            raw_queries: rows(heads * (plain + rotary))?,
            plain_queries: rows(heads * plain)?,
            rotary_queries: rows(heads * rotary)?,
            latent_heads: rows(heads * latent)?,
            queries: rows(heads * (latent + rotary))?,
            raw_latent: rows(latent)?,
            latent: rows(latent)?,
            rotary_key: rows(rotary)?,
            row: rows(latent + rotary)?,
            raw_index_key: rows(keys.index_head_dim)?,
            index_key: rows(keys.index_head_dim)?,
            index_queries: rows(keys.index_n_heads * keys.index_head_dim)?,
            index_weights: rows(keys.index_n_heads)?,
            values: rows(heads * keys.v_head_dim)?,
            topk: device.topk_indices(tokens, keys.index_topk)?,
            frequencies: device.vector(&config.rotary.frequencies(rotary))?,
        })
    }
}

impl<B: Backend> Buffers<B> {
    /// Finds the angles that all layers share.
    pub fn begin(&mut self, pass: &mut Pass<'_, B>) {
        pass.rope_angles(&self.frequencies, 1, &mut self.angles);
    }
}

impl<A: Allocator> Attention<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        layer: usize,
    ) -> Result<Self, LoadError> {
        let Keys { q_lora_rank, kv_lora_rank: rank, v_head_dim: value, .. } = config.keys;
        let Keys { qk_nope_head_dim: plain, qk_rope_head_dim: rotary, .. } = config.keys;
        let (hidden, heads) = (config.outline.hidden_size, config.outline.num_attention_heads);
        let (at, own) = (format!("model.layers.{layer}.self_attn"), loader.rank);
        let (queries, values) = (heads * (plain + rotary), heads * value);

        let apart = |device: &mut A, both: &Weights<'_>| {
            let mut matrix = |rows| device.matrix(&both.rows(rows));
            Ok::<_, BackendError>((matrix(0..rank)?, matrix(rank..rank + rotary)?))
        };
        let (latent, rotary_key) =
            loader.views(&format!("{at}.kv_a_proj_with_mqa"), [rank + rotary, hidden], apart)?;
        let by_head = |device: &mut A, all: &Weights<'_>| {
            let head = |start: usize| {
                let keys = device.matrix(&all.rows(start..start + plain).transposed())?;
                Ok((keys, device.matrix(&all.rows(start + plain..start + plain + value))?))
            };
            let starts = own.share(heads).map(|head| head * (plain + value));
            let (keys, values) = starts.map(head).collect::<Result<_, BackendError>>()?;
            Ok::<_, BackendError>((device.stack(keys)?, device.stack(values)?))
        };
        let (into_latent, out_of_latent) =
            loader.views(&format!("{at}.kv_b_proj"), [heads * (plain + value), rank], by_head)?;
        let indexer = config.indexed_layers.binary_search(&layer).ok().map(|nth| {
            Indexer::load(config, loader, &format!("{at}.indexer"), layout.paged(INDEX_POOL, nth))
        });
        Ok(Self {
            indexer: indexer.transpose()?,
            query_down: loader.high_precision(&format!("{at}.q_a_proj"), q_lora_rank, hidden)?,
            query_norm: loader.gain(&format!("{at}.q_a_layernorm"), q_lora_rank)?,
            query_up: loader.outputs(
                &format!("{at}.q_b_proj"),
                [queries, q_lora_rank],
                own.share(queries),
            )?,
            heads: heads / own.count,
            latent,
            rotary_key,
            latent_norm: loader.gain(&format!("{at}.kv_a_layernorm"), rank)?,
            into_latent,
            out_of_latent,
            output: loader.inputs(&format!("{at}.o_proj"), [hidden, values], own.share(values))?,
            rows: layout.paged(KV_POOL, layer),
            rope: rope_of(rotary),
            scale: 1.0 / ((plain + rotary) as f32).sqrt(),
        })
    }
}

impl<A: Allocator> Indexer<A> {
    fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        at: &str,
        keys: Paged,
    ) -> Result<Self, LoadError> {
        let Keys { q_lora_rank, index_n_heads: heads, index_head_dim: width, .. } = config.keys;
        Ok(Self {
            queries: loader.high_precision(&format!("{at}.wq_b"), heads * width, q_lora_rank)?,
            key: loader.high_precision(&format!("{at}.wk"), width, config.outline.hidden_size)?,
            key_gain: loader.gain(&format!("{at}.k_norm"), width)?,
            key_bias: loader.vector(&format!("{at}.k_norm.bias"), &[width])?,
            weights: loader.high_precision(
                &format!("{at}.weights_proj"),
                heads,
                config.outline.hidden_size,
            )?,
            keys,
            rope: rope_of(width),
        })
    }
}

impl<B: Backend> Indexer<B> {
    fn store_key(&self, pass: &mut Pass<'_, B>, input: &B::Rows, b: &mut Buffers<B>) {
        // The weights' constant factor is left out, as it changes no choice.
        pass.matmul(
            input,
            &mut [(&self.key, &mut b.raw_index_key), (&self.weights, &mut b.index_weights)],
        );
        pass.subtract_mean(&mut b.raw_index_key);
        pass.rms_norm(&b.raw_index_key, &self.key_gain, EPS, &mut b.index_key);
        pass.add_bias(&mut b.index_key, &self.key_bias);
        pass.rope(&mut b.index_key, &b.angles, self.rope);
        pass.trace("index key", &b.index_key);
        pass.store(&b.index_key, self.keys);
    }

    fn pick(&self, pass: &mut Pass<'_, B>, b: &mut Buffers<B>) {
        pass.matmul(&b.low_query, &mut [(&self.queries, &mut b.index_queries)]);
        pass.rope(&mut b.index_queries, &b.angles, self.rope);
        pass.index_topk(&b.index_queries, &b.index_weights, self.keys, &mut b.topk);
        pass.trace_topk_indices("index choice", &b.topk);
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
        let projections = &mut [
            (&self.query_down, &mut b.raw_low_query),
            (&self.latent, &mut b.raw_latent),
            (&self.rotary_key, &mut b.rotary_key),
        ];
        pass.matmul(input, projections);
        pass.rms_norm(&b.raw_latent, &self.latent_norm, EPS, &mut b.latent);
        pass.rope(&mut b.rotary_key, &b.angles, self.rope);
        pass.join([&b.latent, &b.rotary_key], 1, &mut b.row);
        pass.trace("latent row", &b.row);
        pass.store(&b.row, self.rows);
        if let Some(indexer) = &self.indexer {
            indexer.store_key(pass, input, b);
        }
        if !pass.ends_with_cache() {
            self.attend(pass, b, out);
        }
    }

    fn attend(&self, pass: &mut Pass<'_, B>, b: &mut Buffers<B>, out: &mut B::Rows) {
        let heads = self.heads;
        pass.rms_norm(&b.raw_low_query, &self.query_norm, EPS, &mut b.low_query);
        pass.matmul(&b.low_query, &mut [(&self.query_up, &mut b.raw_queries)]);
        pass.split(&b.raw_queries, heads, [&mut b.plain_queries, &mut b.rotary_queries]);
        pass.rope(&mut b.rotary_queries, &b.angles, self.rope);
        pass.matmul_groups(&b.plain_queries, &self.into_latent, &mut b.latent_heads);
        pass.join([&b.latent_heads, &b.rotary_queries], heads, &mut b.queries);
        pass.trace("query", &b.queries);
        if let Some(indexer) = &self.indexer {
            indexer.pick(pass, b);
        }

        let attention = Mla {
            queries: &b.queries,
            heads,
            scale: self.scale,
            window: None,
            entries: Some(self.rows),
            topk: Some(&b.topk),
            sinks: None,
        };
        pass.attend_mla(&attention, &mut b.latent_heads);
        pass.trace("attention", &b.latent_heads);
        pass.matmul_groups(&b.latent_heads, &self.out_of_latent, &mut b.values);
        pass.matmul(&b.values, &mut [(&self.output, out)]);
        pass.all_reduce(out);
        pass.trace("attention output", out);
    }
}
