//! The blocks of V4's [DSpark](crate::models::layers::dspark).

use baton_kernels::{Allocator, HyperConnection};

use super::{Buffers, Config, Layer, V4Ops};
use crate::{
    Layout, LoadError,
    loader::Loader,
    models::{
        Pass,
        layers::dspark::{DraftHead, DsparkConfig},
    },
};

const MARKOV_NAMES: [&str; 2] = ["markov_head.markov_w1", "markov_head.markov_w2"];

pub struct Dspark<A: Allocator> {
    blocks: Vec<Layer<A>>,
    hc_head: HyperConnection<A>,
    pub head: DraftHead<A>,
}

impl<A: Allocator> Dspark<A> {
    pub fn load(
        config: &Config,
        dspark: &DsparkConfig,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
    ) -> Result<Self, LoadError> {
        let layers = config.attention.drafter_layers();
        let last = config.attention.prefix(layers.end - 1);
        let block = |layer| Layer::load(config, loader, layout, layer);
        Ok(Self {
            blocks: layers.map(block).collect::<Result<_, _>>()?,
            hc_head: config.hc.load_head(loader, &format!("{last}.hc_head"))?,
            head: DraftHead::load(&config.attention, dspark, loader, MARKOV_NAMES)?,
        })
    }
}

impl<B: V4Ops> Dspark<B> {
    /// Turns the embeddings in `hidden` into the input of the LM head.
    pub fn forward(&mut self, pass: &mut Pass<'_, B>, b: &mut Buffers<B>, hidden: &mut B::Rows) {
        b.residual.expand(pass, hidden);
        b.attention.fill_angles(pass);
        for block in &self.blocks {
            block.forward(pass, b, hidden);
        }
        b.residual.collapse(pass, &self.hc_head, &mut self.head.output);
        self.head.normalise(pass, hidden);
    }
}
