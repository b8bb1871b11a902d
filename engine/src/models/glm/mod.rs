//! GLM-5: sparse latent attention, and experts in all but the first layers.

mod attention;
mod config;

use attention::Attention;
use baton_kernels::{Allocator, Backend, Choice, Scoring};
pub use config::Config;

use super::{Pass, mlp, mlp::Mlp};
use crate::{Layout, LoadError, loader::Loader};

const UNIT: mlp::Names = ["gate_proj", "up_proj", "down_proj"];

pub struct Glm<A: Allocator> {
    layers: Vec<Layer<A>>,
    eps: f32,
    normed: A::Rows,
    update: A::Rows,
    attention: attention::Buffers<A>,
    dense: mlp::Buffers<A>,
    routed: mlp::Buffers<A>,
}

struct Layer<A: Allocator> {
    attention_norm: A::Vector,
    attention: Attention<A>,
    mlp_norm: A::Vector,
    mlp: Mlp<A>,
}

impl Config {
    fn layer<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        layer: usize,
    ) -> Result<Layer<A>, LoadError> {
        let (at, hidden) = (format!("model.layers.{layer}"), self.outline.hidden_size);
        let mlp = if self.is_dense(layer) {
            self.mlp.load_dense(loader, &format!("{at}.mlp"), UNIT, self.keys.intermediate_size)?
        } else {
            let name = format!("{at}.mlp.gate.e_score_correction_bias");
            let bias = loader.vector(&name, &[self.mlp.n_routed_experts])?;
            let choice =
                Choice::Best { bias, groups: self.keys.n_group, kept_groups: self.keys.topk_group };
            self.mlp.load_routed(loader, &format!("{at}.mlp"), UNIT, Scoring::Sigmoid, choice)?
        };
        Ok(Layer {
            attention_norm: loader.gain(&format!("{at}.input_layernorm"), hidden)?,
            attention: Attention::load(self, loader, layout, layer)?,
            mlp_norm: loader.gain(&format!("{at}.post_attention_layernorm"), hidden)?,
            mlp,
        })
    }
}

impl<A: Allocator> Glm<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Self, LoadError> {
        let layers =
            (0..config.outline.num_hidden_layers).map(|at| config.layer(loader, layout, at));
        let layers = layers.collect::<Result<_, _>>()?;
        let (rank, device, hidden) = (loader.rank, &mut *loader.device, config.outline.hidden_size);
        Ok(Self {
            layers,
            eps: config.outline.rms_norm_eps,
            normed: device.rows(tokens, hidden)?,
            update: device.rows(tokens, hidden)?,
            attention: attention::Buffers::new(config, device, rank, tokens)?,
            dense: config.mlp.buffers(device, rank, tokens, config.keys.intermediate_size)?,
            routed: config.mlp.buffers(device, rank, tokens, config.mlp.shared_width())?,
        })
    }
}

impl<B: Backend> Glm<B> {
    pub fn forward(&mut self, pass: &mut Pass<'_, B>, residual: &mut B::Rows) {
        let Self { normed, update, .. } = self;
        self.attention.begin(pass);
        for (number, layer) in self.layers.iter().enumerate() {
            pass.enter_layer(number, self.layers.len());
            pass.rms_norm(residual, &layer.attention_norm, self.eps, normed);
            pass.trace("attention input", normed);
            layer.attention.forward(pass, normed, &mut self.attention, update);
            if pass.ends_with_cache() {
                return;
            }
            pass.add(residual, update);

            pass.rms_norm(residual, &layer.mlp_norm, self.eps, normed);
            pass.trace("mlp input", normed);
            let buffers = if layer.mlp.is_routed() { &mut self.routed } else { &mut self.dense };
            layer.mlp.forward(pass, normed, buffers, update);
            pass.add(residual, update);
            pass.trace("residual", residual);
        }
    }
}
