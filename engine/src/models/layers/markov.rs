//! The head of a drafter of blocks. It chooses the slots' tokens one after the other, and biases
//! each slot's logits by the token before.

use baton_kernels::{Allocator, Backend, BlockDraftOps, Bucket, DraftSlot, SlotInputs};

use crate::{
    LoadError,
    loader::Loader,
    models::{Outline, Pass},
};

pub struct MarkovHead<A: Allocator> {
    /// `[vocab_size, rank]` each: a table of tokens, and the projection of its rows to logits.
    w1: A::Matrix,
    w2: A::Matrix,
    /// `[hidden_size + rank]`.
    confidence: A::Vector,
    /// `[sequences, rank]` and `[sequences, vocab_size]`.
    embedding: A::Rows,
    bias: A::Rows,
    block_tokens: usize,
}

impl<A: Allocator> MarkovHead<A> {
    pub fn load(
        outline: &Outline,
        loader: &mut Loader<'_, A>,
        prefix: &str,
        [w1, w2]: [&str; 2],
        rank: usize,
        block_tokens: usize,
    ) -> Result<Self, LoadError> {
        let Outline { vocab_size, hidden_size, .. } = *outline;
        let sequences = Bucket::MOST_ROWS / block_tokens;
        let name = |tensor| format!("{prefix}.{tensor}");
        Ok(Self {
            w1: loader.matrix(&name(w1), [vocab_size, rank])?,
            w2: loader.matrix(&name(w2), [vocab_size, rank])?,
            confidence: loader
                .vector(&name("confidence_head.proj.weight"), &[1, hidden_size + rank])?,
            embedding: loader.device.rows(sequences, rank)?,
            bias: loader.device.rows(sequences, vocab_size)?,
            block_tokens,
        })
    }
}

impl<B: Backend + BlockDraftOps> MarkovHead<B> {
    /// `hidden` is what the `logits` came from, before its norm.
    pub fn choose(&mut self, pass: &mut Pass<'_, B>, hidden: &B::Rows, logits: &B::Rows) {
        let Self { w1, w2, confidence, embedding, bias, block_tokens } = self;
        for index in 0..*block_tokens {
            let slot = DraftSlot { index, block_tokens: *block_tokens };
            pass.embed_slot(w1, slot, embedding);
            pass.matmul(embedding, &mut [(w2, bias)]);
            pass.draft_slot(&SlotInputs { logits, hidden, embedding, bias, confidence }, slot);
        }
    }
}
