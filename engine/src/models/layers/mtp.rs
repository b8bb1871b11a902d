//! The inputs of a block for multi-token prediction (MTP).
//!
//! The block is one more layer. At position `p` it takes the embedding of token `p` and the trunk's
//! output at `p - 1`, so it can draft token `p + 1` before the trunk has seen token `p`.

use baton_kernels::{Allocator, Backend, CacheDtype, MtpOps, RowFormat, Slotted, Window};

use super::norm::RmsNorm;
use crate::{
    LoadError,
    cache::StateSpec,
    loader::Loader,
    models::{Outline, Pass},
};

pub struct MtpInputs<A: Allocator> {
    /// `[tokens, hidden_size]`: each token's embedding, after `enorm`.
    pub embedding: A::Rows,
    /// `[tokens, trunk_width]`: the trunk's output at the position before, after `hnorm`.
    pub previous: A::Rows,
    raw_previous: A::Rows,
    enorm: RmsNorm<A>,
    hnorm: RmsNorm<A>,
    /// Keeps the trunk's output for a request's latest token until its next step.
    latest_output: Window,
}

/// The per-request state of an MTP block whose trunk gives `trunk_width` channels for a token. Only
/// the last stage has any of it.
pub fn state(trunk_width: usize, is_last_stage: bool) -> StateSpec {
    StateSpec {
        name: "mtp_input",
        bytes: 0..if is_last_stage { row(trunk_width).bytes() } else { 0 },
    }
}

fn row(width: usize) -> RowFormat {
    RowFormat { dtype: CacheDtype::F32, width, bf16_tail: 0 }
}

impl<A: Allocator> MtpInputs<A> {
    /// `place` is where the layout has put the [`state`].
    pub fn load(
        outline: &Outline,
        loader: &mut Loader<'_, A>,
        prefix: &str,
        place: Slotted,
        [tokens, trunk_width]: [usize; 2],
    ) -> Result<Self, LoadError> {
        let Outline { hidden_size, rms_norm_eps, .. } = *outline;
        Ok(Self {
            embedding: loader.device.rows(tokens, hidden_size)?,
            previous: loader.device.rows(tokens, trunk_width)?,
            raw_previous: loader.device.rows(tokens, trunk_width)?,
            enorm: RmsNorm::load(loader, &format!("{prefix}.enorm"), hidden_size, rms_norm_eps)?,
            hnorm: RmsNorm::load(loader, &format!("{prefix}.hnorm"), hidden_size, rms_norm_eps)?,
            latest_output: Window { place, tokens: 1, row: row(trunk_width) },
        })
    }
}

impl<B: Backend + MtpOps> MtpInputs<B> {
    pub fn forward(&mut self, pass: &mut Pass<'_, B>, embeddings: &B::Rows, trunk: &B::Rows) {
        pass.preceding(trunk, self.latest_output, &mut self.raw_previous);
        // A pass that wants logits is drafting: the trunk has not run, and has no output to keep.
        if !pass.wants_logits() {
            pass.store_window(trunk, self.latest_output);
        }
        self.enorm.forward(pass, embeddings, &mut self.embedding);
        self.hnorm.forward(pass, &self.raw_previous, &mut self.previous);
    }
}
