//! The MTP block: each stream starts as a projection of the trunk's, plus one of the token.

use baton_kernels::{Allocator, Backend, HyperConnection};

use super::{Buffers, Config, Layer, config::MTP_STATE};
use crate::{
    Layout, LoadError,
    loader::Loader,
    models::{Pass, mtp::Inputs},
};

pub struct Mtp<A: Allocator> {
    inputs: Inputs<A>,
    of_token: A::Matrix,
    /// The same matrix for each stream.
    of_streams: A::Stack,
    layer: Layer<A>,
    head: HyperConnection<A>,
}

impl<A: Allocator> Mtp<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Self, LoadError> {
        let (outline, sizes) = (&config.outline, [tokens, config.streams_width()]);
        let hidden = outline.hidden_size;
        Ok(Self {
            inputs: Inputs::load(outline, loader, "mtp.0", (layout, MTP_STATE), sizes)?,
            of_token: loader.matrix("mtp.0.e_proj", hidden, hidden)?,
            of_streams: loader.views("mtp.0.h_proj", [hidden; 2], |device, weights| {
                let copies = (0..config.streams()).map(|_| device.matrix(weights));
                copies.collect::<Result<_, _>>().and_then(|copies| device.stack(copies))
            })?,
            layer: config.layer(loader, layout, outline.num_hidden_layers)?,
            head: config.connection(loader, "mtp.0.hc_head", [config.streams(), 1])?,
        })
    }
}

impl<B: Backend> Mtp<B> {
    /// `hidden` goes from the embeddings to the block's result.
    pub fn forward(&mut self, pass: &mut Pass<'_, B>, b: &mut Buffers<B>, hidden: &mut B::Rows) {
        self.inputs.forward(pass, hidden, &b.streams);
        let Inputs { token, before, .. } = &mut self.inputs;
        pass.matmul_groups(before, &self.of_streams, &mut b.streams);
        pass.matmul(token, &mut [(&self.of_token, hidden)]);
        pass.hc_expand(hidden, before);
        pass.add(&mut b.streams, before);
        b.attention.begin(pass);
        self.layer.forward(pass, b, hidden);
        b.collapse(pass, &self.head, hidden);
    }
}
