//! The usual pre-norm decoder layer: `x += attention(norm(x))`, and then `x += mlp(norm(x))`.

use baton_kernels::{Allocator, Backend, BackendError};

use super::{Sublayer, norm::RmsNorm};
use crate::models::Pass;

pub struct DecoderLayer<A: Allocator, Attention, Mlp> {
    pub attention_norm: RmsNorm<A>,
    pub attention: Attention,
    pub mlp_norm: RmsNorm<A>,
    pub mlp: Mlp,
}

pub struct DecoderBuffers<A: Allocator, Attention, Mlp> {
    /// `[tokens, hidden_size]` each: the sublayers' inputs, and their output.
    normed: A::Rows,
    mlp_input: A::Rows,
    update: A::Rows,
    pub attention: Attention,
    mlp: Mlp,
}

impl<A: Allocator, Attention, Mlp> DecoderBuffers<A, Attention, Mlp> {
    pub fn new(
        device: &mut A,
        [tokens, hidden_size]: [usize; 2],
        attention: Attention,
        mlp: Mlp,
    ) -> Result<Self, BackendError> {
        let normed = device.rows(tokens, hidden_size)?;
        let update = device.rows(tokens, hidden_size)?;
        let mlp_input = device.rounded_rows(tokens, hidden_size)?;
        Ok(Self { normed, mlp_input, update, attention, mlp })
    }
}

impl<B: Backend, Attention: Sublayer<B>, Mlp: Sublayer<B>> DecoderLayer<B, Attention, Mlp> {
    pub fn forward(
        &self,
        pass: &mut Pass<'_, B>,
        buffers: &mut DecoderBuffers<B, Attention::Buffers, Mlp::Buffers>,
        residual: &mut B::Rows,
    ) {
        let DecoderBuffers { normed, mlp_input, update, attention, mlp } = buffers;
        self.attention_norm.forward(pass, residual, normed);
        pass.trace("attention input", normed);
        self.attention.forward(pass, normed, attention, update);
        if pass.ends_with_cache() {
            return;
        }
        pass.add(residual, update);

        self.mlp_norm.forward(pass, residual, mlp_input);
        pass.trace("mlp input", mlp_input);
        self.mlp.forward(pass, mlp_input, mlp, update);
        pass.add(residual, update);
        pass.trace("residual", residual);
    }
}
