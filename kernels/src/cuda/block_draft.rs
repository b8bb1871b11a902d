//! The operations of a drafter that guesses a block of tokens in one pass, as launches.

use super::{
    Cuda,
    kernel::Grid,
    matrix::Matrix,
    module::{LOGIT_CHUNK, Module},
    passes::{MeanStreams, Pass},
    rows::Rows,
};
use crate::{BlockDraftOps, DraftSlot, Drafted, SlotInputs};

impl BlockDraftOps for Cuda {
    fn mean_streams(&mut self, streams: &Rows, count: usize, nth: usize, out: &mut Rows) {
        let width = streams.width / count;
        let to = out.resize(streams.len);
        let mean = MeanStreams { streams: self.streams(streams, width), to: to.from(nth * width) };
        self.queue.pass(Pass::new(mean, [to.len, width / 8], &[streams.read(), to.written()]));
    }

    fn embed_slot(&mut self, table: &Matrix, slot: DraftSlot, out: &mut Rows) {
        let sequences = self.step.rows / slot.block_tokens;
        self.queue.launch(
            Module::Embed(table.kind.0),
            "embed_slot",
            Grid::channels(sequences, out.width.div_ceil(16)),
            &[
                &self.step.place,
                &slot.index,
                &slot.block_tokens,
                &table.place,
                &out.resize(sequences).floats(),
            ],
        );
    }

    fn draft_slot(&mut self, inputs: &SlotInputs<'_, Self>, slot: DraftSlot) {
        let SlotInputs { logits, hidden, embedding, bias, confidence } = *inputs;
        let results = self.drafted.reserve(self.step.rows * size_of::<Drafted>());
        let results = self.queue.note(results).unwrap_or_default();
        let chunks = logits.width.div_ceil(LOGIT_CHUNK);
        let [bests] = self.queue.scratch([8 * bias.len * chunks]);
        self.queue.launch(
            Module::Sample,
            "draft_slot",
            Grid::large([bias.len, chunks, 1], logits.width / 8),
            &[
                &self.step.place.tokens,
                &slot.index,
                &slot.block_tokens,
                &logits.floats(),
                &bias.floats(),
                &logits.width,
                &hidden.floats(),
                &hidden.width,
                &embedding.floats(),
                &embedding.width,
                confidence,
                &bests,
                &self.queue.counters(bias.len),
                &results,
            ],
        );
    }
}
