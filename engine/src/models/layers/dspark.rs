//! DSpark: a few layers that guess a block of tokens in one pass.
//!
//! ```text
//! trunk's tapped layers -> main_proj -> main_norm -> wkv of each block -> its window of context rows
//!                                                                             | attended to by
//! [anchor, noise, ...] -> embedding -> a family's blocks -> norm -> LM head -> Markov head -> draft
//! ```
//!
//! The context rows are the drafter's only state. They depend on the trunk alone, so they are
//! written in the trunk's steps, and a pass of the blocks writes nothing.

use baton_kernels::{Allocator, Backend, BlockDraftOps, Bucket, Rope, Window};
use serde::Deserialize;

use super::{markov::MarkovHead, norm::RmsNorm, window_attention::WindowAttentionConfig};
use crate::{
    Layout, LoadError,
    checkpoint::JsonFile,
    drafter::{DraftBlock, LONGEST_DRAFT},
    loader::Loader,
    models::{Outline, Pass, outline::size},
};

#[derive(Deserialize)]
pub struct DsparkConfig {
    #[serde(deserialize_with = "size")]
    dspark_block_size: usize,
    dspark_noise_token_id: u32,
    dspark_target_layer_ids: Vec<usize>,
    #[serde(deserialize_with = "size")]
    dspark_markov_rank: usize,
}

/// Collects the input of the context rows, on each stage from the first tapped layer's on.
pub struct Taps<A: Allocator> {
    layers: Vec<usize>,
    streams: usize,
    /// Whether an earlier stage has taken some.
    pub are_received: bool,
    /// `[tokens, tapped layers * hidden_size]`: the mean of the streams at each.
    pub means: A::Rows,
}

/// Writes the context rows. All of it is replicated.
pub struct Context<A: Allocator> {
    /// `[hidden_size, tapped layers * hidden_size]`.
    main_proj: A::Matrix,
    main_norm: RmsNorm<A>,
    blocks: Vec<BlockContext<A>>,
    rope: Rope,
    /// `[tokens, hidden_size]`.
    projected: A::Rows,
    /// `[tokens, head_dim]` each.
    raw_kv: A::Rows,
    kv: A::Rows,
}

struct BlockContext<A: Allocator> {
    wkv: A::Matrix,
    kv_norm: RmsNorm<A>,
    window: Window,
}

/// What follows the blocks.
pub struct DraftHead<A: Allocator> {
    norm: RmsNorm<A>,
    /// `[rows, hidden_size]`: the norm's input.
    pub output: A::Rows,
    /// On the rank that has the logits.
    markov: Option<MarkovHead<A>>,
}

impl DsparkConfig {
    pub fn parse(file: &JsonFile, outline: &Outline) -> Result<Self, LoadError> {
        let mut config: Self = file.parse()?;
        let taps = &mut config.dspark_target_layer_ids;
        taps.sort_unstable();
        file.require(
            taps.last().is_some_and(|&last| last < outline.num_hidden_layers)
                && taps.is_sorted_by(|a, b| a < b),
            "dspark_target_layer_ids must be different layers of the model",
        )?;
        file.require(
            config.dspark_block_size <= LONGEST_DRAFT,
            &format!("dspark_block_size must be at most {LONGEST_DRAFT}"),
        )?;
        file.require(
            (config.dspark_noise_token_id as usize) < outline.vocab_size,
            "dspark_noise_token_id must be below vocab_size",
        )?;
        Ok(config)
    }

    pub fn block(&self) -> DraftBlock {
        DraftBlock { tokens: self.dspark_block_size, noise_token: self.dspark_noise_token_id }
    }
}

impl<A: Allocator> Taps<A> {
    /// `None` if the rank's layers all come before the tapped ones.
    pub fn new(
        dspark: &DsparkConfig,
        loader: &mut Loader<'_, A>,
        streams: usize,
        [tokens, hidden_size]: [usize; 2],
    ) -> Result<Option<Self>, LoadError> {
        let layers = dspark.dspark_target_layer_ids.clone();
        let own = loader.rank.layers();
        if own.end <= layers[0] {
            return Ok(None);
        }
        Ok(Some(Self {
            streams,
            are_received: layers[0] < own.start,
            means: loader.device.rows(tokens, layers.len() * hidden_size)?,
            layers,
        }))
    }
}

