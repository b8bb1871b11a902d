//! A batch as the kernels see it.

use std::sync::Arc;

use super::{
    arguments::{self, Address, Draft, Token},
    bucket::Bucket,
    gpu::Result,
    queue::GraphKey,
    sample::Sampler,
    stream::Stream,
    workspace::Upload,
};
use crate::Batch;

pub struct Step {
    pub place: arguments::Step,
    /// The numbers of the rows whose logits are wanted, and how many there are.
    pub outputs: (Address, usize),
    /// The batch's tokens, and idle ones that fill it up to its bucket or to other ranks' batches.
    pub rows: usize,
    pub tokens: usize,
    tail_rows: usize,
    /// No sequence is longer.
    pub context: usize,
    /// If the step is padded to a bucket.
    pub graph: Option<GraphKey>,
    pub drafts: Vec<Draft>,
    pub inputs: Upload,
    /// Where the tokens of all ranks' rows are, once they have been gathered.
    pub gathered_tokens: Option<Address>,
    words: Vec<u32>,
}

impl Step {
    pub fn new(stream: &Arc<Stream>) -> Self {
        Self {
            place: Default::default(),
            outputs: Default::default(),
            rows: 0,
            tokens: 0,
            tail_rows: 0,
            context: 0,
            graph: None,
            drafts: Vec::new(),
            inputs: Upload::new(stream),
            gathered_tokens: None,
            words: Vec::new(),
        }
    }

    /// A data-parallel rank keeps as many rows as the others, although it may not need them.
    pub fn keep_tail(&mut self) {
        if self.tail_rows < self.rows {
            self.rows = self.tail_rows;
            self.tokens = self.tokens.min(self.rows);
            self.gathered_tokens = None;
        }
    }

    /// Starts the copy of the batch to the GPU.
    pub fn load(&mut self, batch: &Batch, bucket: Option<Bucket>, sampler: &Sampler) -> Result<()> {
        let shape = batch.shape();
        self.gathered_tokens = None;
        self.tokens = batch.rows.len();
        self.graph = bucket.map(|bucket| (bucket, batch.part));
        self.rows = bucket.map_or(shape.rows, |bucket| bucket.rows);
        self.tail_rows = bucket.map_or(shape.tail_rows, |bucket| bucket.rows);
        self.context = bucket.map_or(shape.context, |bucket| bucket.context);
        let outputs = bucket.map_or(batch.outputs.len(), |bucket| bucket.rows);

        let drafts = batch.spans.iter().map(|span| &span.draft).filter(|own| !own.rows.is_empty());
        self.drafts.clear();
        self.drafts.extend(drafts.map(|own| Draft {
            first_row: own.rows.start as u32,
            first_draw: own.first_draw as u32,
        }));

        let words = &mut self.words;
        words.clear();
        for row in &batch.rows {
            let span = &batch.spans[row.span];
            let token = Token {
                id: row.token,
                position: row.position as u32,
                slot: span.slot,
                first_row: span.rows.start as u32,
                end_row: span.rows.end as u32,
                first_page: span.pages.start as u32,
                draft_row: span.draft.rows.start as u32,
                first_held: span.draft.first_held as u32,
            };
            words.extend(bytemuck::cast::<_, [u32; 8]>(token));
        }
        let first_output = self.rows * size_of::<Token>() / 4;
        words.resize(first_output, 0);
        words.extend(batch.outputs.iter().map(|&row| row as u32));
        words.resize(first_output + outputs, 0);

        // Any step's pages may come with a bucket's idle rows, and the inputs must not move then.
        self.inputs
            .reserve(4 * batch.pages.len() + Bucket::MOST_ROWS * (size_of::<Token>() + 4))?;
        let start =
            self.inputs.send(&[words, &batch.pages].map(|part| bytemuck::cast_slice(part)))?;
        self.outputs = (start + 4 * first_output, outputs);
        let pages = start + 4 * (first_output + outputs);
        self.place = arguments::Step { tokens: start, pages, sampled: sampler.kept_tokens() };
        Ok(())
    }
}
