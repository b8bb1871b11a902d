//! A batch as the kernels see it, and the buffers that have a row for each of its tokens.

use std::sync::Arc;

use super::{
    arguments::{self, Address, Argument, Token},
    bucket::Bucket,
    card::Result,
    stream::{Buffer, Stream},
    workspace::Mailbox,
};
use crate::Batch;

/// Activations, one f32 row for each token.
pub struct Rows {
    pub(super) memory: Buffer,
    pub(super) width: usize,
    pub(super) len: usize,
}

pub struct TopkIndices {
    pub(super) memory: Buffer,
    pub(super) width: usize,
}

pub struct Step {
    pub place: arguments::Step,
    /// The numbers of the rows whose logits are wanted, and how many there are.
    pub outputs: (Address, usize),
    /// The batch's tokens, and in a decode step idle ones that fill up its bucket.
    pub rows: usize,
    pub tokens: usize,
    /// No sequence is longer.
    pub context: usize,
    /// It has one if every token wants logits, as do those of replies and their guesses.
    pub bucket: Option<Bucket>,
    pub inputs: Mailbox,
    words: Vec<u32>,
}

impl Step {
    pub fn new(stream: &Arc<Stream>) -> Self {
        Self {
            place: Default::default(),
            outputs: Default::default(),
            rows: 0,
            tokens: 0,
            context: 0,
            bucket: None,
            inputs: Mailbox::new(stream),
            words: Vec::new(),
        }
    }

    /// The last step must have been waited for.
    pub fn load(&mut self, batch: &Batch) -> Result<()> {
        self.tokens = batch.rows.len();
        let longest = batch.rows.iter().map(|row| row.position + 1).max().unwrap_or(0);
        self.bucket =
            Bucket::of(self.tokens, longest).filter(|_| batch.outputs.len() == self.tokens);
        self.rows = self.bucket.map_or(self.tokens, |bucket| bucket.rows);
        self.context = self.bucket.map_or(longest, |bucket| bucket.context);
        let outputs = self.bucket.map_or(batch.outputs.len(), |bucket| bucket.rows);

        let words = &mut self.words;
        words.clear();
        for row in &batch.rows {
            let span = &batch.spans[row.span];
            let [position, first_row, end_row, first_page] =
                [row.position, span.rows.start, span.rows.end, span.pages.start].map(|n| n as u32);
            let token =
                Token { id: row.token, position, slot: span.slot, first_row, end_row, first_page };
            words.extend(bytemuck::cast::<_, [u32; 6]>(token));
        }
        let first_output = self.rows * size_of::<Token>() / 4;
        words.resize(first_output, 0);
        words.extend(batch.outputs.iter().map(|&row| row as u32));
        words.resize(first_output + outputs, 0);
        words.extend(&batch.pages);

        let start = self.inputs.send(&[bytemuck::cast_slice(words)])?;
        self.outputs = (start + 4 * first_output, outputs);
        self.place = arguments::Step { tokens: start, pages: start + 4 * (first_output + outputs) };
        Ok(())
    }
}

impl Rows {
    pub(super) fn start(&self) -> Address {
        self.memory.start
    }

    /// Sets the number of rows, and gives where they are to be written.
    pub(super) fn resize(&mut self, len: usize) -> Address {
        assert!(4 * len * self.width <= self.memory.bytes);
        self.len = len;
        self.start()
    }
}

impl TopkIndices {
    pub(super) fn place(&self) -> arguments::TopkIndices {
        arguments::TopkIndices { lists: self.memory.start, width: self.width as u64 }
    }
}

impl Argument for Rows {
    fn write(&self, to: &mut dyn FnMut(&[u8])) {
        self.start().write(to);
    }
}

impl Argument for Buffer {
    fn write(&self, to: &mut dyn FnMut(&[u8])) {
        self.start.write(to);
    }
}
