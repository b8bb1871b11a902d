//! Engram, which adds to the streams what its table has for a token's [n-grams](super::ngrams). All
//! its weights are replicated.

use baton_kernels::{Allocator, BackendError, ENGRAM_BLOCK};

use super::{V41Ops, config::Config};
use crate::{
    LoadError,
    loader::Loader,
    models::{Outline, Pass},
};

pub struct Engram<A: Allocator> {
    /// Which of the host's tables is its own, and the step's rows of that.
    pub table: usize,
    pub fed: A::HostRows,
    /// `[(hc_mult + 1) * hidden_size, the channels of a token's rows]`.
    wkv: A::Matrix,
    /// `[hc_mult, hidden_size]` each.
    gains: [A::Vector; 2],
    eps: f32,
}

pub struct EngramBuffers<A: Allocator> {
    /// The input and the output of `wkv`.
    rows: A::Rows,
    found: A::Rows,
}

fn wkv_shape(config: &Config) -> [usize; 2] {
    [config.hc.residual_width() + config.attention.outline.hidden_size, config.engram.channels()]
}

impl<A: Allocator> EngramBuffers<A> {
    pub fn new(config: &Config, device: &mut A, tokens: usize) -> Result<Self, BackendError> {
        let [outputs, inputs] = wkv_shape(config);
        Ok(Self {
            rows: device.rounded_rows(tokens, inputs)?,
            found: device.rows(tokens, outputs)?,
        })
    }
}

impl<A: Allocator> Engram<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layer: usize,
        tokens: usize,
    ) -> Result<Option<Self>, LoadError> {
        let Some(table) = config.engram.table_of(layer) else { return Ok(None) };
        let Outline { hidden_size, rms_norm_eps: eps, .. } = config.attention.outline;
        let name = |tensor| format!("layers.{layer}.engram.{tensor}");
        let mut gain = |tensor| loader.vector(&name(tensor), &[config.hc.streams(), hidden_size]);
        let channels = config.engram.channels();
        Ok(Some(Self {
            table,
            gains: [gain("q_weight")?, gain("k_weight")?],
            fed: loader.device.host_rows(tokens, channels + channels / ENGRAM_BLOCK)?,
            wkv: loader.matrix(&name("wkv"), wkv_shape(config))?,
            eps,
        }))
    }
}

impl<B: V41Ops> Engram<B> {
    pub fn forward(&self, pass: &mut Pass<'_, B>, b: &mut EngramBuffers<B>, streams: &mut B::Rows) {
        pass.widen(&self.fed, &mut b.rows);
        pass.matmul(&b.rows, &mut [(&self.wkv, &mut b.found)]);
        pass.add_gated(streams, &b.found, self.gains.each_ref(), self.eps);
        pass.trace("engram", streams);
    }
}
