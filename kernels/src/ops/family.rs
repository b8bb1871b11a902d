//! The operations that only some model families need.
//!
//! None is part of [`Backend`](crate::Backend): a family names those that it needs as bounds.

use crate::{
    Allocator, Candidates, DraftSlot, Experts, HyperConnection, MlaInputs, Paged, Pooling, Rope,
    Routing, SlotInputs, Window,
};

/// Mixture-of-experts (MoE) layers.
pub trait MoeOps: Allocator {
    /// Gives each row of `like` a row of zeros, for a layer with no shared expert to add to.
    fn zero(&mut self, like: &Self::Rows, out: &mut Self::Rows);

    /// Chooses each token's top-k experts, and replaces the router's logits by their weights.
    fn route(
        &mut self,
        logits: &mut Self::Rows,
        routing: &Routing<Self>,
        out: &mut Self::TopkIndices,
    );

    /// Adds the weighted outputs of each token's experts on this rank, in the order of their ids,
    /// each to its [part](crate::Collectives) of `out`.
    /// `routes` is what [`route`](Self::route) gave, and `limit` is SwiGLU's.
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
    /// `out` is `[tokens, heads * value width]`. It uses `queries` up. Both must be
    /// [rounded](Allocator::rounded_rows).
    fn attend_mla(
        &mut self,
        queries: &mut Self::Rows,
        attention: &MlaInputs<'_, Self>,
        out: &mut Self::Rows,
    );
}

/// The indexer of sparse attention, which chooses the top-k cache entries for each token.
pub trait IndexerOps: Allocator {
    /// With an RMSNorm after it, this makes a LayerNorm.
    fn subtract_mean(&mut self, rows: &mut Self::Rows);

    /// Finds each token's top-k entries by `Σ_heads weight * max(0, query · key)`, or all of them
    /// if there are at most k. Ties go to the earlier entry. If any score is NaN, the list is
    /// marked, and attention gives that token NaN.
    ///
    /// It uses `queries` up, and first rotates them, which must be by neighbours.
    fn index_topk(
        &mut self,
        queries: &mut Self::Rows,
        rotation: (&Self::Rows, Rope),
        weights: &Self::Rows,
        keys: Paged,
        candidates: Candidates<'_, Self>,
        out: &mut Self::TopkIndices,
    );
}

/// DeepSeek-V4's KV compressor, which pools several tokens into one cache entry.
pub trait CompressorOps: Allocator {
    /// Gives each token that ends a group the group's weighted mean, and each other one zeros.
    fn compress(&mut self, pooling: &Pooling<'_, Self>, out: &mut Self::Rows);

    /// Keeps what the next step needs of this one's tokens. It must follow `compress`, with the
    /// same inputs.
    fn store_carry(&mut self, pooling: &Pooling<'_, Self>);
}

/// Sliding windows, kept as rings in a request's state.
pub trait WindowOps: Allocator {
    /// Writes rows to their requests' rings. It must follow attention, which reads the rows that
    /// these overwrite.
    fn store_window(&mut self, rows: &Self::Rows, to: Window);
}

/// Hyper-connections (mHC), which widen the residual to several streams of the hidden size.
pub trait HyperConnectionOps: Allocator {
    /// Starts each residual stream as a copy of the input.
    fn hc_expand(&mut self, input: &Self::Rows, out: &mut Self::Rows);

    /// Computes each token's `pre`, `post` and `comb` as `weights`. It mixes the streams by that
    /// `pre`, or else by that of the `earlier` weights.
    fn hc_pre(
        &mut self,
        streams: &Self::Rows,
        connection: &HyperConnection<Self>,
        earlier: Option<&Self::Rows>,
        weights: &mut Self::Rows,
        out: &mut Self::Rows,
    );

    /// Only mixes the streams, by the `pre` of `weights`.
    fn hc_mix(&mut self, streams: &Self::Rows, weights: &Self::Rows, out: &mut Self::Rows);

    /// Mixes the streams by `comb` and adds `update` by `post`, with the weights of `hc_pre`.
    fn hc_post(&mut self, streams: &mut Self::Rows, weights: &Self::Rows, update: &Self::Rows);
}

/// A trunk whose upper layers write no pages, and so run only on the
/// [tail](crate::Batch::end_tail) of a prompt.
pub trait TailOps: Allocator {
    /// Ends the step for the other rows. The `live` buffers lose them too.
    fn keep_tail(&mut self, live: &mut [&mut Self::Rows]);
}

/// Engram, which adds what it finds in huge tables on the host to the residual streams.
pub trait EngramOps: Allocator {
    /// Gives each token its E4M3 codes, and then an E8M0 scale for each [`ENGRAM_BLOCK`] of them.
    /// It must come before the step's operations, even if those are a graph.
    fn feed(&mut self, bytes: &[u8], to: &mut Self::HostRows);

    fn widen(&mut self, fed: &Self::HostRows, out: &mut Self::Rows);

    /// `found` has a key for each stream, and then a value. With `t` the product of the stream, its
    /// key (both normalised) and its slices of the two `gains`, over the root of their width, the
    /// stream gets `sigmoid(sign(t) * sqrt(|t|))` of the value.
    fn add_gated(
        &mut self,
        streams: &mut Self::Rows,
        found: &Self::Rows,
        gains: [&Self::Vector; 2],
        eps: f32,
    );
}

pub const ENGRAM_BLOCK: usize = 32;

/// Multi-token prediction (MTP).
pub trait MtpOps: WindowOps {
    /// Shifts rows by one position: each token gets the row of the token before it. A sequence's
    /// first token in the step gets the f32 row kept in `last`, or zeros at position 0.
    fn preceding(&mut self, rows: &Self::Rows, last: Window, out: &mut Self::Rows);
}

/// A drafter that guesses a block of tokens in one pass, as DSpark does.
pub trait BlockDraftOps: WindowOps {
    /// Writes the mean of each token's `count` residual streams to the `nth` slice of `out`.
    fn mean_streams(
        &mut self,
        streams: &Self::Rows,
        count: usize,
        nth: usize,
        out: &mut Self::Rows,
    );

    /// Looks up the token of one slot of each sequence.
    fn embed_slot(&mut self, table: &Self::Matrix, slot: DraftSlot, out: &mut Self::Rows);

    /// Takes the likeliest token of one slot of each sequence, and makes it the next slot's token.
    /// [`drafted`](crate::Backend::drafted) gives it to the host.
    fn draft_slot(&mut self, inputs: &SlotInputs<'_, Self>, slot: DraftSlot);
}
