//! The core of every attention kernel, an online softmax: queries against 64 cached rows at a time.
//!
//! Everything is held as lines of 64 values, so that one small product serves for scores and for
//! mixing, whatever the head width and the cache format.

use std::ops::Range;

use super::{
    codec::{decode, decode_bf16},
    math::{self, PARTIALS, exp},
    scratch::Scratch,
    simd::{Simd, prefetch, tiles, with_tile_rows},
};
use crate::{CacheDtype, RowFormat};

pub const BLOCK: usize = 64;
pub type Line = [f32; BLOCK];

/// Softmax attention of several queries, accumulated block by block.
pub struct Attention<'a> {
    key_width: usize,
    value_width: usize,
    /// For each 64 channels, a line for each query.
    queries: &'a mut [Line],
    /// Laid out as `queries`.
    mixed: &'a mut [Line],
    /// For each 64 channels, a line for each slot of the block.
    block: &'a mut [Line],
    transposed: &'a mut [Line],
    /// For each query, a score for each slot.
    scores: &'a mut [Line],
    /// For each query, the partial sums of its weights and then its largest score.
    totals: &'a mut [Line],
}

impl<'a> Attention<'a> {
    #[inline(always)]
    pub fn new(
        scratch: &'a mut Scratch,
        count: usize,
        key_width: usize,
        value_width: usize,
    ) -> Self {
        let key_lines = key_width.div_ceil(BLOCK);
        let value_lines = value_width.div_ceil(BLOCK);
        let block = BLOCK * key_lines.max(value_lines);
        let [queries, mixed, block, transposed, scores, totals] = scratch.carve::<Line, 6>([
            count * key_lines,
            count * value_lines,
            block,
            BLOCK,
            count,
            count,
        ]);
        mixed.fill([0.0; BLOCK]);
        for totals in &mut *totals {
            totals[..PARTIALS].fill(0.0);
            totals[PARTIALS] = f32::MIN;
        }
        Self { key_width, value_width, queries, mixed, block, transposed, scores, totals }
    }

    #[inline(always)]
    pub fn set_query(&mut self, query: usize, channels: &[f32], scale: f32) {
        let lines = self.queries[query..].iter_mut().step_by(self.scores.len());
        for (line, channels) in lines.zip(channels.chunks(BLOCK)) {
            line.iter_mut().zip(channels).for_each(|(to, channel)| *to = channel * scale);
        }
    }

    /// Gives a query its attention sink. It must come before the first block.
    #[inline(always)]
    pub fn set_sink(&mut self, query: usize, logit: f32) {
        (self.totals[query][0], self.totals[query][PARTIALS]) = (1.0, logit);
    }

    /// Decodes a cached row into a slot of the block.
    #[inline(always)]
    pub fn load(&mut self, slot: usize, format: RowFormat, row: &[u8]) {
        let whole = format.width / BLOCK;
        for line in 0..whole {
            decode(format, row, line * BLOCK, &mut self.block[line * BLOCK + slot]);
        }
        if let rest @ 1.. = format.width % BLOCK {
            decode(format, row, whole * BLOCK, &mut self.block[whole * BLOCK + slot][..rest]);
        }
    }

    /// Decodes rows into the slots from `slot` on, and gives the slot after them. It prefetches as
    /// many bytes at `ahead`, a few with each row, since a burst of prefetches would stall.
    #[inline(always)]
    pub fn load_rows(
        &mut self,
        mut slot: usize,
        format: RowFormat,
        rows: &[u8],
        ahead: *const u8,
    ) -> usize {
        let prefetch_bytes = |bytes: Range<usize>| {
            bytes.step_by(64).for_each(|at| prefetch::<false>(ahead.wrapping_add(at)))
        };
        // The commonest rows are so short that finding their format would take as long as decoding
        // them.
        if (format.dtype, format.width) == (CacheDtype::Bf16, BLOCK) {
            let rows = rows.as_chunks::<{ 2 * BLOCK }>().0;
            for (at, (row, line)) in rows.iter().zip(&mut self.block[slot..]).enumerate() {
                prefetch_bytes(at * row.len()..(at + 1) * row.len());
                decode_bf16(row, line);
            }
            return slot + rows.len();
        }
        for (at, row) in rows.chunks_exact(format.bytes()).enumerate() {
            prefetch_bytes(at * row.len()..(at + 1) * row.len());
            self.load(slot, format, row);
            slot += 1;
        }
        slot
    }

    /// Scores every query against the first `slots` rows of the block.
    #[inline(always)]
    pub fn score<S: Simd>(&mut self, simd: S, slots: usize) {
        self.scores.fill([0.0; BLOCK]);
        let lines = self.queries.chunks(self.scores.len()).zip(self.block.chunks(BLOCK));
        for (line, (queries, keys)) in lines.enumerate() {
            let channels = BLOCK.min(self.key_width - line * BLOCK);
            transpose(simd, keys, slots, channels, self.transposed);
            accumulate(simd, queries, &self.transposed[..channels], slots, self.scores);
        }
    }

    /// For each query, what [`score`](Self::score) found.
    #[inline(always)]
    pub fn scores(&self) -> &[Line] {
        self.scores
    }