impl<B: Backend + BlockDraftOps> Taps<B> {
    /// Is given the streams at each layer of the trunk.
    pub fn take(&mut self, pass: &mut Pass<'_, B>, layer: usize, streams: &B::Rows) {
        if let Ok(nth) = self.layers.binary_search(&layer) {
            pass.mean_streams(streams, self.streams, nth, &mut self.means);
        }
    }
}

impl<A: Allocator> Context<A> {
    pub fn load(
        config: &WindowAttentionConfig,
        dspark: &DsparkConfig,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Self, LoadError> {
        let Outline { hidden_size, rms_norm_eps: eps, .. } = config.outline;
        let head_dim = config.sizes.head_dim;
        let taps_width = dspark.dspark_target_layer_ids.len() * hidden_size;
        let block = |layer| {
            let name = |tensor| format!("{}.attn.{tensor}", config.prefix(layer));
            Ok(BlockContext {
                wkv: loader.matrix(&name("wkv"), [head_dim, hidden_size])?,
                kv_norm: RmsNorm::load(loader, &name("kv_norm"), head_dim, eps)?,
                window: config.window(layout, layer),
            })
        };
        Ok(Self {
            blocks: config.drafter_layers().map(block).collect::<Result<_, LoadError>>()?,
            main_proj: loader.matrix("mtp.0.main_proj", [hidden_size, taps_width])?,
            main_norm: RmsNorm::load(loader, "mtp.0.main_norm", hidden_size, eps)?,
            rope: config.rope(head_dim),
            projected: loader.device.rows(tokens, hidden_size)?,
            raw_kv: loader.device.rows(tokens, head_dim)?,
            kv: loader.device.rows(tokens, head_dim)?,
        })
    }
}

impl<B: Backend + BlockDraftOps> Context<B> {
    /// `angles` are those of the layers that have only their window, and `normed` is scratch space.
    pub fn store(
        &mut self,
        pass: &mut Pass<'_, B>,
        taps: &Taps<B>,
        angles: &B::Rows,
        normed: &mut B::Rows,
    ) {
        pass.matmul(&taps.means, &mut [(&self.main_proj, &mut self.projected)]);
        self.main_norm.forward(pass, &self.projected, normed);
        for BlockContext { wkv, kv_norm, window } in &self.blocks {
            pass.matmul(normed, &mut [(wkv, &mut self.raw_kv)]);
            kv_norm.forward(pass, &self.raw_kv, &mut self.kv);
            pass.rope(&mut self.kv, angles, self.rope);
            pass.store_window(&self.kv, *window);
        }
    }
}

impl<A: Allocator> DraftHead<A> {
    /// `markov_names` are those of the Markov head's table and projection, in the last block.
    pub fn load(
        config: &WindowAttentionConfig,
        dspark: &DsparkConfig,
        loader: &mut Loader<'_, A>,
        markov_names: [&str; 2],
    ) -> Result<Self, LoadError> {
        let outline @ Outline { hidden_size, rms_norm_eps, .. } = &config.outline;
        let DsparkConfig { dspark_markov_rank: rank, dspark_block_size: tokens, .. } = *dspark;
        let last = config.prefix(config.drafter_layers().end - 1);
        let markov = loader
            .rank
            .computes_logits
            .then(|| MarkovHead::load(outline, loader, &last, markov_names, rank, tokens));
        Ok(Self {
            markov: markov.transpose()?,
            norm: RmsNorm::load(loader, &format!("{last}.norm"), *hidden_size, *rms_norm_eps)?,
            output: loader.device.rows(Bucket::MOST_ROWS, *hidden_size)?,
        })
    }
}

impl<B: Backend + BlockDraftOps> DraftHead<B> {
    /// Makes the input of the LM head.
    pub fn normalise(&self, pass: &mut Pass<'_, B>, out: &mut B::Rows) {
        self.norm.forward(pass, &self.output, out);
    }

    pub fn choose(&mut self, pass: &mut Pass<'_, B>, logits: &B::Rows) {
        if let Some(markov) = &mut self.markov {
            markov.choose(pass, &self.output, logits);
        }
    }
}
