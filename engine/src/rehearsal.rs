//! The steps that a worker records at its start, and never runs: the largest that it can be given,
//! which size its scratch and load its kernels, and one for each CUDA graph.

use std::iter::{repeat_n, successors};

use baton_kernels::{Batch, Bucket, ModelPart};

use crate::Blueprint;

impl Blueprint {
    /// Steps of each power of two of tokens, since kernels differ by size, up to the largest. Each
    /// has as many sequences as it can, at the longest context, and is not a decode step.
    pub(crate) fn largest_steps(&self) -> impl Iterator<Item = Batch> {
        let capacity = self.options.capacity();
        let double = move |&tokens: &usize| {
            (tokens < capacity.tokens).then(|| capacity.tokens.min(2 * tokens))
        };
        successors(Some(2), double).map(move |tokens| {
            let sequences = capacity.sequences.min(tokens - 1);
            let pages = vec![0; self.layout.pages_for(self.max_context)];
            let mut batch = Batch::default();
            for own in [tokens + 1 - sequences].into_iter().chain(repeat_n(1, sequences - 1)) {
                let first_position = self.max_context.saturating_sub(own);
                batch.push(repeat_n(&0, own), first_position, 0, &pages);
                batch.want_logits();
            }
            batch
        })
    }

    /// A step of each kind that is to be replayed as a graph.
    pub(crate) fn graph_steps(&self) -> impl Iterator<Item = Batch> {
        let most_rows = if self.options.decodes { self.options.max_running } else { 0 };
        let parts = [ModelPart::Main]
            .into_iter()
            .chain(self.options.runs_mtp().then_some(ModelPart::Draft));
        parts.flat_map(move |part| {
            Bucket::up_to(most_rows, self.max_context).into_iter().map(move |bucket| {
                let mut batch = Batch::default();
                batch.part = part;
                for _ in 0..bucket.rows.min(most_rows) {
                    batch.push(&[0], bucket.context - 1, 0, &[]);
                    batch.want_logits();
                }
                batch
            })
        })
    }
}
