//! The operations of a drafter that guesses a block of tokens in one pass, as launches.

use super::{Cuda, kernel::Grid, matrix::Matrix, module::Module, step::Rows};
use crate::{BlockDraftOps, DraftSlot, Drafted, SlotInputs};

impl BlockDraftOps for Cuda {
    fn mean_streams(&mut self, streams: &Rows, count: usize, nth: usize, out: &mut Rows) {
        let width = streams.width / count;
        let to = out.resize(streams.len) + 4 * nth * width;
        self.pointwise(
            "mean_streams",
            [streams.len, width],
            &[streams, &count, &to, &out.width, &width],
        );
    }

    fn embed_slot(&mut self, table: &Matrix, slot: DraftSlot, out: &mut Rows) {
        let sequences = self.step.rows / slot.block_tokens;
        self.queue.launch(
            Module::Embed(table.format),
            "embed_slot",
            Grid::channels(sequences, out.width.div_ceil(16)),
            &[
                &self.step.place,
                &slot.index,
                &slot.block_tokens,
                &table.place,
                &out.resize(sequences),
            ],
        );
    }

    fn draft_slot(&mut self, inputs: &SlotInputs<'_, Self>, slot: DraftSlot) {
        let SlotInputs { logits, hidden, embedding, bias, confidence } = *inputs;
        let results = self.drafted.reserve(self.step.rows * size_of::<Drafted>());
        let results = self.queue.note(results).unwrap_or_default();
        self.queue.launch(
            Module::Sample,
            "draft_slot",
            Grid::over_vocabulary(bias.len, logits.width),
            &[
                &self.step.place.tokens,
                &slot.index,
                &slot.block_tokens,
                logits,
                bias,
                &logits.width,
                hidden,
                &hidden.width,
                embedding,
                &embedding.width,
                confidence,
                &results,
            ],
        );
    }
}
