//! What the [operations](crate::Ops) are told besides their buffers.

use crate::{Allocator, Paged, Window};

/// Which channels rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Channel `2i` with `2i + 1`.
    Interleaved,
    /// Channel `i` with the one half the rotary width further on.
    Halves,
}

/// Where the rotary channels lie in a row of heads, and which way they turn.
#[derive(Clone, Copy, Debug)]
pub struct Rope {
    pub head_width: usize,
    pub first_channel: usize,
    pub pairing: Pairing,
    pub inverse: bool,
}

impl Rope {
    /// Rotates the first channels of each head.
    pub fn leading(head_width: usize, pairing: Pairing) -> Self {
        Self { head_width, first_channel: 0, pairing, inverse: false }
    }
}

/// Turns a token's raw mixing numbers into the weights between its residual streams.
///
/// For `n` streams there are `n` numbers for reading them and then, except in the model's head,
/// `n` for writing to them and `n * n` for moving between them.
pub struct HyperConnection<A: Allocator> {
    /// Gives the numbers from the streams.
    pub projection: A::F32Matrix,
    /// One for each number.
    pub base: A::Vector,
    /// One for each kind of number.
    pub scale: A::Vector,
    pub norm_eps: f32,
    pub eps: f32,
    pub sinkhorn_rounds: usize,
}

/// Attention in which all heads share one row for each entry, as key and as value.
///
/// Where a result is narrower than a query, it takes the first channels of each row.
pub struct Mla<'a, A: Allocator> {
    pub queries: &'a A::Rows,
    pub heads: usize,
    pub scale: f32,
    /// The latest rows, with those of this step, which are not yet in it.
    pub window: Option<(Window, &'a A::Rows)>,
    pub entries: Option<Paged>,
    /// Which of the entries each token sees, if not all that are complete.
    pub topk: Option<&'a A::TopkIndices>,
    /// For each head, a logit that takes weight and adds nothing.
    pub sinks: Option<&'a A::Vector>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Sigmoid,
    SqrtSoftplus,
}

/// How a token's experts are chosen and weighed.
pub struct Routing<A: Allocator> {
    pub scoring: Scoring,
    pub choice: ExpertChoice<A>,
    /// Whether the chosen scores are divided by their sum.
    pub normalised: bool,
    pub factor: f32,
}

pub enum ExpertChoice<A: Allocator> {
    /// The best by score plus bias, from the `kept_groups` groups whose best two sum highest.
    TopK { bias: A::Vector, groups: usize, kept_groups: usize },
    /// The row of a table that the token's id names.
    Hash(A::TopkIndices),
}

/// One rank's experts, each `down · swiglu(gate · x, up · x)`.
pub struct Experts<A: Allocator> {
    /// The id of the first. The others follow it.
    pub first: usize,
    pub gate: A::Stack,
    pub up: A::Stack,
    pub down: A::Stack,
}
