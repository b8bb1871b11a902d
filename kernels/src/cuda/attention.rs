//! Launches attention and the indexer.

use super::{
    Cuda,
    arguments::{self, Address, KvSource, Slotted},
    kernel::Grid,
    module::*,
    step::{Rows, TopkIndices},
};
use crate::{Batch, MlaInputs, Paged, Work};

/// The most scratch memory for split-KV attention's partial results, or for the indexer's scores.
const SCRATCH_BYTES: usize = 128 << 20;
/// This many blocks fill a GPU, so attention need not be split along the context.
const FULL_GPU_BLOCKS: usize = 384;
/// The most blocks that a grid may have along y or z.
const MAX_BLOCKS: usize = 65_535;

impl Cuda {
    pub(super) fn launch_mla(&mut self, mla: &MlaInputs<'_, Self>, out: &mut Rows) {
        let MlaInputs { queries, heads, scale, window, block_tokens, entries, topk, sinks } = *mla;
        let mut source =
            KvSource { heads: heads as u32, group: heads as u32, scale, ..KvSource::default() };
        source.sinks = sinks.map(|sinks| sinks.start).unwrap_or_default();
        let mut max_visible = 0;
        if let Some(entries) = entries {
            source.keys = self.paged(entries);
            source.topk = topk.map(TopkIndices::place).unwrap_or_default();
            max_visible = (self.step.context / entries.tokens_per_entry)
                .min(topk.map_or(usize::MAX, |p| p.width));
        }
        if let Some((ring, _)) = window {
            assert!(entries.is_none_or(|entries| entries.row == ring.row));
            source.window = Slotted::new(self.cache_start(), ring.place);
            source.keys.row = ring.row.into();
            source.window_tokens = ring.tokens as u32;
            source.block_tokens = block_tokens as u32;
            max_visible += match block_tokens {
                0 => ring.tokens.min(self.step.context),
                _ => ring.tokens + block_tokens,
            };
        }
        let flop = 2 * (queries.width + out.width);
        let work = |batch: &_| Work::mla(batch, mla, topk.map(|topk| topk.width), flop);
        self.launch_attention(
            source,
            max_visible,
            queries,
            window.map(|(_, new_rows)| new_rows),
            work,
            out,
        );
    }

    pub(super) fn launch_gqa(
        &mut self,
        queries: &Rows,
        keys: Paged,
        values: Paged,
        out: &mut Rows,
    ) {
        let heads = queries.width / keys.row.width;
        let source = KvSource {
            keys: self.paged(keys),
            values: self.paged(values),
            heads: heads as u32,
            group: (heads / keys.heads) as u32,
            scale: 1.0 / (keys.row.width as f32).sqrt(),
            ..KvSource::default()
        };
        let work = |batch: &_| Work::gqa(batch, keys, queries.width);
        self.launch_attention(source, self.step.context, queries, None, work, out);
    }

    /// No token attends to more than `max_visible` rows.
    fn launch_attention(
        &mut self,
        mut source: KvSource,
        max_visible: usize,
        queries: &Rows,
        new_rows: Option<&Rows>,
        work: impl FnOnce(&Batch) -> Work,
        out: &mut Rows,
    ) {
        let rows = queries.len;
        let heads = source.heads as usize;
        let group = source.group as usize;
        let key_width = queries.width / heads;
        let value_width = out.width / heads;
        let tiles = heads / group * group.div_ceil(ATTENTION_HEADS);
        let max_parts = max_visible.div_ceil(ATTENTION_ROWS);
        let part_bytes = 4 * rows * heads * max_parts * (value_width + 2);
        let splits = self.step.graph.is_some()
            && rows * tiles < FULL_GPU_BLOCKS
            && (2..=MAX_BLOCKS).contains(&max_parts)
            && part_bytes <= SCRATCH_BYTES;
        let new_row_bytes = new_rows.map_or(0, |_| rows * source.keys.row.bytes as usize);
        let [encoded, parts] =
            self.queue.scratch([new_row_bytes, if splits { part_bytes } else { 0 }]);
        if let Some(new_rows) = new_rows {
            source.new_rows = encoded;
            self.queue.launch(
                Module::Cache,
                "encode_rows",
                Grid::new([rows, 1, 1], 32),
                &[new_rows, &source.keys.row, &encoded],
            );
        }

        let module = Module::Attention { key_width, value_width };
        let step = self.step.place;
        let out = out.resize(rows);
        let (depth, parts) = if splits { (max_parts, parts) } else { (1, Address::default()) };
        let grid = Grid {
            blocks: [rows, tiles, depth],
            threads: 256,
            shared_bytes: attention_shared_bytes(key_width),
        };
        self.queue.describe_next(|| work(&self.profiled_batch));
        self.queue.launch(module, "attend", grid, &[&step, &source, queries, &parts, &out]);
        if splits {
            let grid = Grid::new([rows, heads, 1], value_width);
            self.queue.launch(
                module,
                "merge_parts",
                grid,
                &[&step, &source, &parts, &max_parts, &out],
            );
        }
    }

    pub(super) fn launch_indexer(
        &mut self,
        queries: &Rows,
        weights: &Rows,
        keys: Paged,
        out: &TopkIndices,
    ) {
        let heads = weights.width;
        let key_width = keys.row.width;
        let step = self.step.place;
        assert_eq!(queries.width, heads * key_width);
        let module = Module::Index { key_width };
        let entries = self.step.context / keys.tokens_per_entry;
        let at_once = (SCRATCH_BYTES / (4 * entries).max(1)).min(queries.len).max(1);
        // This bound never falls as a step grows, so the largest step sizes the scratch for all.
        let bytes = (4 * queries.len * entries).min(SCRATCH_BYTES.max(4 * entries));
        let [scores] = self.queue.scratch([bytes]);
        // Each block converts its queries to bf16 again, so with many tokens it takes more entries.
        let share = if at_once < 8 { 256 } else { 2048 }.max(entries.div_ceil(MAX_BLOCKS));
        if entries > out.width {
            let batch = &self.profiled_batch;
            self.queue.describe_next(|| Work::cache(batch, keys, usize::MAX, 2 * queries.width));
        }
        for first in (0..queries.len).step_by(at_once) {
            let tokens = at_once.min(queries.len - first);
            let shares = if entries > out.width { entries.div_ceil(share) } else { 0 };
            let shared_bytes = index_shared_bytes(heads, key_width);
            self.queue.launch(
                module,
                "score_entries",
                Grid { shared_bytes, ..Grid::new([tokens, shares, 1], 2 * entries) },
                &[
                    &step,
                    &first,
                    queries,
                    weights,
                    &heads,
                    &self.paged(keys),
                    &out.width,
                    &share,
                    &scores,
                    &entries,
                ],
            );
            let threads = (entries / 8).next_multiple_of(32).clamp(32, 512);
            self.queue.launch(
                module,
                "pick_entries",
                Grid { blocks: [tokens, 1, 1], threads, shared_bytes: 0 },
                &[&step, &first, &keys.tokens_per_entry, &scores, &entries, &out.place()],
            );
        }
    }

    pub(super) fn paged(&self, paged: Paged) -> arguments::Paged {
        arguments::Paged::new(self.cache_start(), paged)
    }
}
