//! V4's attention: over a sliding window and, in most layers, over compressed entries too.
//!
//! | Ratio | Beside its window, a token attends to |
//! | --- | --- |
//! | 0 | nothing |
//! | 4 (CSA) | the top-k entries that the indexer chooses |
//! | 128 (HCA) | every complete entry |

use baton_kernels::{Allocator, BackendError};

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
        Pass,
        layers::{
            Sublayer,
            rope::RopeTable,
            window_attention::{Sizes, WindowAttention, WindowAttentionBuffers},
        },
    },
    rank::Rank,
};

pub struct Attention<A: Allocator> {
    compressor: Option<Compressor<A>>,
    indexer: Option<Indexer<A>>,
    heads: WindowAttention<A>,
}

pub struct AttentionBuffers<A: Allocator> {
    window_rope: RopeTable<A>,
    compressed_rope: RopeTable<A>,
    csa: Compression<A>,
    hca: Compression<A>,
    indexer: IndexerBuffers<A>,
    heads: WindowAttentionBuffers<A>,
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
        let config = &config.attention;
        let Sizes { head_dim, qk_rope_head_dim, .. } = config.sizes;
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
            indexer: IndexerBuffers::new(&config.sizes, device, tokens)?,
            heads: config.buffers(device, rank, tokens)?,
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

    /// The RoPE angles of the layers that have only their sliding window.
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
        let prefix = config.attention.prefix(layer) + ".attn";
        let ratio = config.attention.ratios[layer];
        let block_tokens = config.dspark.as_ref().map_or(0, |own| own.block().tokens);
        let compressor = (ratio > 0).then(|| {
            let pool = if ratio == CSA { CSA_POOL } else { HCA_POOL };
            let cache = layout.paged(pool, config.count_below(layer, ratio));
            let state = layout.slotted(CARRY_STATE, config.carry_below(layer));
            Compressor::load(config, loader, &prefix, cache, state)
        });
        let compressor = compressor.transpose()?;
        let indexer = (ratio == CSA).then(|| Indexer::load(config, loader, layout, layer));
        let indexer = indexer.transpose()?;
        let heads = config.attention.load(loader, layout, layer, block_tokens)?;
        Ok(Self { compressor, indexer, heads })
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
        let angles = self.angles(&b.window_rope, &b.compressed_rope);
        self.heads.make_rows(pass, angles, &mut b.heads);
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
        self.heads.project(pass, input, &mut b.heads);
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
        self.heads.store_window(pass, &b.heads);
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
        self.heads.make_queries(pass, &mut b.heads);
        if let Some(indexer) = &self.indexer {
            indexer.select(pass, &b.heads.q_lora, angles, &mut b.indexer);
        }
        let entries = self.compressor.as_ref().map(|compressor| compressor.cache);
        let topk = self.indexer.as_ref().map(|_| &b.indexer.topk);
        self.heads.attend(pass, angles, (entries, topk), &mut b.heads, out);
    }
}
