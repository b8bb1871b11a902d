//! What the [operations](crate::Ops) are told besides their buffers.

use crate::{Allocator, Carry, Paged, Window};

/// Which channels RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Channel `2i` with `2i + 1`, as in GPT-J and DeepSeek.
    Interleaved,
    /// Channel `i` with `i + rotary width / 2`, as in GPT-NeoX and Llama.
    Halves,
}

/// Where the rotary channels lie in a row of heads, and whether the rotation is undone.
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

/// The parameters of one hyper-connection (mHC), which give a token its mixing weights.
///
/// For `n` residual streams, the weights are `pre` (`n`), which mixes the streams into a sublayer's
/// input; `post` (`n`), which adds its output to each; and `comb` (`n * n`), which mixes the
/// streams with each other. The connection before the LM head has only `pre`.
pub struct HyperConnection<A: Allocator> {
    /// `[weights, n * hidden_size]`.
    pub projection: A::F32Matrix,
    /// A bias for each weight.
    pub base: A::Vector,
    /// One factor each for `pre`, `post` and `comb`.
    pub scale: A::Vector,
    pub norm_eps: f32,
    pub eps: f32,
    pub sinkhorn_rounds: usize,
}

/// Multi-head latent attention (MLA): all heads share each cached row, as key and as value.
///
/// Where the output's heads are narrower than the queries, the value is a row's first channels.
pub struct MlaInputs<'a, A: Allocator> {
    pub heads: usize,
    pub scale: f32,
    /// With this, each head of a query is first divided by its root mean square.
    pub query_eps: Option<f32>,
    /// Angles that the queries are then rotated by, and the results rotated back by, as the values
    /// are keys that have been rotated. It must pair neighbours, and the values be whole rows.
    pub rotation: Option<(&'a A::Rows, Rope)>,
    /// A sliding window, and this step's rows, which have not been stored in it yet.
    pub window: Option<(Window, &'a A::Rows)>,
    /// In a block draft, the rows of each sequence. They all see each other, and the whole window
    /// before the first. With 0, attention is causal.
    pub block_tokens: usize,
    pub entries: Option<Paged>,
    /// The entries that each token attends to. Without this, it attends to all complete ones.
    pub topk: Option<&'a A::TopkIndices>,
    /// Attention sinks: for each head, a logit that counts in the softmax and has no value.
    pub sinks: Option<&'a A::Vector>,
}

impl<A: Allocator> MlaInputs<'_, A> {
    /// Attention with no window and no entries. The caller must set at least one.
    pub fn plain(heads: usize, scale: f32) -> Self {
        Self {
            heads,
            scale,
            query_eps: None,
            rotation: None,
            window: None,
            block_tokens: 0,
            entries: None,
            topk: None,
            sinks: None,
        }
    }
}

/// Which entries an indexer chooses among. A block has so many consecutive ones, which must divide
/// [`MOST_BLOCK_ENTRIES`].
pub enum Candidates<'a, A: Allocator> {
    All,
    /// All, and it also lists the newest block and those with the best scores, for later indexers.
    Proposed(usize, &'a mut A::TopkIndices),
    /// Only the listed blocks' entries, of which there must be more than k.
    Within(usize, &'a A::TopkIndices),
}

pub const MOST_BLOCK_ENTRIES: usize = 64;

/// What a KV compressor pools. Each channel's weights are the softmax of `gates + bias` over a
/// group, where `bias` has a row for each position in it.
pub struct Pooling<'a, A: Allocator> {
    pub values: &'a A::Rows,
    pub gates: &'a A::Rows,
    pub bias: &'a A::Vector,
    pub carry: Carry,
}

/// One of the `block_tokens` rows that each sequence has in a block draft.
#[derive(Clone, Copy, Debug)]
pub struct DraftSlot {
    pub index: usize,
    pub block_tokens: usize,
}

/// What a slot's draft token is chosen from.
pub struct SlotInputs<'a, A: Allocator> {
    /// `[tokens, vocabulary]`, and the `[tokens, hidden_size]` that they came from.
    pub logits: &'a A::Rows,
    pub hidden: &'a A::Rows,
    /// `[sequences, rank]`: the token before the draft, and `[sequences, vocabulary]`: what that
    /// token adds to the logits.
    pub embedding: &'a A::Rows,
    pub bias: &'a A::Rows,
    /// `[hidden_size + rank]`: its product with `hidden ‖ embedding` is the confidence.
    pub confidence: &'a A::Vector,
}

/// How an MoE router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Sigmoid,
    SqrtSoftplus,
    Softmax,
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
    /// The top-k by score plus bias, within the `kept_groups` groups whose best two sum highest.
    TopK { bias: A::Vector, groups: usize, kept_groups: usize },
    /// Hash routing: a table has the experts of each token id.
    Hash(A::TopkIndices),
}

/// One rank's experts, each `down · swiglu(gate · x, up · x)`.
pub struct Experts<A: Allocator> {
    /// The id of this rank's first expert. Its others have the ids after that.
    pub first: usize,
    /// Of `n` experts, expert `e` is in part `e * parts / n`, and `first_part` is this rank's first.
    pub parts: usize,
    pub first_part: usize,
    pub gate: A::Stack,
    pub up: A::Stack,
    pub down: A::Stack,
}
