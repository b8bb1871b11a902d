//! MLA: all of a token's heads attend to one list of rows, its sliding window and then its entries.
//!
//! Blocks are counted from the start of that list, which no batch or chunk can change.
#![allow(unsafe_code)]

use std::ops::Range;

use super::{
    Cpu, Rows,
    block::{Attention, BLOCK},
    codec,
    scratch::Scratch,
    simd::{Simd, prefetch, vectorize},
    threads::DisjointSlice,
};
use crate::{Batch, HostMemory, MlaInputs, RowFormat};

/// With fewer tokens than threads, a token's heads are split over tasks. Each decodes the rows
/// again.
const MIN_HEADS_PER_TASK: usize = 8;

struct Reader<'a> {
    batch: &'a Batch,
    memory: &'a HostMemory,
    queries: &'a Rows,
    mla: &'a MlaInputs<'a, Cpu>,
    /// This step's window rows, rounded as later steps will find them.
    new_rows: &'a [u8],
    value_width: usize,
}

/// The rows that one token sees.
struct Visible<'a> {
    token: usize,
    positions: Range<usize>,
    entries: usize,
    topk_entries: Option<&'a [u32]>,
}

pub fn attend(cpu: &mut Cpu, queries: &Rows, mla: &MlaInputs<'_, Cpu>, out: &mut Rows) {
    let Cpu { isa, threads, batch, memory, staging, .. } = cpu;
    let tokens = queries.len();
    let heads = mla.heads;
    let [new_rows] = staging.carve([mla.window.map_or(0, |(ring, _)| tokens * ring.row.bytes())]);
    if let Some((ring, rows)) = mla.window {
        threads.for_rows(new_rows, ring.row.bytes(), |at, to, _| {
            codec::encode(ring.row, rows.row(at), to)
        });
    }

    let value_width = out.width() / heads;
    let reader = Reader { batch, memory, queries, mla, new_rows, value_width };
    let share = heads.div_ceil(threads.count().div_ceil(tokens.max(1))).max(MIN_HEADS_PER_TASK);
    let shares = heads.div_ceil(share);
    let out = DisjointSlice::new(out.resize(tokens));
    threads.run(tokens * shares, |task, scratch| {
        let token = task / shares;
        let first = task % shares * share;
        let own = first..heads.min(first + share);
        let place = |head| (token * heads + head) * value_width;
        // SAFETY: these heads of this token are this task's alone.
        let out = unsafe { out.claim(place(own.start)..place(own.end)) };
        match reader.visible_to(token) {
            Some(visible) => {
                vectorize!(*isa, |simd| reader.attend(simd, &visible, own, scratch, out))
            }
            None => out.fill(f32::NAN),
        }
    });
}

impl Reader<'_> {
    /// `None` if the token's top-k indices are marked as NaN.
    fn visible_to(&self, token: usize) -> Option<Visible<'_>> {
        let MlaInputs { window, block_tokens, entries, topk, .. } = self.mla;
        let span = &self.batch.spans[self.batch.rows[token].span];
        let last_row = if *block_tokens > 0 { span.rows.end - 1 } else { token };
        let end = self.batch.rows[last_row].position + 1;
        let seen = window.map_or(0, |(ring, _)| ring.tokens + block_tokens);
        let positions = end.saturating_sub(seen)..end;
        let topk_entries = match topk {
            Some(topk) => Some(topk.list(token)?),
            None => None,
        };
        let complete = entries.map_or(0, |paged| end / paged.tokens_per_entry);
        Some(Visible {
            token,
            positions,
            entries: topk_entries.map_or(complete, <[u32]>::len),
            topk_entries,
        })
    }

    #[inline(always)]
    fn attend<S: Simd>(
        &self,
        simd: S,
        visible: &Visible<'_>,
        heads: Range<usize>,
        scratch: &mut Scratch,
        out: &mut [f32],
    ) {
        let Self { queries, mla: MlaInputs { scale, sinks, .. }, .. } = self;
        let width = queries.width() / self.mla.heads;
        let mut attention = Attention::new(scratch, heads.len(), width, self.value_width);
        for (query, head) in heads.enumerate() {
            attention.set_query(
                query,
                &queries.row(visible.token)[head * width..][..width],
                *scale,
            );
            if let Some(sinks) = sinks {
                attention.set_sink(query, sinks[head]);
            }
        }

        let count = visible.positions.len() + visible.entries;
        for start in (0..count).step_by(BLOCK) {
            let slots = BLOCK.min(count - start);
            for slot in 0..slots {
                let (format, row) = self.row(visible, start + slot);
                attention.load(slot, format, row);
                // Top-k rows are scattered, so the hardware's prefetcher cannot predict them.
                if let ahead = start + BLOCK + slot
                    && ahead < count
                    && visible.topk_entries.is_some()
                {
                    self.row(visible, ahead)
                        .1
                        .chunks(64)
                        .for_each(|line| prefetch::<false>(line.as_ptr()));
                }
            }
            attention.score(simd, slots);
            attention.weigh(|_| slots);
            attention.mix(simd, slots);
        }
        for (query, out) in out.chunks_mut(self.value_width).enumerate() {
            attention.finish(query, out);
        }
    }

    #[inline(always)]
    fn row(&self, visible: &Visible<'_>, at: usize) -> (RowFormat, &[u8]) {
        let token = self.batch.rows[visible.token];
        match (self.mla.window, self.mla.entries, at.checked_sub(visible.positions.len())) {
            (Some((ring, _)), _, None) => {
                let span = &self.batch.spans[token.span];
                let position = visible.positions.start + at;
                let in_step = (visible.token + position).checked_sub(token.position);
                let bytes = match in_step.filter(|&row| row >= span.rows.start) {
                    Some(row) => &self.new_rows[row * ring.row.bytes()..][..ring.row.bytes()],
                    None => self.memory.read(ring.locate(span.slot, position)),
                };
                (ring.row, bytes)
            }
            (_, Some(paged), Some(at)) => {
                let entry =
                    visible.topk_entries.map_or(at, |topk_entries| topk_entries[at] as usize);
                (paged.row, self.memory.read(paged.locate(self.batch.pages(token.span), 0, entry)))
            }
            _ => unreachable!("a token sees only its window and its entries"),
        }
    }
}
