//! A batch as the kernels see it, and the buffers that have a row for each of its tokens.

use std::sync::Arc;

use super::{
    arguments::{self, Address, Argument, Token},
    card::Result,
    queue::Bucket,
    stream::{Buffer, Stream},
};
use crate::Batch;

/// Short sequences all share one graph.
const LEAST_CONTEXT: usize = 1024;

/// Activations, one f32 row for each token.
pub struct Rows {
    pub(super) memory: Buffer,
    pub(super) width: usize,
    pub(super) len: usize,
}

pub struct Picks {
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
    /// Every token wants logits, as do those of replies and their guesses.
    is_decode: bool,
    memory: Buffer,
    words: Vec<u32>,
}

/// The rows of the graph that a decode step of so many tokens runs as.
pub fn bucket_for(tokens: usize) -> usize {
    if tokens <= 8 { tokens.next_power_of_two() } else { tokens.next_multiple_of(8) }
}

impl Step {
    pub fn new(stream: &Arc<Stream>) -> Result<Self> {
        let (place, outputs, words) = Default::default();
        let memory = stream.allocate(0)?;
        Ok(Self { place, outputs, rows: 0, tokens: 0, context: 0, is_decode: false, memory, words })
    }

    pub fn load(&mut self, batch: &Batch, stream: &Arc<Stream>) -> Result<()> {
        self.tokens = batch.rows.len();
        self.is_decode = batch.outputs.len() == self.tokens;
        self.rows = if self.is_decode { bucket_for(self.tokens) } else { self.tokens };
        let outputs = if self.is_decode { self.rows } else { batch.outputs.len() };
        let longest = batch.rows.iter().map(|row| row.position + 1).max().unwrap_or(0);
        self.context =
            if self.is_decode { longest.next_power_of_two().max(LEAST_CONTEXT) } else { longest };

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

        if 4 * words.len() > self.memory.bytes {
            // Graphs name this memory, so it should seldom move.
            self.memory = stream.allocate((8 * words.len()).max(1 << 20))?;
        }
        let start = self.memory.start;
        self.outputs = (start + 4 * first_output, outputs);
        self.place = arguments::Step { tokens: start, pages: start + 4 * (first_output + outputs) };
        stream.copy_in(&[(start, bytemuck::cast_slice(words))])
    }

    pub fn bucket(&self) -> Option<Bucket> {
        self.is_decode.then_some([self.rows, self.context])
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

impl Picks {
    pub(super) fn place(&self) -> arguments::Picks {
        arguments::Picks { lists: self.memory.start, width: self.width as u64 }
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
