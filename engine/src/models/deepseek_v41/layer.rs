//! One layer of the trunk or of the drafter.
//!
//! Each sublayer mixes the streams by the `pre` of the sublayer before it. So the weights of
//! attention and those of the MoE are both kept, and each is the other's earlier one.

use baton_kernels::{Allocator, BackendError, ExpertChoice, HyperConnection, Paged};

use super::{
    V41Ops,
    config::Config,
    engram::{Engram, EngramBuffers},
    entries::{EntryBuffers, KvSource},
    indexer::{Indexer, IndexerBuffers},
};
use crate::{
    Layout, LoadError,
    loader::Loader,
    models::{
        Outline, Pass,
        layers::{
            Sublayer,
            moe::{Moe, MoeBuffers},
            norm::RmsNorm,
            rope::RopeTable,
            window_attention::{WindowAttention, WindowAttentionBuffers},
        },
    },
    rank::Rank,
};

pub struct Layer<A: Allocator> {
    pub engram: Option<Engram<A>>,
    hc_attention: HyperConnection<A>,
    attention_norm: RmsNorm<A>,
    source: Option<KvSource<A>>,
    indexer: Option<Indexer<A>>,
    /// The compressed entries that it attends to, beside its window.
    entries: Option<Paged>,
    attention: WindowAttention<A>,
    hc_moe: HyperConnection<A>,
    moe_norm: RmsNorm<A>,
    moe: Moe<A>,
}

pub struct Buffers<A: Allocator> {
    /// `[tokens, hc_mult * hidden_size]`.
    pub streams: A::Rows,
    /// Each sublayer's `pre`, `post` and `comb`.
    pub attention_weights: A::Rows,
    pub moe_weights: A::Rows,
    /// A `pre` that takes only the first stream.
    first_stream: A::Vector,
    /// `[tokens, hidden_size]` each: the sublayers' inputs.
    pub normed: A::Rows,
    moe_input: A::Rows,
    pub window_rope: RopeTable<A>,
    pub compressed_rope: RopeTable<A>,
    /// If any of the rank's layers has Engram.
    engram: Option<EngramBuffers<A>>,
    pub entries: EntryBuffers<A>,
    pub indexer: IndexerBuffers<A>,
    attention: WindowAttentionBuffers<A>,
}

impl<A: Allocator> Buffers<A> {
    pub fn new(
        config: &Config,
        device: &mut A,
        rank: Rank,
        tokens: usize,
    ) -> Result<Self, BackendError> {
        let Config { attention, hc, .. } = config;
        let rotary_width = attention.sizes.qk_rope_head_dim;
        let has_engram = rank.layers().any(|layer| config.engram.table_of(layer).is_some());
        Ok(Self {
            streams: device.rows(tokens, hc.residual_width())?,
            attention_weights: device.rows(tokens, hc.sublayer_weights())?,
            moe_weights: device.rows(tokens, hc.sublayer_weights())?,
            first_stream: device.vector(&[1.0])?,
            normed: device.rows(tokens, attention.outline.hidden_size)?,
            moe_input: device.rounded_rows(tokens, attention.outline.hidden_size)?,
            window_rope: attention.window_rope.table(device, tokens, rotary_width)?,
            compressed_rope: attention.compressed_rope.table(device, tokens, rotary_width)?,
            engram: has_engram.then(|| EngramBuffers::new(config, device, tokens)).transpose()?,
            entries: EntryBuffers::new(attention.sizes, device, tokens)?,
            indexer: IndexerBuffers::new(config, device, tokens)?,
            attention: attention.buffers(device, rank, tokens)?,
        })
    }
}

impl<B: V41Ops> Buffers<B> {
    /// Starts every stream as a copy of the embeddings.
    pub fn expand(&mut self, pass: &mut Pass<'_, B>, embeddings: &B::Rows) {
        pass.hc_expand(embeddings, &mut self.streams);
        pass.zero(embeddings, &mut self.moe_weights);
        pass.add_bias(&mut self.moe_weights, &self.first_stream);
    }

    /// Mixes the streams after the last layer.
    pub fn collapse(&self, pass: &mut Pass<'_, B>, out: &mut B::Rows) {
        pass.hc_mix(&self.streams, &self.moe_weights, out);
    }
}

