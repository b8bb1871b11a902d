//! The operations that only some model families need.
//!
//! None is part of [`Backend`](crate::Backend): a family names those that it needs as bounds.

use crate::{Allocator, Carry, Experts, HyperConnection, Mla, Paged, Routing, Window};

/// Mixture-of-experts (MoE) layers.
pub trait MoeOps: Allocator {
    /// Gives each token of the step a row of zeros, for a layer with no shared expert to add to.
    fn zero(&mut self, out: &mut Self::Rows);

    /// Picks each token's experts, and replaces their logits by their weights.
    fn route(
        &mut self,
        logits: &mut Self::Rows,
        routing: &Routing<Self>,
        out: &mut Self::TopkIndices,
    );

    /// Adds those of a token's experts that are here, by the weights and in the order of `route`.
    fn add_experts(
        &mut self,
        input: &Self::Rows,
        routes: (&Self::TopkIndices, &Self::Rows),
        experts: &Experts<Self>,
        limit: f32,
        out: &mut Self::Rows,
    );
}

/// Multi-head latent attention (MLA).
pub trait MlaOps: Allocator {
    /// Divides each head by its root mean square.
    fn normalize_heads(&mut self, rows: &mut Self::Rows, head_width: usize, eps: f32);

    fn attend_mla(&mut self, attention: &Mla<'_, Self>, out: &mut Self::Rows);
}

/// The indexer of sparse attention, which chooses the top-k cache entries for each token.
pub trait IndexerOps: Allocator {
    /// Takes each row's mean from it.
    fn subtract_mean(&mut self, rows: &mut Self::Rows);

    /// Picks the entries with the highest sums over heads of `weight * max(0, query · key)`, or
    /// all if they fit. Of equal scores the earlier wins. A NaN among them spoils the token.
    fn index_topk(
        &mut self,
        queries: &Self::Rows,
        weights: &Self::Rows,
        keys: Paged,
        out: &mut Self::TopkIndices,
    );
}

/// DeepSeek-V4's KV compressor, which pools several tokens into one cache entry.
pub trait CompressorOps: Allocator {
    /// Gives each token the pooled values of its group so far, each channel weighted by a softmax
    /// of its gates plus `bias`, which has a row for each place in a group.
    fn compress(
        &mut self,
        values: &Self::Rows,
        gates: &Self::Rows,
        bias: &Self::Vector,
        carry: Carry,
        out: &mut Self::Rows,
    );
}

/// Sliding windows, kept as rings in a request's state.
pub trait WindowOps: Allocator {
    /// Rounds rows and writes them to their windows, once attention has read what they replace.
    fn store_window(&mut self, rows: &Self::Rows, to: Window);
}

/// Hyper-connections (mHC), which widen the residual to several copies of the hidden state.
pub trait HyperConnectionOps: Allocator {
    /// Fills each row with copies of the input's.
    fn hc_expand(&mut self, input: &Self::Rows, out: &mut Self::Rows);

    /// Finds each token's weights between its streams, and reads the streams by them.
    fn hc_pre(
        &mut self,
        streams: &Self::Rows,
        connection: &HyperConnection<Self>,
        weights: &mut Self::Rows,
        out: &mut Self::Rows,
    );

    /// Mixes the streams and adds `update`, by the weights that `hc_pre` left.
    fn hc_post(&mut self, streams: &mut Self::Rows, weights: &Self::Rows, update: &Self::Rows);
}

/// Multi-token prediction (MTP).
pub trait MtpOps: WindowOps {
    /// Gives each token the row of the one before it: of `rows`, or else of `last`, a window of one
    /// f32 row. Zeros come before a sequence's first.
    fn preceding(&mut self, rows: &Self::Rows, last: Window, out: &mut Self::Rows);
}
