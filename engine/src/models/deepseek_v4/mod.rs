//! DeepSeek-V4: hyper-connections, compressed attention, and an MoE in every layer.

mod attention;
mod compressor;
mod config;
mod dspark;
mod indexer;
mod mtp;

use attention::{Attention, AttentionBuffers};
use baton_kernels::{
    Allocator, Backend, BlockDraftOps, CompressorOps, ExpertChoice, HyperConnection,
    HyperConnectionOps, IndexerOps, MlaOps, MoeOps, MtpOps,
};
pub use config::Config;
use dspark::Dspark;
use mtp::Mtp;

use super::{
    Outline, Pass,
    family::{Load, Trunk},
    layers::{
        Sublayer,
        dspark::{Context, Taps},
        hyper_connections::HcResidual,
        moe::{Moe, MoeBuffers},
        norm::RmsNorm,
    },
};
use crate::{Layout, LoadError, drafter::Drafter, loader::Loader, rank::Rank};

/// The operations that this family needs.
pub trait V4Ops:
    Backend + BlockDraftOps + MlaOps + IndexerOps + CompressorOps + HyperConnectionOps + MoeOps + MtpOps
{
}

impl<B> V4Ops for B where
    B: Backend
        + BlockDraftOps
        + MlaOps
        + IndexerOps
        + CompressorOps
        + HyperConnectionOps
        + MoeOps
        + MtpOps
{
}

struct DeepseekV4<A: Allocator> {
    rank: Rank,
    /// This stage's.
    layers: Vec<Layer<A>>,
    /// Of all stages, and the drafter's.
    layer_count: usize,
    hc_head: HyperConnection<A>,
    mtp: Option<Mtp<A>>,
    taps: Option<Taps<A>>,
    context: Option<Context<A>>,
    dspark: Option<Dspark<A>>,
    buffers: Buffers<A>,
}

struct Buffers<A: Allocator> {
    residual: HcResidual<A>,
    /// `[tokens, hidden_size]` each: the sublayers' inputs.
    normed: A::Rows,
    moe_input: A::Rows,
    attention: AttentionBuffers<A>,
    moe: MoeBuffers<A>,
}

struct Layer<A: Allocator> {
    hc_attention: HyperConnection<A>,
    attention_norm: RmsNorm<A>,
    attention: Attention<A>,
    hc_moe: HyperConnection<A>,
    moe_norm: RmsNorm<A>,
    moe: Moe<A>,
}

impl<A: Allocator> Layer<A> {
    fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        layer: usize,
    ) -> Result<Self, LoadError> {
        let Outline { vocab_size, hidden_size, rms_norm_eps: eps, .. } = config.attention.outline;
        let name = |part| format!("{}.{part}", config.attention.prefix(layer));
        let experts = config.moe.n_routed_experts;
        let choice = if layer
            < config.num_hash_layers.min(config.attention.outline.num_hidden_layers)
        {
            let shape = [vocab_size, config.moe.num_experts_per_tok];
            ExpertChoice::Hash(loader.expert_table(&name("ffn.gate.tid2eid"), shape, experts)?)
        } else {
            let bias = loader.vector(&name("ffn.gate.bias"), &[experts])?;
            ExpertChoice::TopK { bias, groups: 1, kept_groups: 1 }
        };
        Ok(Self {
            hc_attention: config.hc.load(loader, &name("hc_attn"))?,
            attention_norm: RmsNorm::load(loader, &name("attn_norm"), hidden_size, eps)?,
            attention: Attention::load(config, loader, layout, layer)?,
            hc_moe: config.hc.load(loader, &name("hc_ffn"))?,
            moe_norm: RmsNorm::load(loader, &name("ffn_norm"), hidden_size, eps)?,
            moe: config.moe.load(loader, &name("ffn"), choice)?,
        })
    }
}

