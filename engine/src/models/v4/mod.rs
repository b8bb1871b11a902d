//! DeepSeek-V4: several residual streams, compressed attention, and experts in every layer.

mod attention;
mod compressor;
mod config;
mod mtp;

use attention::Attention;
use baton_kernels::{Allocator, Backend, ExpertChoice, HyperConnection, Pairing, Rope, Scoring};
pub use config::Config;
use mtp::Mtp;

use super::{Pass, mlp, mlp::Mlp};
use crate::{Layout, LoadError, loader::Loader};

pub struct V4<A: Allocator> {
    layers: Vec<Layer<A>>,
    head: HyperConnection<A>,
    mtp: Option<Mtp<A>>,
    buffers: Buffers<A>,
}

struct Buffers<A: Allocator> {
    streams: A::Rows,
    weights: A::Rows,
    head_weights: A::Rows,
    normed: A::Rows,
    attention: attention::Buffers<A>,
    mlp: mlp::Buffers<A>,
}

struct Layer<A: Allocator> {
    attention_mixer: HyperConnection<A>,
    attention_norm: A::Vector,
    attention: Attention<A>,
    mlp_mixer: HyperConnection<A>,
    mlp_norm: A::Vector,
    mlp: Mlp<A>,
    eps: f32,
}

/// The last `rotary_width` channels of each head turn.
fn rope_of(head_width: usize, rotary_width: usize) -> Rope {
    let first_channel = head_width - rotary_width;
    Rope { head_width, first_channel, pairing: Pairing::Interleaved, inverse: false }
}

impl Config {
    fn streams(&self) -> usize {
        self.keys.hc_mult.into()
    }

    /// The numbers that read the streams, write to them and move between them.
    fn block_numbers(&self) -> usize {
        self.streams() * (2 + self.streams())
    }

    fn connection<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        at: &str,
        [numbers, scales]: [usize; 2],
    ) -> Result<HyperConnection<A>, LoadError> {
        Ok(HyperConnection {
            projection: loader.f32_matrix(&format!("{at}_fn"), [numbers, self.streams_width()])?,
            base: loader.vector(&format!("{at}_base"), &[numbers])?,
            scale: loader.vector(&format!("{at}_scale"), &[scales])?,
            norm_eps: self.outline.rms_norm_eps,
            eps: self.keys.hc_eps,
            sinkhorn_rounds: self.keys.hc_sinkhorn_iters.into(),
        })
    }

    fn layer<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        layer: usize,
    ) -> Result<Layer<A>, LoadError> {
        let (at, hidden, sizes) =
            (self.name(layer), self.outline.hidden_size, [self.block_numbers(), 3]);
        let experts = self.mlp.n_routed_experts;
        let choice = if layer < self.keys.num_hash_layers.min(self.outline.num_hidden_layers) {
            let shape = [self.outline.vocab_size, self.mlp.num_experts_per_tok];
            ExpertChoice::Hash(loader.table(&format!("{at}.ffn.gate.tid2eid"), shape, experts)?)
        } else {
            let bias = loader.vector(&format!("{at}.ffn.gate.bias"), &[experts])?;
            ExpertChoice::TopK { bias, groups: 1, kept_groups: 1 }
        };
        let (names, scoring) = (["w1", "w3", "w2"], Scoring::SqrtSoftplus);
        Ok(Layer {
            attention_mixer: self.connection(loader, &format!("{at}.hc_attn"), sizes)?,
            attention_norm: loader.gain(&format!("{at}.attn_norm"), hidden)?,
            attention: Attention::load(self, loader, layout, layer)?,
            mlp_mixer: self.connection(loader, &format!("{at}.hc_ffn"), sizes)?,
            mlp_norm: loader.gain(&format!("{at}.ffn_norm"), hidden)?,
            mlp: self.mlp.load_routed(loader, &format!("{at}.ffn"), names, scoring, choice)?,
            eps: self.outline.rms_norm_eps,
        })
    }
}

impl<A: Allocator> V4<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Self, LoadError> {
        let layers =
            (0..config.outline.num_hidden_layers).map(|at| config.layer(loader, layout, at));
        let layers = layers.collect::<Result<_, _>>()?;
        let head = config.connection(loader, "hc_head", [config.streams(), 1])?;
        let mtp = config.outline.has_mtp.then(|| Mtp::load(config, loader, layout, tokens));
        let (rank, device) = (loader.rank, &mut *loader.device);
        let buffers = Buffers {
            streams: device.rows(tokens, config.streams_width())?,
            weights: device.rows(tokens, config.block_numbers())?,
            head_weights: device.rows(tokens, config.streams())?,
            normed: device.rows(tokens, config.outline.hidden_size)?,
            attention: attention::Buffers::new(config, device, rank, tokens)?,
            mlp: config.mlp.buffers(device, rank, tokens, config.mlp.shared_width())?,
        };
        Ok(Self { layers, head, mtp: mtp.transpose()?, buffers })
    }
}

impl<B: Backend> V4<B> {
    pub fn forward(&mut self, pass: &mut Pass<'_, B>, hidden: &mut B::Rows) {
        let b = &mut self.buffers;
        pass.hc_expand(hidden, &mut b.streams);
        b.attention.begin(pass);
        for (number, layer) in self.layers.iter().enumerate() {
            pass.enter_layer(number, self.layers.len() + usize::from(self.mtp.is_some()));
            layer.forward(pass, b, hidden);
        }
        b.collapse(pass, &self.head, hidden);
    }

    pub fn guess(&mut self, pass: &mut Pass<'_, B>, hidden: &mut B::Rows) {
        pass.enter_layer(self.layers.len(), self.layers.len() + 1);
        self.mtp.iter_mut().for_each(|mtp| mtp.forward(pass, &mut self.buffers, hidden));
    }
}

impl<B: Backend> Buffers<B> {
    fn collapse(&mut self, pass: &mut Pass<'_, B>, head: &HyperConnection<B>, out: &mut B::Rows) {
        if pass.wants_logits() {
            pass.hc_pre(&self.streams, head, &mut self.head_weights, out);
        }
    }
}

impl<B: Backend> Layer<B> {
    /// Updates the streams. `hidden` is working space.
    fn forward(&self, pass: &mut Pass<'_, B>, b: &mut Buffers<B>, hidden: &mut B::Rows) {
        let Buffers { streams, weights, normed, .. } = b;
        pass.hc_pre(streams, &self.attention_mixer, weights, hidden);
        pass.rms_norm(hidden, &self.attention_norm, self.eps, normed);
        pass.trace("attention input", normed);
        self.attention.forward(pass, normed, &mut b.attention, hidden);
        if pass.ends_with_cache() {
            return;
        }
        pass.hc_post(streams, weights, hidden);

        pass.hc_pre(streams, &self.mlp_mixer, weights, hidden);
        pass.rms_norm(hidden, &self.mlp_norm, self.eps, normed);
        pass.trace("mlp input", normed);
        self.mlp.forward(pass, normed, &mut b.mlp, hidden);
        pass.hc_post(streams, weights, hidden);
        pass.trace("residual", streams);
    }
}