    /// Turns scores into weights. A query sees the first `visible(query)` slots; a block that it
    /// does not see at all leaves its sums exactly as they were.
    #[inline(always)]
    pub fn weigh(&mut self, visible: impl Fn(usize) -> usize) {
        let count = self.scores.len();
        for (query, (scores, totals)) in self.scores.iter_mut().zip(&mut *self.totals).enumerate() {
            scores[visible(query).min(BLOCK)..].fill(f32::NEG_INFINITY);
            let before = totals[PARTIALS];
            // After the first blocks a new maximum is rare, and asking is cheaper than finding it.
            if scores.iter().fold(false, |is_beaten, &score| is_beaten | (score > before)) {
                totals[PARTIALS] = math::max(scores);
                let rescale = exp(before - totals[PARTIALS]);
                totals[..PARTIALS].iter_mut().for_each(|total| *total *= rescale);
                for line in self.mixed[query..].iter_mut().step_by(count) {
                    line.iter_mut().for_each(|value| *value *= rescale);
                }
            }
        }
        for (scores, totals) in self.scores.iter_mut().zip(&mut *self.totals) {
            let max = totals[PARTIALS];
            let mut sums: [f32; PARTIALS] = std::array::from_fn(|lane| totals[lane]);
            for weights in scores.as_chunks_mut::<PARTIALS>().0 {
                for lane in 0..PARTIALS {
                    weights[lane] = exp(weights[lane] - max);
                    sums[lane] += weights[lane];
                }
            }
            totals[..PARTIALS].copy_from_slice(&sums);
        }
    }

    /// Adds the first `slots` rows of the block, by their weights, to every query's result.
    #[inline(always)]
    pub fn mix<S: Simd>(&mut self, simd: S, slots: usize) {
        let lines = self.mixed.chunks_mut(self.scores.len()).zip(self.block.chunks(BLOCK));
        for (line, (mixed, values)) in lines.enumerate() {
            let channels = BLOCK.min(self.value_width - line * BLOCK);
            accumulate(simd, self.scores, &values[..slots], channels, mixed);
        }
    }

    #[inline(always)]
    pub fn finish(&self, query: usize, out: &mut [f32]) {
        let total = math::sum(&self.totals[query][..PARTIALS]);
        let lines = self.mixed[query..].iter().step_by(self.scores.len());
        for (out, line) in out.chunks_mut(BLOCK).zip(lines) {
            out.iter_mut().zip(line).for_each(|(out, value)| *out = value / total);
        }
    }
}

/// Transposes at least the first `rows` by `columns` of a square of lines.
#[inline(always)]
fn transpose<S: Simd>(simd: S, from: &[Line], rows: usize, columns: usize, to: &mut [Line]) {
    type Square = [[[[f32; 8]; 8]; 8]; 8];
    let from: &Square = &bytemuck::cast_slice(from)[0];
    let to: &mut Square = &mut bytemuck::cast_slice_mut(to)[0];
    for down in 0..rows.div_ceil(8).min(8) {
        for across in 0..columns.div_ceil(8).min(8) {
            let mut square = [[0.0; 8]; 8];
            for (square, row) in square.iter_mut().zip(&from[down]) {
                *square = row[across];
            }
            for (to, column) in to[across].iter_mut().zip(simd.transpose(square)) {
                to[down] = column;
            }
        }
    }
}

/// `out[r][c] += Σ a[r][k] * b[k][c]`, with `k` in order, for at least the first `columns`.
#[inline(always)]
fn accumulate<S: Simd>(simd: S, a: &[Line], b: &[Line], columns: usize, out: &mut [Line]) {
    // Few rows need wider tiles, for enough sums to hide the latency of a multiply-add.
    if (1..=S::TILE_ROWS / 2).contains(&a.len()) {
        for column in (0..columns).step_by(4 * S::LANES) {
            with_tile_rows!(a.len(), S::TILE_ROWS / 2, |ROWS| {
                tile::<S, ROWS, 4>(simd, a, b, column, out);
            });
        }
        return;
    }
    for rows in tiles(a.len(), S::TILE_ROWS) {
        for column in (0..columns).step_by(2 * S::LANES) {
            with_tile_rows!(rows.len(), S::TILE_ROWS, |ROWS| {
                tile::<S, ROWS, 2>(simd, &a[rows.clone()], b, column, &mut out[rows.clone()]);
            });
        }
    }
}

/// [`accumulate`] for the `WIDE` vectors of columns from `at` on.
#[inline(always)]
fn tile<S: Simd, const ROWS: usize, const WIDE: usize>(
    simd: S,
    a: &[Line],
    b: &[Line],
    at: usize,
    out: &mut [Line],
) {
    assert!(a.len() == ROWS && out.len() == ROWS);
    assert!(b.len() <= BLOCK && at <= BLOCK - WIDE * S::LANES);
    let mut sums = [[simd.splat(0.0); WIDE]; ROWS];
    for row in 0..ROWS {
        for vector in 0..WIDE {
            sums[row][vector] = simd.load(&out[row][at + vector * S::LANES..]);
        }
    }
    for (k, b) in b.iter().enumerate() {
        let b = &b[at..];
        // The inner loop's operands stay in registers beside the sums, so it is the shorter one.
        if ROWS < WIDE {
            for vector in 0..WIDE {
                let values = simd.load(&b[vector * S::LANES..]);
                for row in 0..ROWS {
                    sums[row][vector] =
                        simd.mul_add(simd.splat(a[row][k]), values, sums[row][vector]);
                }
            }
        } else {
            for row in 0..ROWS {
                let x = simd.splat(a[row][k]);
                for vector in 0..WIDE {
                    sums[row][vector] =
                        simd.mul_add(x, simd.load(&b[vector * S::LANES..]), sums[row][vector]);
                }
            }
        }
    }
    for row in 0..ROWS {
        for vector in 0..WIDE {
            simd.store(sums[row][vector], &mut out[row][at + vector * S::LANES..]);
        }
    }
}
