//! V4's MTP block: a layer whose residual streams each start as
//! `e_proj · enorm(e) + h_proj · hnorm(h)`, where `h` is that stream of the trunk's output.

use baton_kernels::{Allocator, HyperConnection};

use super::{Buffers, Config, Layer, V4Ops, config::MTP_STATE};
use crate::{
    Layout, LoadError,
    loader::Loader,
    models::{Pass, layers::mtp::MtpInputs},
};

pub struct Mtp<A: Allocator> {
    inputs: MtpInputs<A>,
    /// `[hidden_size, hidden_size]`, replicated.
    e_proj: A::Matrix,
    /// `[hidden_size, hidden_size]`, with a copy for each stream.
    h_proj: A::Stack,
    layer: Layer<A>,
    hc_head: HyperConnection<A>,
}

impl<A: Allocator> Mtp<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Self, LoadError> {
        let outline = &config.attention.outline;
        let state = layout.slotted(MTP_STATE, 0);
        let trunk_shape = [tokens, config.hc.residual_width()];
        let square = [outline.hidden_size; 2];
        Ok(Self {
            inputs: MtpInputs::load(outline, loader, "mtp.0", state, trunk_shape)?,
            e_proj: loader.matrix("mtp.0.e_proj", square)?,
            h_proj: loader.pack_matrix("mtp.0.h_proj", square, |device, weights| {
                let copies = (0..config.hc.streams()).map(|_| device.matrix(weights));
                let copies = copies.collect::<Result<_, _>>()?;
                device.stack(copies)
            })?,
            layer: Layer::load(config, loader, layout, outline.num_hidden_layers)?,
            hc_head: config.hc.load_head(loader, "mtp.0.hc_head")?,
        })
    }
}

impl<B: V4Ops> Mtp<B> {
    /// Turns the embeddings in `hidden` into the block's output.
    pub fn forward(&mut self, pass: &mut Pass<'_, B>, b: &mut Buffers<B>, hidden: &mut B::Rows) {
        let streams = &mut b.residual.streams;
        self.inputs.forward(pass, hidden, streams);
        let MtpInputs { embedding, previous, .. } = &mut self.inputs;
        pass.matmul_groups(previous, &self.h_proj, streams);
        pass.matmul(embedding, &mut [(&self.e_proj, hidden)]);
        // `previous` has been used, and is as wide as the streams, so it serves as scratch space.
        pass.hc_expand(hidden, previous);
        pass.add(streams, previous);
        b.attention.fill_angles(pass);
        self.layer.forward(pass, b, hidden);
        b.residual.collapse(pass, &self.hc_head, hidden);
    }
}
