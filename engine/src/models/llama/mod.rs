//! Llama and Mistral: GQA and a gated MLP in every layer.

mod config;

use baton_kernels::{Allocator, Backend};
pub use config::Config;
use config::{K_POOL, V_POOL};

use super::{
    Outline, Pass,
    family::{Load, Trunk},
    layers::{
        decoder::{DecoderBuffers, DecoderLayer},
        gqa::{Gqa, GqaBuffers},
        mlp::{Mlp, MlpBuffers},
        norm::RmsNorm,
    },
};
use crate::{Layout, LoadError, loader::Loader};

type Layer<A> = DecoderLayer<A, Gqa<A>, Mlp<A>>;

struct Llama<A: Allocator> {
    /// This stage's, by their numbers.
    layers: Vec<(usize, Layer<A>)>,
    layer_count: usize,
    buffers: DecoderBuffers<A, GqaBuffers<A>, MlpBuffers<A>>,
}

fn load_layer<A: Allocator>(
    config: &Config,
    loader: &mut Loader<'_, A>,
    layout: &Layout,
    layer: usize,
) -> Result<Layer<A>, LoadError> {
    let Outline { hidden_size, rms_norm_eps: eps, .. } = config.outline;
    let name = |part| format!("model.layers.{layer}.{part}");
    let caches = [K_POOL, V_POOL].map(|pool| layout.paged(pool, layer));
    let share = loader.rank.dense;
    // The fingerprint depends on this order, in which the two sublayers' tensors alternate.
    let qkv = config.attention.load_qkv(loader, &name("self_attn"))?;
    let gate_up = config.mlp.load_gate_up(loader, &name("mlp"), share)?;
    Ok(Layer {
        attention: config.attention.load_output(loader, &name("self_attn"), qkv, caches)?,
        mlp: config.mlp.load_down(loader, &name("mlp"), share, gate_up)?,
        attention_norm: RmsNorm::load(loader, &name("input_layernorm"), hidden_size, eps)?,
        mlp_norm: RmsNorm::load(loader, &name("post_attention_layernorm"), hidden_size, eps)?,
    })
}

impl<A: Allocator> Llama<A> {
    fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Self, LoadError> {
        let layers = loader
            .rank
            .layers()
            .map(|layer| Ok((layer, load_layer(config, loader, layout, layer)?)))
            .collect::<Result<_, LoadError>>()?;
        let attention = config.attention.buffers(loader.device, loader.rank, tokens)?;
        let mlp = config.mlp.buffers(loader.device, loader.rank.dense, tokens)?;
        let shape = [tokens, config.outline.hidden_size];
        Ok(Self {
            layers,
            layer_count: config.outline.num_hidden_layers,
            buffers: DecoderBuffers::new(loader.device, shape, attention, mlp)?,
        })
    }
}

impl<B: Backend> Load<B> for Config {
    fn load(
        &self,
        loader: &mut Loader<'_, B>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Box<dyn Trunk<B>>, LoadError> {
        Ok(Box::new(Llama::load(self, loader, layout, tokens)?))
    }
}

impl<B: Backend> Trunk<B> for Llama<B> {
    fn forward(&mut self, pass: &mut Pass<'_, B>, residual: &mut B::Rows) {
        pass.receive(residual);
        self.buffers.attention.rope.fill(pass);
        for (number, layer) in &self.layers {
            pass.enter_layer(*number, self.layer_count);
            layer.forward(pass, &mut self.buffers, residual);
        }
        pass.send(residual);
    }
}
