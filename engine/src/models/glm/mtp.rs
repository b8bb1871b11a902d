//! GLM's MTP block: a decoder layer whose residual starts as `eh_proj · (enorm(e) ‖ hnorm(h))`.

use baton_kernels::Allocator;

use super::{Buffers, Config, GlmOps, Layer, config::MTP_STATE, load_layer};
use crate::{
    Layout, LoadError,
    loader::Loader,
    models::{
        Outline, Pass,
        layers::{mtp::MtpInputs, norm::RmsNorm},
    },
};

pub struct Mtp<A: Allocator> {
    /// The model's final norm: `h` is the trunk's output as the LM head sees it.
    trunk_norm: RmsNorm<A>,
    /// `[tokens, hidden_size]`.
    trunk_output: A::Rows,
    inputs: MtpInputs<A>,
    /// `[tokens, 2 * hidden_size]`.
    joined: A::Rows,
    /// `[hidden_size, 2 * hidden_size]`, replicated.
    eh_proj: A::Matrix,
    layer: Layer<A>,
}

impl<A: Allocator> Mtp<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Self, LoadError> {
        let Outline { hidden_size, num_hidden_layers, rms_norm_eps, .. } = config.outline;
        let prefix = format!("model.layers.{num_hidden_layers}");
        let state = layout.slotted(MTP_STATE, 0);
        Ok(Self {
            trunk_norm: RmsNorm::load(loader, "model.norm", hidden_size, rms_norm_eps)?,
            trunk_output: loader.device.rows(tokens, hidden_size)?,
            inputs: MtpInputs::load(
                &config.outline,
                loader,
                &prefix,
                state,
                [tokens, hidden_size],
            )?,
            joined: loader.device.rows(tokens, 2 * hidden_size)?,
            eh_proj: loader.matrix(&format!("{prefix}.eh_proj"), [hidden_size, 2 * hidden_size])?,
            layer: load_layer(config, loader, layout, num_hidden_layers)?,
        })
    }
}

impl<B: GlmOps> Mtp<B> {
    pub fn keep_trunk_output(&mut self, pass: &mut Pass<'_, B>, residual: &B::Rows) {
        self.trunk_norm.forward(pass, residual, &mut self.trunk_output);
    }

    /// Turns the embeddings in `residual` into the block's output.
    pub fn forward(&mut self, pass: &mut Pass<'_, B>, b: &mut Buffers<B>, residual: &mut B::Rows) {
        self.inputs.forward(pass, residual, &self.trunk_output);
        pass.join([&self.inputs.embedding, &self.inputs.previous], 1, &mut self.joined);
        pass.matmul(&self.joined, &mut [(&self.eh_proj, residual)]);
        b.attention.rope.fill(pass);
        self.layer.forward(pass, b, residual);
    }
}