impl<A: Allocator> DeepseekV4<A> {
    fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Self, LoadError> {
        let rank = loader.rank;
        let layers = rank
            .layers()
            .map(|layer| Layer::load(config, loader, layout, layer))
            .collect::<Result<_, _>>()?;
        let hc_head = config.hc.load_head(loader, "hc_head")?;
        let mtp = (config.attention.outline.has_mtp() && rank.is_last_stage())
            .then(|| Mtp::load(config, loader, layout, tokens));
        let mtp = mtp.transpose()?;
        let taps = config.dspark.as_ref().map(|own| {
            Taps::new(
                own,
                loader,
                config.hc.streams(),
                [tokens, config.attention.outline.hidden_size],
            )
        });
        let taps = taps.transpose()?.flatten();
        let dspark = config.dspark.as_ref().filter(|_| rank.is_last_stage());
        let context = dspark
            .map(|own| Context::load(&config.attention, own, loader, layout, tokens))
            .transpose()?;
        let dspark = dspark.filter(|_| config.attention.outline.drafter == Drafter::Dspark);
        let dspark = dspark
            .map(|own| loader.outside_digest(|loader| Dspark::load(config, own, loader, layout)));
        let dspark = dspark.transpose()?;
        let buffers = Buffers {
            residual: config.hc.residual(loader.device, tokens)?,
            normed: loader.device.rows(tokens, config.attention.outline.hidden_size)?,
            moe_input: loader.device.rounded_rows(tokens, config.attention.outline.hidden_size)?,
            attention: AttentionBuffers::new(config, loader.device, loader.rank, tokens)?,
            moe: config.moe.buffers(loader.device, loader.rank, tokens)?,
        };
        let layer_count = config.attention.drafter_layers().end;
        Ok(Self { rank, layers, layer_count, hc_head, mtp, taps, context, dspark, buffers })
    }
}

impl<B: V4Ops> Load<B> for Config {
    fn load(
        &self,
        loader: &mut Loader<'_, B>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Box<dyn Trunk<B>>, LoadError> {
        Ok(Box::new(DeepseekV4::load(self, loader, layout, tokens)?))
    }
}

impl<B: V4Ops> Trunk<B> for DeepseekV4<B> {
    fn forward(&mut self, pass: &mut Pass<'_, B>, hidden: &mut B::Rows) {
        let b = &mut self.buffers;
        if self.rank.is_first_stage() {
            b.residual.expand(pass, hidden);
        }
        pass.receive(&mut b.residual.streams);
        if let Some(taps) = self.taps.as_mut().filter(|taps| taps.are_received) {
            pass.receive(&mut taps.means);
        }
        b.attention.fill_angles(pass);
        for (number, layer) in self.rank.layers().zip(&self.layers) {
            pass.enter_layer(number, self.layer_count);
            layer.forward(pass, b, hidden);
            if let Some(taps) = &mut self.taps {
                taps.take(pass, number, &b.residual.streams);
            }
        }
        pass.send(&b.residual.streams);
        if let Some(taps) = &self.taps {
            pass.send(&taps.means);
            if let Some(context) = &mut self.context {
                context.store(pass, taps, b.attention.window_angles(), &mut b.normed);
            }
        }
        if self.rank.is_last_stage() {
            b.residual.collapse(pass, &self.hc_head, hidden);
        }
    }

    fn forward_mtp(&mut self, pass: &mut Pass<'_, B>, hidden: &mut B::Rows) {
        if let Some(mtp) = &mut self.mtp {
            pass.enter_layer(self.layer_count - 1, self.layer_count);
            mtp.forward(pass, &mut self.buffers, hidden);
        }
    }

    fn forward_block(&mut self, pass: &mut Pass<'_, B>, hidden: &mut B::Rows) {
        if let Some(dspark) = &mut self.dspark {
            dspark.forward(pass, &mut self.buffers, hidden);
        }
    }

    fn choose_block(&mut self, pass: &mut Pass<'_, B>, logits: &B::Rows) {
        if let Some(dspark) = &mut self.dspark {
            dspark.head.choose(pass, logits);
        }
    }
}

impl<B: V4Ops> Layer<B> {
    /// Updates the residual. `hidden` is scratch space of `[tokens, hidden_size]`.
    fn forward(&self, pass: &mut Pass<'_, B>, buffers: &mut Buffers<B>, hidden: &mut B::Rows) {
        let Buffers { residual, normed, moe_input, attention, moe } = buffers;
        residual.pre(pass, &self.hc_attention, hidden);
        self.attention_norm.forward(pass, hidden, normed);
        pass.trace("attention input", normed);
        self.attention.forward(pass, normed, attention, hidden);
        if pass.ends_with_cache() {
            return self.attention.store_state(pass, attention);
        }
        residual.post(pass, hidden);

        residual.pre(pass, &self.hc_moe, hidden);
        self.moe_norm.forward(pass, hidden, moe_input);
        // Here it shares the norm's launch.
        self.attention.store_state(pass, attention);
        pass.trace("mlp input", moe_input);
        self.moe.forward(pass, moe_input, moe, hidden);
        residual.post(pass, hidden);
        pass.trace("residual", &residual.streams);
    }
}
