//! The kinds of speculation, and what each asks of a model.

use std::iter::repeat_n;

use baton_kernels::{Batch, Drafted, ModelPart, Sampled};

/// With the known token that makes 32 rows, which the kernels take in whole tiles.
pub const LONGEST_DRAFT: usize = 31;

/// Where drafts of a reply's next tokens come from. They change no token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speculation {
    /// The reply's own context. The other kinds use it too, where it promises more.
    Ngram,
    /// The model's block for multi-token prediction.
    Mtp,
    /// DeepSeek's drafter of a block of tokens.
    Dspark,
    /// The best that the checkpoint has.
    Auto,
}

/// What a model runs beside its trunk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Drafter {
    #[default]
    None,
    Mtp,
    Dspark,
    /// Only the part of DSpark that writes its state, for a peer to draft from.
    DsparkContext,
}

/// The input of a drafter that guesses several tokens in one pass.
#[derive(Clone, Copy, Debug)]
pub struct DraftBlock {
    pub tokens: usize,
    /// What stands for the tokens that are not known yet.
    pub noise_token: u32,
}

impl Speculation {
    /// As `--speculate` takes it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ngram => "ngram",
            Self::Mtp => "mtp",
            Self::Dspark => "dspark",
            Self::Auto => "auto",
        }
    }
}

/// Has `batch` draft what follows `anchor`, a token that the trunk has yet to see: a `block`, or
/// else one token of the MTP block.
pub fn push_draft(
    batch: &mut Batch,
    block: Option<DraftBlock>,
    anchor: u32,
    position: usize,
    slot: u32,
    pages: &[u32],
) {
    let DraftBlock { tokens, noise_token } =
        block.unwrap_or(DraftBlock { tokens: 1, noise_token: 0 });
    batch.part = if block.is_some() { ModelPart::BlockDraft } else { ModelPart::Draft };
    batch.push(
        [&anchor].into_iter().chain(repeat_n(&noise_token, tokens - 1)),
        position,
        slot,
        pages,
    );
    batch.want_logits_after_last(tokens);
}

/// An MTP block gives no confidence. DeepSeek reports that V3's is right 85 to 90% of the time.
pub fn mtp_guess(sampled: &Sampled) -> Drafted {
    Drafted { token: sampled.token, confidence: 2.0 }
}
