//! The operations that models are written against.
//!
//! They read positions and block tables from the batch given to [`begin`](crate::Backend::begin).
//! They return nothing, so a device may run them asynchronously, and reports a failure when it is
//! next waited for. Shapes are the model's responsibility, and a mismatch panics.

mod family;

pub use family::{
    BlockDraftOps, CompressorOps, ENGRAM_BLOCK, EngramOps, HyperConnectionOps, IndexerOps, MlaOps,
    MoeOps, MtpOps, TailOps, WindowOps,
};

use crate::{Allocator, Paged, Rope};

/// The operations of a dense transformer, which every backend has.
pub trait Ops: Allocator {
    /// Looks up each token's row of `table`.
    fn embed(&mut self, table: &Self::Matrix, out: &mut Self::Rows);

    /// Multiplies one input by each of several matrices.
    fn matmul(&mut self, input: &Self::Rows, products: &mut [(&Self::Matrix, &mut Self::Rows)]);

    /// A block-diagonal matmul: each slice of the input has its own matrix, as a head has. The
    /// matrices may differ in their inputs.
    fn matmul_groups(&mut self, input: &Self::Rows, groups: &Self::Stack, out: &mut Self::Rows);

    /// Splits each head in two: `[heads * (a + b)]` into `[heads * a]` and `[heads * b]`.
    fn split(&mut self, input: &Self::Rows, heads: usize, parts: [&mut Self::Rows; 2]);

    /// The reverse of [`split`](Self::split).
    fn join(&mut self, parts: [&Self::Rows; 2], heads: usize, out: &mut Self::Rows);

    /// `rows += other`.
    fn add(&mut self, rows: &mut Self::Rows, other: &Self::Rows);

    /// Adds `bias` to the first channels of every row.
    fn add_bias(&mut self, rows: &mut Self::Rows, bias: &Self::Vector);

    /// RMSNorm. In a row that is wider than `gain`, each slice of that width is normalised by
    /// itself.
    fn rms_norm(&mut self, input: &Self::Rows, gain: &Self::Vector, eps: f32, out: &mut Self::Rows);

    /// `gate = silu(min(gate, limit)) * clamp(up, -limit, limit)`. It uses `up` up.
    fn swiglu(&mut self, gate: &mut Self::Rows, up: &mut Self::Rows, limit: f32);

    /// Writes each token's RoPE cosines and then sines, one for each frequency. They are those of
    /// its position rounded down to a multiple of `group_tokens`.
    fn rope_angles(
        &mut self,
        frequencies: &Self::Vector,
        group_tokens: usize,
        out: &mut Self::Rows,
    );

    /// Rotates every head of `rows` by [`rope_angles`](Self::rope_angles).
    fn rope(&mut self, rows: &mut Self::Rows, angles: &Self::Rows, rope: Rope);

    /// Writes rows to the KV cache, in its format. If an entry stands for several tokens, only the
    /// row of the last one is written.
    fn store(&mut self, rows: &Self::Rows, to: Paged);

    /// Causal grouped-query attention (GQA) over each sequence's whole KV cache. Only `out` is
    /// [rounded](Allocator::rounded_rows).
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

/// How many of `outputs` each rank but the last computes, in whole tiles of any GPU's products.
pub fn output_share(outputs: usize, ranks: usize) -> usize {
    outputs.div_ceil(ranks).next_multiple_of(16)
}

/// Communication between the ranks of a worker. All ranks must make the same calls in one order.
///
/// A sum that ranks may share is cut into fixed parts, and `parts` has this rank's side by side:
/// `[tokens, parts * width]`. They are added one by one, in order, wherever they were computed.
/// Parts and gathered rows must be [rounded](Allocator::rounded_rows).
pub trait Collectives: Ops {
    /// Tensor-parallel ranks all get the sum of all their parts. Any other rank has them all.
    fn sum_parts(&mut self, parts: &Self::Rows, out: &mut Self::Rows);

    /// Gives each data-parallel rank the rows of all. Operations on `all` then work on those, so
    /// they cannot be ones that read a token's position.
    fn gather_rows(&mut self, own: &Self::Rows, all: &mut Self::Rows);

    /// Sums the ranks' parts of gathered rows, and gives each rank its own rows.
    fn scatter_parts(&mut self, parts: &Self::Rows, out: &mut Self::Rows);

    /// A product that only the first tensor-parallel rank needs, which has the `whole` matrix. If
    /// there are few rows, each rank computes its [share](output_share) of the outputs.
    fn matmul_shared(
        &mut self,
        input: &Self::Rows,
        whole: Option<&Self::Matrix>,
        _share: &Self::Matrix,
        out: &mut Self::Rows,
    ) {
        if let Some(whole) = whole {
            self.matmul(input, &mut [(whole, out)]);
        }
    }

    /// Gives rows to the next stage of a pipeline, if there is one.
    fn send(&mut self, rows: &Self::Rows);

    /// Takes the step's rows from the stage before, if there is one.
    fn receive(&mut self, rows: &mut Self::Rows);

    fn send_topk(&mut self, topk: &mut Self::TopkIndices);

    fn receive_topk(&mut self, topk: &mut Self::TopkIndices);
}
