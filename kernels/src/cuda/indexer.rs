//! Launches the indexer.

use super::{
    Cuda,
    arguments::{Blocks, Indexing},
    attention::SCRATCH_BYTES,
    kernel::Grid,
    module::{MOST_SHARED_BYTES, Module, index_shared_bytes},
    passes::{Centre, Pass},
    rows::{Rows, TopkIndices},
};
use crate::{Candidates, IndexerOps, Paged, Rope, Work};

/// The most blocks that a grid may have along y.
const MAX_BLOCKS: usize = 65_535;
/// The most tokens of a prefill that share a block's keys.
const MOST_TOKENS: usize = 4;

impl IndexerOps for Cuda {
    fn subtract_mean(&mut self, rows: &mut Rows) {
        let centre = Centre { rows: rows.place(), width: rows.width as u32, unused: 0 };
        self.queue.pass(Pass::new(centre, [rows.len, 32], &[rows.written()]));
    }

    fn index_topk(
        &mut self,
        queries: &mut Rows,
        (angles, rope): (&Rows, Rope),
        weights: &Rows,
        keys: Paged,
        candidates: Candidates<'_, Self>,
        out: &mut TopkIndices,
    ) {
        let (rows, heads, key_width) = (queries.len, weights.width, keys.row.width);
        assert_eq!(queries.width, heads * key_width);
        let module = Module::Index { key_width, dtype: keys.row.dtype };
        let entries = self.step.context / keys.tokens_per_entry;
        let at_once = (SCRATCH_BYTES / (4 * entries).max(1)).min(rows).max(1);
        // This bound never falls as a step grows, so the largest step sizes the scratch for all.
        let [scores] =
            self.queue.scratch([(4 * rows * entries).min(SCRATCH_BYTES.max(4 * entries))]);
        let token_bytes = index_shared_bytes(heads, key_width);
        let tokens = match self.step.graph {
            Some(_) => 1,
            None => (MOST_SHARED_BYTES / token_bytes).clamp(1, MOST_TOKENS.min(at_once)),
        };
        // Each block rounds its queries again, so with many tokens it takes more entries.
        let share = (at_once / tokens / 4 * 128).clamp(256, 2048).max(entries.div_ceil(MAX_BLOCKS));
        let shares = if entries > out.width { entries.div_ceil(share) } else { 0 };
        if shares > 0 {
            let batch = &self.profiled_batch;
            self.queue.describe_next(|| Work::cache(batch, keys, usize::MAX, 2 * queries.width));
        }
        let step = self.step.place;
        let (entries_in_block, lists, are_given) = match candidates {
            Candidates::All => (1, Default::default(), 0),
            Candidates::Proposed(entries, blocks) => (entries, blocks.place(), 0),
            Candidates::Within(entries, blocks) => (entries, blocks.place(), 1),
        };
        let blocks = Blocks { lists, entries: entries_in_block as u32, are_given };
        for first in (0..rows).step_by(at_once) {
            let count = at_once.min(rows - first);
            let job = Indexing {
                queries: queries.place(),
                rotation: self.fused_rotation(angles, rope),
                weights: weights.floats(),
                keys: self.paged(keys),
                scores,
                stride: entries as u32,
                heads: heads as u32,
                wanted: out.width as u32,
                first_row: first as u32,
                end_row: (first + count) as u32,
                tokens: tokens as u32,
                entries: share as u32,
                unused: 0,
            };
            let grid = Grid::new([count.div_ceil(tokens), shares, 1], 2 * entries);
            let grid = Grid { shared_bytes: tokens * token_bytes, ..grid };
            self.queue.launch(module, "score_entries", grid, &[&step, &job]);
            self.queue.launch(
                module,
                "pick_entries",
                Grid::large([count, 1, 1], entries / 8),
                &[&step, &first, &keys.tokens_per_entry, &scores, &entries, &blocks, &out.place()],
            );
        }
    }
}
