//! GLM-5: sparse latent attention, and experts in all but the first layers.

mod attention;
mod config;
mod mtp;

use attention::Attention;
use baton_kernels::{Allocator, Backend, ExpertChoice, Scoring};
pub use config::Config;
use mtp::Mtp;

use super::{Pass, mlp, mlp::Mlp};
use crate::{Layout, LoadError, loader::Loader};

const UNIT: mlp::Names = ["gate_proj", "up_proj", "down_proj"];

pub struct Glm<A: Allocator> {
    layers: Vec<Layer<A>>,
    mtp: Option<Mtp<A>>,
    buffers: Buffers<A>,
}

struct Buffers<A: Allocator> {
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
    eps: f32,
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
            let choice = ExpertChoice::TopK {
                bias,
                groups: self.keys.n_group,
                kept_groups: self.keys.topk_group,
            };
            self.mlp.load_routed(loader, &format!("{at}.mlp"), UNIT, Scoring::Sigmoid, choice)?
        };
        Ok(Layer {
            attention_norm: loader.gain(&format!("{at}.input_layernorm"), hidden)?,
            attention: Attention::load(self, loader, layout, layer)?,
            mlp_norm: loader.gain(&format!("{at}.post_attention_layernorm"), hidden)?,
            mlp,
            eps: self.outline.rms_norm_eps,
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
        let mtp = config.outline.has_mtp.then(|| Mtp::load(config, loader, layout, tokens));
        let (rank, device, hidden) = (loader.rank, &mut *loader.device, config.outline.hidden_size);
        let buffers = Buffers {
            normed: device.rows(tokens, hidden)?,
            update: device.rows(tokens, hidden)?,
            attention: attention::Buffers::new(config, device, rank, tokens)?,
            dense: config.mlp.buffers(device, rank, tokens, config.keys.intermediate_size)?,
            routed: config.mlp.buffers(device, rank, tokens, config.mlp.shared_width())?,
        };
        Ok(Self { layers, mtp: mtp.transpose()?, buffers })
    }
}

impl<B: Backend> Glm<B> {
    pub fn forward(&mut self, pass: &mut Pass<'_, B>, residual: &mut B::Rows) {
        self.buffers.attention.begin(pass);
        for (number, layer) in self.layers.iter().enumerate() {
            pass.enter_layer(number, self.layers.len() + usize::from(self.mtp.is_some()));
            layer.forward(pass, &mut self.buffers, residual);
        }
        self.mtp.iter_mut().for_each(|mtp| mtp.take_output(pass, residual));
    }

    pub fn guess(&mut self, pass: &mut Pass<'_, B>, residual: &mut B::Rows) {
        pass.enter_layer(self.layers.len(), self.layers.len() + 1);
        self.mtp.iter_mut().for_each(|mtp| mtp.forward(pass, &mut self.buffers, residual));
    }
}

impl<B: Backend> Layer<B> {
    fn forward(&self, pass: &mut Pass<'_, B>, b: &mut Buffers<B>, residual: &mut B::Rows) {
        let Buffers { normed, update, .. } = b;
        pass.rms_norm(residual, &self.attention_norm, self.eps, normed);
        pass.trace("attention input", normed);
        self.attention.forward(pass, normed, &mut b.attention, update);
        if pass.ends_with_cache() {
            return;
        }
        pass.add(residual, update);

        pass.rms_norm(residual, &self.mlp_norm, self.eps, normed);
        pass.trace("mlp input", normed);
        let buffers = if self.mlp.is_routed() { &mut b.routed } else { &mut b.dense };
        self.mlp.forward(pass, normed, buffers, update);
        pass.add(residual, update);
        pass.trace("residual", residual);
    }
}
