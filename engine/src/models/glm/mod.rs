//! GLM-5: sparse MLA, and an MoE in all but the first layers.

mod config;
mod mtp;

use baton_kernels::{Allocator, Backend, ExpertChoice, IndexerOps, MlaOps, MoeOps, MtpOps};
pub use config::Config;
use config::{INDEX_POOL, KV_POOL};
use mtp::Mtp;

use super::{
    Outline, Pass,
    family::{Load, Trunk},
    layers::{
        Sublayer,
        decoder::{DecoderBuffers, DecoderLayer},
        mla::{Mla, MlaBuffers},
        mlp::{Mlp, MlpBuffers},
        moe::{Moe, MoeBuffers},
        norm::RmsNorm,
    },
};
use crate::{Layout, LoadError, loader::Loader};

/// The operations that this family needs.
pub trait GlmOps: Backend + MlaOps + IndexerOps + MoeOps + MtpOps {}

impl<B: Backend + MlaOps + IndexerOps + MoeOps + MtpOps> GlmOps for B {}

type Layer<A> = DecoderLayer<A, Mla<A>, FeedForward<A>>;
type Buffers<A> = DecoderBuffers<A, MlaBuffers<A>, FeedForwardBuffers<A>>;

struct Glm<A: Allocator> {
    /// This stage's, by their numbers.
    layers: Vec<(usize, Layer<A>)>,
    layer_count: usize,
    /// Whether its first layer, and the next stage's, take the top-k indices of a layer before.
    receives_topk: bool,
    sends_topk: bool,
    mtp: Option<Mtp<A>>,
    buffers: Buffers<A>,
}

enum FeedForward<A: Allocator> {
    Dense(Mlp<A>),
    Moe(Moe<A>),
}

struct FeedForwardBuffers<A: Allocator> {
    dense: MlpBuffers<A>,
    moe: MoeBuffers<A>,
}

fn load_layer<A: Allocator>(
    config: &Config,
    loader: &mut Loader<'_, A>,
    layout: &Layout,
    layer: usize,
) -> Result<Layer<A>, LoadError> {
    let Outline { hidden_size, rms_norm_eps: eps, .. } = config.outline;
    let name = |part| format!("model.layers.{layer}.{part}");
    let mlp = if config.dense_layers.contains(&layer) {
        FeedForward::Dense(config.dense_mlp.load(loader, &name("mlp"), loader.rank.dense)?)
    } else {
        let experts = config.moe.n_routed_experts;
        let choice = ExpertChoice::TopK {
            bias: loader.vector(&name("mlp.gate.e_score_correction_bias"), &[experts])?,
            groups: config.n_group,
            kept_groups: config.topk_group,
        };
        FeedForward::Moe(config.moe.load(loader, &name("mlp"), choice)?)
    };
    let kv_cache = layout.paged(KV_POOL, layer);
    let nth_indexer = config.indexed_layers.binary_search(&layer).ok();
    let index_cache = nth_indexer.map(|nth| layout.paged(INDEX_POOL, nth));
    Ok(Layer {
        mlp,
        attention_norm: RmsNorm::load(loader, &name("input_layernorm"), hidden_size, eps)?,
        attention: config.attention.load(loader, &name("self_attn"), kv_cache, index_cache)?,
        mlp_norm: RmsNorm::load(loader, &name("post_attention_layernorm"), hidden_size, eps)?,
    })
}

impl<A: Allocator> Glm<A> {
    fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Self, LoadError> {
        let own = loader.rank.layers();
        let shares_topk = |layer| {
            layer < config.outline.num_hidden_layers && !config.indexed_layers.contains(&layer)
        };
        let layers = own
            .clone()
            .map(|layer| Ok((layer, load_layer(config, loader, layout, layer)?)))
            .collect::<Result<_, LoadError>>()?;
        let mtp = (config.outline.has_mtp() && loader.rank.is_last_stage())
            .then(|| Mtp::load(config, loader, layout, tokens));
        let mtp = mtp.transpose()?;
        let attention = config.attention.buffers(loader.device, loader.rank, tokens)?;
        let mlp = FeedForwardBuffers {
            dense: config.dense_mlp.buffers(loader.device, loader.rank.dense, tokens)?,
            moe: config.moe.buffers(loader.device, loader.rank, tokens)?,
        };
        let shape = [tokens, config.outline.hidden_size];
        Ok(Self {
            layers,
            layer_count: config.outline.layers_with_mtp(),
            receives_topk: shares_topk(own.start),
            sends_topk: shares_topk(own.end),
            mtp,
            buffers: Buffers::new(loader.device, shape, attention, mlp)?,
        })
    }
}

impl<B: GlmOps> Load<B> for Config {
    fn load(
        &self,
        loader: &mut Loader<'_, B>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Box<dyn Trunk<B>>, LoadError> {
        Ok(Box::new(Glm::load(self, loader, layout, tokens)?))
    }
}

impl<B: GlmOps> Trunk<B> for Glm<B> {
    fn forward(&mut self, pass: &mut Pass<'_, B>, residual: &mut B::Rows) {
        pass.receive(residual);
        if let Some(topk) = self.buffers.attention.topk().filter(|_| self.receives_topk) {
            pass.receive_topk(topk);
        }
        self.buffers.attention.rope.fill(pass);
        for (number, layer) in &self.layers {
            pass.enter_layer(*number, self.layer_count);
            layer.forward(pass, &mut self.buffers, residual);
        }
        pass.send(residual);
        if let Some(topk) = self.buffers.attention.topk().filter(|_| self.sends_topk) {
            pass.send_topk(topk);
        }
        if let Some(mtp) = &mut self.mtp {
            mtp.keep_trunk_output(pass, residual);
        }
    }

    fn forward_mtp(&mut self, pass: &mut Pass<'_, B>, residual: &mut B::Rows) {
        if let Some(mtp) = &mut self.mtp {
            pass.enter_layer(self.layer_count - 1, self.layer_count);
            mtp.forward(pass, &mut self.buffers, residual);
        }
    }
}

impl<B: GlmOps> Sublayer<B> for FeedForward<B> {
    type Buffers = FeedForwardBuffers<B>;

    fn forward(
        &self,
        pass: &mut Pass<'_, B>,
        input: &B::Rows,
        buffers: &mut FeedForwardBuffers<B>,
        out: &mut B::Rows,
    ) {
        match self {
            Self::Dense(mlp) => mlp.forward(pass, input, &mut buffers.dense, out),
            Self::Moe(moe) => moe.forward(pass, input, &mut buffers.moe, out),
        }
    }
}
