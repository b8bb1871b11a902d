//! Launches attention.

use super::{
    Cuda,
    arguments::{self, Attention, Rotation, Slotted},
    kernel::Grid,
    module::{AttentionShape, Module, PART_ROWS},
    ops::rotation,
    passes::{EncodeRows, Pass},
    pending::Access,
    queue::COUNTERS,
    rows::{Rows, TopkIndices},
};
use crate::{
    BackendError, Batch, CacheDtype, MlaInputs, MlaOps, Paged, Pairing, Rope, RowFormat, Work,
};

/// The most scratch memory for attention's parts, or for the indexer's scores.
pub(super) const SCRATCH_BYTES: usize = 128 << 20;

impl MlaOps for Cuda {
    fn attend_mla(&mut self, queries: &mut Rows, mla: &MlaInputs<'_, Self>, out: &mut Rows) {
        let MlaInputs { heads, scale, window, block_tokens, entries, topk, sinks, .. } = *mla;
        let mut job = Attention {
            heads: heads as u32,
            group: heads as u32,
            scale,
            query_eps: mla.query_eps.unwrap_or(-1.0),
            rotation: mla
                .rotation
                .map(|(angles, rope)| self.fused_rotation(angles, rope))
                .unwrap_or_default(),
            sinks: sinks.map(|sinks| sinks.start).unwrap_or_default(),
            ..Attention::default()
        };
        let mut max_visible = 0;
        if let Some(entries) = entries {
            job.keys = self.paged(entries);
            job.topk = topk.map(TopkIndices::place).unwrap_or_default();
            max_visible = (self.step.context / entries.tokens_per_entry)
                .min(topk.map_or(usize::MAX, |topk| topk.width));
        }
        if let Some((ring, _)) = window {
            assert!(entries.is_none_or(|entries| entries.row == ring.row));
            job.window = Slotted::new(self.cache_start(), ring.place);
            job.keys.row = ring.row.into();
            job.window_tokens = ring.tokens as u32;
            job.draft_tokens = block_tokens as u32;
            max_visible += match block_tokens {
                0 => ring.tokens.min(self.step.context),
                _ => ring.tokens + block_tokens,
            };
        }
        let Some(row) = window.map(|(ring, _)| ring.row).or(entries.map(|own| own.row)) else {
            return;
        };
        let flop = 2 * (queries.width + out.width);
        let work = |batch: &_| Work::mla(batch, mla, topk.map(|topk| topk.width), flop);
        let new_rows = window.map(|(_, new_rows)| new_rows);
        self.launch_attention(job, (row, max_visible), queries, new_rows, work, out);
    }
}

impl Cuda {
    /// For a kernel that holds two neighbouring channels in each register.
    pub(super) fn fused_rotation(&mut self, angles: &Rows, rope: Rope) -> Rotation {
        if rope.pairing != Pairing::Interleaved || !rope.first_channel.is_multiple_of(2) {
            let refusal = "the CUDA kernels need interleaved RoPE that begins at an even channel";
            self.queue.note::<()>(Err(BackendError::Cuda(refusal.into())));
        }
        rotation(angles, rope)
    }

    pub(super) fn launch_gqa(
        &mut self,
        queries: &Rows,
        keys: Paged,
        values: Paged,
        out: &mut Rows,
    ) {
        let heads = queries.width / keys.row.width;
        let job = Attention {
            keys: self.paged(keys),
            values: self.paged(values),
            heads: heads as u32,
            group: (heads / keys.heads) as u32,
            scale: 1.0 / (keys.row.width as f32).sqrt(),
            query_eps: -1.0,
            ..Attention::default()
        };
        let work = |batch: &_| Work::gqa(batch, keys, queries.width);
        self.launch_attention(job, (keys.row, self.step.context), queries, None, work, out);
    }

