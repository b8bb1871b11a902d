//! The blocks of V4.1's [DSpark](crate::models::layers::dspark).

use baton_kernels::{Allocator, Bucket};

use super::{
    V41Ops,
    config::Config,
    layer::{Buffers, Layer},
};
use crate::{
    Layout, LoadError,
    loader::Loader,
    models::{
        Pass,
        layers::{
            dspark::{DraftHead, DsparkConfig},
            moe::{MoeBuffers, MoeConfig},
        },
    },
};

const MARKOV_NAMES: [&str; 2] = ["markov_head.embed", "markov_head.head"];

pub struct Dspark<A: Allocator> {
    blocks: Vec<Layer<A>>,
    moe: MoeBuffers<A>,
    pub head: DraftHead<A>,
}

impl<A: Allocator> Dspark<A> {
    pub fn load(
        config: &Config,
        (dspark, moe): &(DsparkConfig, MoeConfig),
        loader: &mut Loader<'_, A>,
        layout: &Layout,
    ) -> Result<Self, LoadError> {
        let block = |layer| Layer::load(config, loader, layout, layer, Bucket::MOST_ROWS);
        Ok(Self {
            blocks: config.attention.drafter_layers().map(block).collect::<Result<_, _>>()?,
            moe: moe.buffers(loader.device, loader.rank, Bucket::MOST_ROWS)?,
            head: DraftHead::load(&config.attention, dspark, loader, MARKOV_NAMES)?,
        })
    }
}

impl<B: V41Ops> Dspark<B> {
    /// Turns the embeddings in `hidden` into the input of the LM head.
    pub fn forward(&mut self, pass: &mut Pass<'_, B>, b: &mut Buffers<B>, hidden: &mut B::Rows) {
        b.expand(pass, hidden);
        b.window_rope.fill(pass);
        for block in &self.blocks {
            block.begin(pass, b, hidden);
            block.finish(pass, b, &mut self.moe, hidden);
        }
        b.collapse(pass, &mut self.head.output);
        self.head.normalise(pass, hidden);
    }
}
