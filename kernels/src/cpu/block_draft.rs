//! The operations of a drafter that guesses a block of tokens in one pass.

use super::{
    Cpu, Rows,
    math::{index_of, sort_key},
    matrix::Matrix,
    ops::each_row,
    pointwise,
    simd::vectorize,
};
use crate::{BlockDraftOps, DraftSlot, Drafted, SlotInputs};

impl BlockDraftOps for Cpu {
    fn mean_streams(&mut self, streams: &Rows, count: usize, nth: usize, out: &mut Rows) {
        self.stopwatch.start("mean_streams");
        let width = streams.width() / count;
        each_row!(self, out, streams.len(), |at, row| {
            let mean = &mut row[nth * width..][..width];
            mean.fill(0.0);
            streams.row(at).chunks(width).for_each(|stream| pointwise::add(mean, stream));
            mean.iter_mut().for_each(|sum| *sum /= count as f32);
        });
    }

    fn embed_slot(&mut self, table: &Matrix, slot: DraftSlot, out: &mut Rows) {
        self.stopwatch.start("embed_slot");
        let isa = self.isa;
        let rows = &self.batch.rows;
        let out = out.resize(rows.len() / slot.block_tokens);
        self.threads.for_rows(out, table.inputs, |sequence, out, _| {
            let token = rows[sequence * slot.block_tokens + slot.index].token;
            vectorize!(isa, |simd| table.read_output(simd, token as usize, out));
        });
    }

    fn draft_slot(&mut self, inputs: &SlotInputs<'_, Self>, slot: DraftSlot) {
        self.stopwatch.start("draft_slot");
        let isa = self.isa;
        self.drafted.resize(self.batch.rows.len(), Drafted::default());
        self.threads.for_rows(&mut self.drafted, slot.block_tokens, |sequence, block, _| {
            let row = sequence * slot.block_tokens + slot.index;
            block[slot.index] = vectorize!(isa, |_| choose(inputs, sequence, row));
        });
        if slot.index + 1 < slot.block_tokens {
            for row in (slot.index..self.drafted.len()).step_by(slot.block_tokens) {
                self.batch.rows[row + 1].token = self.drafted[row].token;
            }
        }
    }
}

#[inline(always)]
fn choose(inputs: &SlotInputs<'_, Cpu>, sequence: usize, row: usize) -> Drafted {
    let logits = inputs.logits.row(row).iter().zip(inputs.bias.row(sequence));
    let keys = logits.enumerate().map(|(token, (logit, bias))| sort_key(logit + bias, token));
    let features = inputs.hidden.row(row).iter().chain(inputs.embedding.row(sequence));
    Drafted {
        token: keys.max().map_or(0, index_of),
        confidence: features.zip(inputs.confidence.iter()).map(|(x, weight)| x * weight).sum(),
    }
}
