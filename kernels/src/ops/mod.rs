//! The operations that models are written against.
//!
//! They read positions and page tables from the batch given to [`begin`](crate::Backend::begin).
//! They return nothing, so a device may run them asynchronously, and reports a failure when it is
//! next waited for. Shapes are the model's responsibility, and a mismatch panics.

mod family;

pub use family::{
    CompressorOps, HyperConnectionOps, IndexerOps, MlaOps, MoeOps, MtpOps, WindowOps,
};

use crate::{Allocator, Paged, Rope};

/// The operations of a dense transformer, which every backend has.
pub trait Ops: Allocator {
    /// Looks up each token's row of `table`.
    fn embed(&mut self, table: &Self::Matrix, out: &mut Self::Rows);

    /// Multiplies one input by each of several matrices.
    fn matmul(&mut self, input: &Self::Rows, products: &mut [(&Self::Matrix, &mut Self::Rows)]);

    /// Multiplies each equal share of the input by a matrix of its own, and joins the results.
    fn matmul_groups(&mut self, input: &Self::Rows, groups: &Self::Stack, out: &mut Self::Rows);

    /// Cuts each of `heads` into a first and a second part, as wide as those of the outputs.
    fn split(&mut self, input: &Self::Rows, heads: usize, parts: [&mut Self::Rows; 2]);

    /// The reverse of [`split`](Self::split).
    fn join(&mut self, parts: [&Self::Rows; 2], heads: usize, out: &mut Self::Rows);

    /// `rows += other`.
    fn add(&mut self, rows: &mut Self::Rows, other: &Self::Rows);

    /// Adds `bias` to every row.
    fn add_bias(&mut self, rows: &mut Self::Rows, bias: &Self::Vector);

    /// Each stretch that is as wide as `gain` has a norm of its own.
    fn rms_norm(&mut self, input: &Self::Rows, gain: &Self::Vector, eps: f32, out: &mut Self::Rows);

    /// `gate = silu(min(gate, limit)) * clamp(up, -limit, limit)`.
    fn swiglu(&mut self, gate: &mut Self::Rows, up: &Self::Rows, limit: f32);

    /// Writes a cosine and a sine for each frequency, at the first position of each token's group
    /// of `group_tokens`.
    fn rope_angles(
        &mut self,
        frequencies: &Self::Vector,
        group_tokens: usize,
        out: &mut Self::Rows,
    );

    /// Turns every head of `rows` by [`rope_angles`](Self::rope_angles).
    fn rope(&mut self, rows: &mut Self::Rows, angles: &Self::Rows, rope: Rope);

    /// Rounds the rows that complete an entry to the cache's format, and writes them.
    fn store(&mut self, rows: &Self::Rows, to: Paged);

    /// Causal attention over the whole of each sequence, with grouped query heads.
    fn attend_gqa(
        &mut self,
        queries: &Self::Rows,
        keys: Paged,
        values: Paged,
        out: &mut Self::Rows,
    );

    /// Keeps the rows of the tokens that the batch wants logits for.
    fn select_outputs(&mut self, input: &Self::Rows, out: &mut Self::Rows);
}

/// Communication between the ranks of a worker. All ranks must make the same calls in one order.
pub trait Collectives: Allocator {
    /// Replaces each rank's rows by the sum of them all, taken in the order of the ranks.
    fn all_reduce(&mut self, rows: &mut Self::Rows);
}
