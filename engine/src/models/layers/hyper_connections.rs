//! Manifold-constrained hyper-connections (mHC), which widen the residual to `hc_mult` streams.
//!
//! ```text
//! x         = Σ_i pre[i] · stream[i]                                      (hc_pre)
//! stream[j] = post[j] · sublayer(norm(x)) + Σ_i comb[i][j] · stream[i]    (hc_post)
//! ```
//!
//! Each token's `pre`, `post` and `comb` are projected from its streams. All is replicated.

use baton_kernels::{Allocator, Backend, BackendError, HyperConnection, HyperConnectionOps};
use serde::Deserialize;

use crate::{
    LoadError,
    checkpoint::JsonFile,
    loader::Loader,
    models::{Pass, outline::size},
};

#[derive(Deserialize)]
pub struct HcConfig {
    #[serde(deserialize_with = "size")]
    hidden_size: usize,
    rms_norm_eps: f32,
    hc_mult: u8,
    hc_sinkhorn_iters: u8,
    hc_eps: f32,
}

/// The residual of a step's tokens.
pub struct HcResidual<A: Allocator> {
    /// `[tokens, hc_mult * hidden_size]`.
    pub streams: A::Rows,
    /// `[tokens, hc_mult * (2 + hc_mult)]`: the present sublayer's `pre`, `post` and `comb`.
    weights: A::Rows,
    /// `[tokens, hc_mult]`: the `pre` before the LM head.
    head_weights: A::Rows,
}

impl HcConfig {
    pub fn parse(file: &JsonFile) -> Result<Self, LoadError> {
        let config: Self = file.parse()?;
        let is_valid = config.hc_mult > 0 && config.hc_eps >= 0.0;
        file.require(is_valid, "hc_mult must be positive, and hc_eps not negative")?;
        Ok(config)
    }

    pub fn streams(&self) -> usize {
        self.hc_mult.into()
    }

    /// The channels of one token's streams together.
    pub fn residual_width(&self) -> usize {
        self.streams() * self.hidden_size
    }

    /// How many values `pre`, `post` and `comb` have together.
    pub fn sublayer_weights(&self) -> usize {
        self.streams() * (2 + self.streams())
    }

    /// Loads the connection around a sublayer.
    pub fn load<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        prefix: &str,
    ) -> Result<HyperConnection<A>, LoadError> {
        self.load_sized(loader, prefix, self.sublayer_weights(), 3)
    }

    /// Loads the connection before the LM head, which has only `pre`.
    pub fn load_head<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        prefix: &str,
    ) -> Result<HyperConnection<A>, LoadError> {
        self.load_sized(loader, prefix, self.streams(), 1)
    }

    fn load_sized<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        prefix: &str,
        weights: usize,
        scales: usize,
    ) -> Result<HyperConnection<A>, LoadError> {
        let shape = [weights, self.residual_width()];
        Ok(HyperConnection {
            projection: loader.f32_matrix(&format!("{prefix}_fn"), shape)?,
            base: loader.vector(&format!("{prefix}_base"), &[weights])?,
            scale: loader.vector(&format!("{prefix}_scale"), &[scales])?,
            norm_eps: self.rms_norm_eps,
            eps: self.hc_eps,
            sinkhorn_rounds: self.hc_sinkhorn_iters.into(),
        })
    }

    pub fn residual<A: Allocator>(
        &self,
        device: &mut A,
        tokens: usize,
    ) -> Result<HcResidual<A>, BackendError> {
        Ok(HcResidual {
            streams: device.rows(tokens, self.residual_width())?,
            weights: device.rows(tokens, self.sublayer_weights())?,
            head_weights: device.rows(tokens, self.streams())?,
        })
    }
}

impl<B: Backend + HyperConnectionOps> HcResidual<B> {
    /// Starts every stream as a copy of the embeddings.
    pub fn expand(&mut self, pass: &mut Pass<'_, B>, embeddings: &B::Rows) {
        pass.hc_expand(embeddings, &mut self.streams);
    }

    /// Mixes the streams into a sublayer's input, and keeps the weights for [`post`](Self::post).
    pub fn pre(&mut self, pass: &mut Pass<'_, B>, hc: &HyperConnection<B>, out: &mut B::Rows) {
        pass.hc_pre(&self.streams, hc, None, &mut self.weights, out);
    }

    /// Adds the sublayer's output to the streams.
    pub fn post(&mut self, pass: &mut Pass<'_, B>, update: &B::Rows) {
        pass.hc_post(&mut self.streams, &self.weights, update);
    }

    /// Mixes the streams into the LM head's input, if any logits are wanted.
    pub fn collapse(&mut self, pass: &mut Pass<'_, B>, hc: &HyperConnection<B>, out: &mut B::Rows) {
        if pass.wants_logits() {
            pass.hc_pre(&self.streams, hc, None, &mut self.head_weights, out);
        }
    }
}
