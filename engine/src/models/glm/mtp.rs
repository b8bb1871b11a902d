//! The MTP block: its residual starts as a projection of the token beside the trunk's output.

use baton_kernels::{Allocator, Backend};

use super::{Buffers, Config, Layer, config::MTP_STATE};
use crate::{
    Layout, LoadError,
    loader::Loader,
    models::{Pass, mtp::Inputs},
};

pub struct Mtp<A: Allocator> {
    trunk_norm: A::Vector,
    trunk_output: A::Rows,
    inputs: Inputs<A>,
    joined: A::Rows,
    projection: A::Matrix,
    layer: Layer<A>,
}

impl<A: Allocator> Mtp<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Self, LoadError> {
        let (outline, hidden) = (&config.outline, config.outline.hidden_size);
        let at = format!("model.layers.{}", outline.num_hidden_layers);
        Ok(Self {
            trunk_norm: loader.gain("model.norm", hidden)?,
            trunk_output: loader.device.rows(tokens, hidden)?,
            inputs: Inputs::load(outline, loader, &at, (layout, MTP_STATE), [tokens, hidden])?,
            joined: loader.device.rows(tokens, 2 * hidden)?,
            projection: loader.matrix(&format!("{at}.eh_proj"), hidden, 2 * hidden)?,
            layer: config.layer(loader, layout, outline.num_hidden_layers)?,
        })
    }
}

impl<B: Backend> Mtp<B> {
    /// The block is given what the output head is: the trunk's residual after its last norm.
    pub fn take_output(&mut self, pass: &mut Pass<'_, B>, residual: &B::Rows) {
        pass.rms_norm(residual, &self.trunk_norm, self.layer.eps, &mut self.trunk_output);
    }

    /// `residual` goes from the embeddings to the block's result.
    pub fn forward(&mut self, pass: &mut Pass<'_, B>, b: &mut Buffers<B>, residual: &mut B::Rows) {
        self.inputs.forward(pass, residual, &self.trunk_output);
        pass.join([&self.inputs.token, &self.inputs.before], 1, &mut self.joined);
        pass.matmul(&self.joined, &mut [(&self.projection, residual)]);
        b.attention.begin(pass);
        self.layer.forward(pass, b, residual);
    }
}