impl<A: Allocator> Layer<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        layer: usize,
        tokens: usize,
    ) -> Result<Self, LoadError> {
        let Config { attention, sources, hc, .. } = config;
        let Outline { hidden_size, rms_norm_eps: eps, .. } = attention.outline;
        let name = |part| format!("{}.{part}", attention.prefix(layer));
        let (block_tokens, moe) = match &config.dspark {
            Some((own, moe)) if attention.drafter_layers().contains(&layer) => {
                (own.block().tokens, moe)
            }
            _ => (0, &config.moe),
        };
        let pools = (attention.ratios[layer] > 0).then(|| config.pools(layout, layer)).flatten();
        let source = pools.filter(|_| sources.kv.contains(&layer));
        let keys = pools.filter(|_| sources.index.contains(&layer)).map(|[_, keys]| keys);
        let bias = loader.vector(&name("ffn.gate.bias"), &[moe.n_routed_experts])?;
        let choice = ExpertChoice::TopK { bias, groups: 1, kept_groups: 1 };
        Ok(Self {
            engram: Engram::load(config, loader, layer, tokens)?,
            hc_attention: hc.load(loader, &name("hc_attn"))?,
            attention_norm: RmsNorm::load(loader, &name("attn_norm"), hidden_size, eps)?,
            source: source
                .map(|own| KvSource::load(config, loader, layout, layer, own))
                .transpose()?,
            indexer: keys.map(|keys| Indexer::load(config, loader, layer, keys)).transpose()?,
            entries: pools.map(|[entries, _]| entries),
            attention: attention.load(loader, layout, layer, block_tokens)?,
            hc_moe: hc.load(loader, &name("hc_ffn"))?,
            moe_norm: RmsNorm::load(loader, &name("ffn_norm"), hidden_size, eps)?,
            moe: moe.load(loader, &name("ffn"), choice)?,
        })
    }
}

/// `hidden` is scratch space of `[tokens, hidden_size]`.
impl<B: V41Ops> Layer<B> {
    /// Goes as far as all that the layer adds to the pages.
    pub fn begin(&self, pass: &mut Pass<'_, B>, b: &mut Buffers<B>, hidden: &mut B::Rows) {
        if let Some((engram, buffers)) = self.engram.as_ref().zip(b.engram.as_mut()) {
            engram.forward(pass, buffers, &mut b.streams);
        }
        let earlier = Some(&b.moe_weights);
        pass.hc_pre(&b.streams, &self.hc_attention, earlier, &mut b.attention_weights, hidden);
        self.attention_norm.forward(pass, hidden, &mut b.normed);
        pass.trace("attention input", &b.normed);
        if let Some(source) = &self.source {
            source.store(pass, &b.normed, &b.compressed_rope, &mut b.entries);
        }
    }

    pub fn finish(
        &self,
        pass: &mut Pass<'_, B>,
        b: &mut Buffers<B>,
        moe: &mut MoeBuffers<B>,
        hidden: &mut B::Rows,
    ) {
        self.attend(pass, b, hidden);
        if pass.ends_with_cache() {
            return self.attention.store_window(pass, &b.attention);
        }
        pass.hc_post(&mut b.streams, &b.attention_weights, hidden);

        let earlier = Some(&b.attention_weights);
        pass.hc_pre(&b.streams, &self.hc_moe, earlier, &mut b.moe_weights, hidden);
        self.moe_norm.forward(pass, hidden, &mut b.moe_input);
        // Here it shares the norm's launch.
        self.attention.store_window(pass, &b.attention);
        pass.trace("mlp input", &b.moe_input);
        self.moe.forward(pass, &b.moe_input, moe, hidden);
        pass.hc_post(&mut b.streams, &b.moe_weights, hidden);
        pass.trace("residual", &b.streams);
    }

    fn attend(&self, pass: &mut Pass<'_, B>, b: &mut Buffers<B>, out: &mut B::Rows) {
        let rope = if self.entries.is_some() { &b.compressed_rope } else { &b.window_rope };
        self.attention.project(pass, &b.normed, &mut b.attention);
        if let Some(indexer) = &self.indexer {
            indexer.project(pass, &b.normed, &mut b.indexer);
        }
        self.attention.make_rows(pass, &rope.angles, &mut b.attention);
        if pass.ends_with_cache() {
            return;
        }
        self.attention.make_queries(pass, &mut b.attention);
        if let Some(indexer) = &self.indexer {
            indexer.select(pass, &b.attention.q_lora, &rope.angles, &mut b.indexer);
        }
        let chosen = (self.entries, self.entries.map(|_| &b.indexer.topk));
        self.attention.attend(pass, &rope.angles, chosen, &mut b.attention, out);
    }
}
