//! What the blocks for multi-token prediction have in common.
//!
//! A block is one more layer. Its row at a position is made of that token and of what the trunk left
//! of the token before, so it can guess what follows a token that the trunk has not yet seen.

use baton_kernels::{Allocator, Backend, CacheDtype, RowFormat, Window};

use super::{Outline, Pass};
use crate::{Layout, LoadError, cache::StateSpec, loader::Loader};

/// The two inputs of a block, each after its norm.
pub struct Inputs<A: Allocator> {
    pub token: A::Rows,
    pub before: A::Rows,
    raw_before: A::Rows,
    token_norm: A::Vector,
    before_norm: A::Vector,
    last: Window,
    eps: f32,
}

/// What the trunk left of a request's latest token.
pub fn state(width: usize) -> StateSpec {
    StateSpec { name: "mtp_input", bytes: row(width).bytes() }
}

fn row(width: usize) -> RowFormat {
    RowFormat { dtype: CacheDtype::F32, width, bf16_tail: 0 }
}

impl<A: Allocator> Inputs<A> {
    /// The trunk's rows are `width` wide, and `state` is the number of the piece that keeps one.
    pub fn load(
        outline: &Outline,
        loader: &mut Loader<'_, A>,
        at: &str,
        (layout, state): (&Layout, usize),
        [tokens, width]: [usize; 2],
    ) -> Result<Self, LoadError> {
        Ok(Self {
            token: loader.device.rows(tokens, outline.hidden_size)?,
            before: loader.device.rows(tokens, width)?,
            raw_before: loader.device.rows(tokens, width)?,
            token_norm: loader.gain(&format!("{at}.enorm"), outline.hidden_size)?,
            before_norm: loader.gain(&format!("{at}.hnorm"), outline.hidden_size)?,
            last: Window { place: layout.slotted(state, 0), tokens: 1, row: row(width) },
            eps: outline.rms_norm_eps,
        })
    }
}

impl<B: Backend> Inputs<B> {
    pub fn forward(&mut self, pass: &mut Pass<'_, B>, embedded: &B::Rows, trunk: &B::Rows) {
        pass.preceding(trunk, self.last, &mut self.raw_before);
        // A pass that guesses runs ahead of the trunk, which has then left nothing new.
        if !pass.wants_logits() {
            pass.store_window(trunk, self.last);
        }
        pass.rms_norm(embedded, &self.token_norm, self.eps, &mut self.token);
        pass.rms_norm(&self.raw_before, &self.before_norm, self.eps, &mut self.before);
    }
}