    /// No token attends to more than `max_visible` rows.
    fn launch_attention(
        &mut self,
        mut job: Attention,
        (row, max_visible): (RowFormat, usize),
        queries: &Rows,
        new_rows: Option<&Rows>,
        work: impl FnOnce(&Batch) -> Work,
        out: &mut Rows,
    ) {
        let (rows, heads, group) = (queries.len, job.heads as usize, job.group as usize);
        let shape = AttentionShape {
            key_width: row.width,
            value_width: out.width / heads,
            dtype: row.dtype,
            has_values: job.values.row.width > 0,
        };
        let is_f32 = row.dtype == CacheDtype::F32;
        let parts = if is_f32 { 1 } else { max_visible.div_ceil(PART_ROWS).max(1) };
        // A graph's rows are mostly of different sequences, which a block would take in turn.
        let shares_rows = job.window_tokens == 0
            && job.topk.width == 0
            && job.keys.tokens_per_entry == 1
            && self.step.graph.is_none();
        let cut =
            |lines: usize| [if shares_rows { (lines / group).max(1) } else { 1 }, lines.min(group)];
        let blocks = |[tokens, own]: [usize; 2]| {
            [rows.div_ceil(tokens), heads / group * group.div_ceil(own), parts]
        };
        let fills = |&lines: &usize| {
            blocks(cut(lines)).iter().product::<usize>() >= self.queue.multiprocessors
        };
        let lines = (0..4)
            .map(|halvings| shape.most_lines() >> halvings)
            .filter(|&lines| lines >= 16)
            .find(fills);
        let [block_tokens, block_heads] = cut(lines.unwrap_or(16));
        let [_, head_blocks, _] = blocks([block_tokens, block_heads]);

        let part_bytes = if parts > 1 { heads * parts * shape.part_bytes() } else { 0 };
        // This bound never falls as a step grows, so the largest step sizes the scratch for all.
        let bytes = (rows * part_bytes).min(SCRATCH_BYTES.max(shape.most_lines() * part_bytes));
        let fitting =
            bytes.checked_div(part_bytes).map_or(rows, |fit| fit.min(COUNTERS / head_blocks));
        let at_once = if fitting >= rows { rows } else { fitting / block_tokens * block_tokens };
        [job.new_rows, job.parts] =
            self.queue.scratch([new_rows.map_or(0, |_| rows * row.bytes()), bytes]);
        if let Some(new_rows) = new_rows {
            let encode =
                EncodeRows { from: new_rows.place(), to: job.new_rows, format: row.into() };
            let encoded = Access::to_rows(job.new_rows, rows, row.bytes()).written();
            self.queue.pass(Pass::new(encode, [rows, 32], &[new_rows.read(), encoded]));
        }

        job.queries = queries.place();
        job.out = out.resize(rows).place();
        job.arrivals = self.queue.counters(if parts > 1 { at_once * head_blocks } else { 0 });
        [job.block_tokens, job.block_heads] = [block_tokens as u32, block_heads as u32];
        self.queue.describe_next(|| work(&self.profiled_batch));
        if is_f32 {
            let module =
                Module::AttentionF32 { key_width: row.width, value_width: shape.value_width };
            let grid = Grid::new([rows, heads, 1], 32);
            return self.queue.launch(module, "attend", grid, &[&self.step.place, &job]);
        }
        assert!(out.is_rounded && queries.is_rounded != shape.has_values);
        for first in (0..rows).step_by(at_once.max(1)) {
            let count = at_once.min(rows - first);
            [job.first_row, job.end_row] = [first as u32, (first + count) as u32];
            let grid = Grid {
                blocks: [count.div_ceil(block_tokens), head_blocks, parts],
                threads: shape.threads(block_tokens * block_heads),
                shared_bytes: shape.shared_bytes(),
            };
            self.queue.launch(Module::Attention(shape), "attend", grid, &[&self.step.place, &job]);
        }
    }

    pub(super) fn paged(&self, paged: Paged) -> arguments::Paged {
        arguments::Paged::new(self.cache_start(), paged)
    }
}
