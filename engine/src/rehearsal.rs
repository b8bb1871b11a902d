//! The steps that a worker records at its start, and never runs: the largest that it can be given,
//! which size its scratch and load its kernels, and one for each CUDA graph.

use std::{
    collections::BTreeSet,
    iter::{repeat_n, successors},
};

use baton_kernels::{Batch, Bucket, ModelPart};

use crate::{
    Blueprint,
    drafter::{DraftBlock, Drafter, push_draft},
};

impl Blueprint {
    /// Steps of each power of two of tokens, since kernels differ by size, up to the largest. Each
    /// has as many rows of logits as it can, at the longest context, and is not a decode step.
    pub(crate) fn largest_steps(&self) -> impl Iterator<Item = Batch> {
        let capacity = self.options.capacity();
        let double = move |&tokens: &usize| {
            (tokens < capacity.tokens).then(|| capacity.tokens.min(2 * tokens))
        };
        let pages = vec![0; self.layout.pages_for(self.max_context)];
        let with_draft = self.options.verifies_drafts().then(|| {
            let mut batch = Batch::default();
            batch.push(&[0, 0], 0, 0, &pages);
            batch.verify_last(1);
            batch
        });
        let steps = successors(Some(2), double).map(move |tokens| {
            let sequences = self.options.max_running.min(tokens - 1);
            let mut batch = Batch::default();
            let first = tokens + 1 - sequences;
            let first_logit_rows = (first - 1).min(1 + self.options.draft_rows());
            let others = repeat_n([1, 1], sequences - 1);
            for [own, logit_rows] in [[first, first_logit_rows]].into_iter().chain(others) {
                batch.push(repeat_n(&0, own), self.max_context.saturating_sub(own), 0, &pages);
                batch.want_logits_after_last(logit_rows);
            }
            batch
        });
        steps.chain(with_draft)
    }

    /// A step of each kind that is to be replayed as a graph.
    pub(crate) fn graph_steps(&self) -> impl Iterator<Item = Batch> {
        let options = &self.options;
        let most_rows = if options.decodes { options.capacity().logit_rows } else { 0 };
        let mtp_rows = if options.drafter() == Drafter::Mtp { options.max_running } else { 0 };
        let parts = [(ModelPart::Main, most_rows), (ModelPart::Draft, mtp_rows.min(most_rows))];
        let steps = parts.into_iter().flat_map(|(part, most_rows)| {
            Bucket::up_to(most_rows, self.max_context).into_iter().map(move |bucket| {
                let mut batch = Batch::default();
                batch.part = part;
                for _ in 0..bucket.rows.min(most_rows) {
                    batch.push(&[0], bucket.context - 1, 0, &[]);
                    batch.want_logits();
                }
                batch
            })
        });
        steps.chain(self.architecture.family.draft_block().into_iter().flat_map(move |block| {
            block_steps(block, most_rows.min(options.max_running * block.tokens))
        }))
    }
}

/// One for each bucket that whole blocks can fall into.
fn block_steps(block: DraftBlock, most_rows: usize) -> impl Iterator<Item = Batch> {
    let blocks_in = |bucket: Bucket| bucket.rows.min(most_rows) / block.tokens;
    let counts = BTreeSet::from_iter(Bucket::up_to(most_rows, 0).into_iter().map(blocks_in));
    counts.into_iter().filter(|&count| count > 0).map(move |count| {
        let mut batch = Batch::default();
        (0..count).for_each(|_| push_draft(&mut batch, Some(block), 0, 0, 0, &[]));
        batch
    })
}
