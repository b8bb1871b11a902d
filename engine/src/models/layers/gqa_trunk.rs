//! A trunk in which every layer is GQA and one kind of MLP.

use std::ops::Range;

use baton_kernels::{Allocator, Backend, Paged};

use super::{
    Sublayer,
    decoder::{DecoderBuffers, DecoderLayer},
    gqa::{Gqa, GqaBuffers, GqaConfig},
    norm::RmsNorm,
};
use crate::{
    Layout, LoadError, Options,
    cache::CacheSpec,
    loader::Loader,
    models::{Outline, Pass, family::Trunk},
};

type Layer<A, Mlp> = DecoderLayer<A, Gqa<A>, Mlp>;

pub struct GqaTrunk<A: Allocator, Mlp, MlpBuffers> {
    /// This stage's, by their numbers.
    layers: Vec<(usize, Layer<A, Mlp>)>,
    layer_count: usize,
    buffers: DecoderBuffers<A, GqaBuffers<A>, MlpBuffers>,
}

pub fn cache(attention: &GqaConfig, options: &Options, layers: Range<usize>) -> CacheSpec {
    let pools = attention.pools(layers, options.cache_dtype);
    CacheSpec { page_tokens: 16, pools: pools.into(), state: Vec::new(), tail_tokens: None }
}

impl<A: Allocator, Mlp, MlpBuffers> GqaTrunk<A, Mlp, MlpBuffers> {
    /// `sublayers` is given each layer's name, and its parts of the two pools of [`cache`].
    pub fn load(
        loader: &mut Loader<'_, A>,
        (outline, attention): (&Outline, &GqaConfig),
        (layout, tokens): (&Layout, usize),
        mlp_buffers: MlpBuffers,
        sublayers: impl Fn(&mut Loader<'_, A>, &str, [Paged; 2]) -> Result<(Gqa<A>, Mlp), LoadError>,
    ) -> Result<Self, LoadError> {
        let Outline { hidden_size, rms_norm_eps: eps, .. } = *outline;
        let mut layers = Vec::new();
        for number in loader.rank.layers() {
            let name = format!("model.layers.{number}");
            let (attention, mlp) =
                sublayers(loader, &name, [0, 1].map(|pool| layout.paged(pool, number)))?;
            let mut norm =
                |part| RmsNorm::load(loader, &format!("{name}.{part}"), hidden_size, eps);
            let attention_norm = norm("input_layernorm")?;
            let mlp_norm = norm("post_attention_layernorm")?;
            layers.push((number, DecoderLayer { attention_norm, attention, mlp_norm, mlp }));
        }
        let attention = attention.buffers(loader.device, loader.rank, tokens)?;
        let buffers =
            DecoderBuffers::new(loader.device, [tokens, hidden_size], attention, mlp_buffers)?;
        Ok(Self { layers, layer_count: outline.num_hidden_layers, buffers })
    }
}

impl<B: Backend, Mlp> Trunk<B> for GqaTrunk<B, Mlp, Mlp::Buffers>
where
    Mlp: Sublayer<B, Buffers: Send> + Send,
{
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
