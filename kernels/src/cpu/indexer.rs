//! The indexer: scores a sequence's entries a block at a time, and keeps only the top-k so far.
//!
//! Its time grows with the context, and its scratch memory only with k.
#![allow(unsafe_code)]

use std::ops::Range;

use super::{
    Cpu, Rows, TopkIndices,
    block::{Attention, BLOCK, Line},
    math::{index_of, keep_highest, sort_key},
    scratch::Scratch,
    simd::{Simd, vectorize},
    threads::DisjointSlice,
    topk,
};
use crate::{Batch, HostMemory, Paged};

/// Queries that share one decoding of a block of keys.
const QUERIES_PER_TASK: usize = 192;

struct Selection<'a> {
    batch: &'a Batch,
    memory: &'a HostMemory,
    queries: &'a Rows,
    weights: &'a Rows,
    keys: Paged,
    count: usize,
}

/// A superset of the top-k so far, which is pruned whenever it grows to twice k.
struct Candidates {
    count: usize,
    sort_keys: Vec<u64>,
    /// At least `count` sort keys are this high, so no lower one can be in the top-k.
    floor: u64,
    has_nan: bool,
}

pub fn index_topk(
    cpu: &mut Cpu,
    queries: &Rows,
    weights: &Rows,
    keys: Paged,
    out: &mut TopkIndices,
) {
    let Cpu { isa, threads, batch, memory, runs, .. } = cpu;
    assert_eq!(queries.width(), weights.width() * keys.row.width);
    batch.runs(QUERIES_PER_TASK.div_ceil(weights.width()), runs);
    let selection = Selection { batch, memory, queries, weights, keys, count: out.width() };
    let stride = out.width() + 1;
    let lists = DisjointSlice::new(out.lists(queries.len()));
    threads.run(runs.len(), |run, scratch| {
        let rows = runs[run].clone();
        // SAFETY: runs do not overlap, and each is one task's.
        let lists = unsafe { lists.claim(rows.start * stride..rows.end * stride) };
        vectorize!(*isa, |simd| selection.select(simd, rows, scratch, lists));
    });
}

impl Selection<'_> {
    fn visible(&self, row: usize) -> usize {
        (self.batch.rows[row].position + 1) / self.keys.tokens_per_entry
    }

    #[inline(always)]
    fn select<S: Simd>(
        &self,
        simd: S,
        mut rows: Range<usize>,
        scratch: &mut Scratch,
        lists: &mut [u32],
    ) {
        let mut lists = lists.chunks_mut(self.count + 1);
        while !rows.is_empty() && self.visible(rows.start) <= self.count {
            lists.next().map(|list| topk::fill(list, 0..self.visible(rows.start) as u32));
            rows.start += 1;
        }
        if !rows.is_empty() {
            let candidates = self.score(simd, rows, scratch);
            candidates.into_iter().zip(lists).for_each(|(candidates, list)| candidates.store(list));
        }
    }

    #[inline(always)]
    fn score<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        scratch: &mut Scratch,
    ) -> Vec<Candidates> {
        let heads = self.weights.width();
        let format = self.keys.row;
        let mut scorer = Attention::new(scratch, rows.len() * heads, format.width, 0);
        let queries = rows.clone().flat_map(|row| self.queries.row(row).chunks(format.width));
        for (query, channels) in queries.enumerate() {
            scorer.set_query(query, channels, 1.0);
        }
        let mut candidates: Vec<_> = rows.clone().map(|_| Candidates::new(self.count)).collect();
        let pages = self.batch.pages(self.batch.rows[rows.start].span);
        let end = self.visible(rows.end - 1);
        for start in (0..end).step_by(BLOCK) {
            let mut slots = 0;
            for run in self.keys.runs(pages, 0, start..end.min(start + BLOCK)) {
                for key in self.memory.read(run).chunks_exact(format.bytes()) {
                    scorer.load(slots, format, key);
                    slots += 1;
                }
            }
            scorer.score(simd, slots);
            for ((row, dots), candidates) in
                rows.clone().zip(scorer.scores().chunks(heads)).zip(&mut candidates)
            {
                let seen = self.visible(row).saturating_sub(start).min(BLOCK);
                candidates.offer(start, &sum_of_heads(dots, self.weights.row(row))[..seen]);
            }
        }
        candidates
    }
}

#[inline(always)]
fn sum_of_heads(dots: &[Line], weights: &[f32]) -> Line {
    let mut scores = [0.0; BLOCK];
    for (dots, &weight) in dots.iter().zip(weights) {
        for (score, &dot) in scores.iter_mut().zip(dots) {
            // Unlike `max`, this lets a NaN through.
            *score = weight.mul_add(if dot < 0.0 { 0.0 } else { dot }, *score);
        }
    }
    scores
}

impl Candidates {
    fn new(count: usize) -> Self {
        Self { count, sort_keys: Vec::with_capacity(2 * count + BLOCK), floor: 0, has_nan: false }
    }

    #[inline(always)]
    fn offer(&mut self, first_entry: usize, scores: &[f32]) {
        let sort_keys =
            scores.iter().zip(first_entry..).map(|(&score, entry)| sort_key(score, entry));
        self.has_nan |= scores.iter().fold(false, |has_nan, score| has_nan | score.is_nan());
        // Late in a long sequence most blocks have no candidate, and this test vectorises.
        if sort_keys.clone().fold(false, |any, sort_key| any | (sort_key > self.floor)) {
            self.sort_keys.extend(sort_keys.filter(|&sort_key| sort_key > self.floor));
        }
        if self.sort_keys.len() >= 2 * self.count {
            self.floor = keep_highest(&mut self.sort_keys, self.count)[self.count - 1];
            self.sort_keys.truncate(self.count);
        }
    }

    fn store(mut self, list: &mut [u32]) {
        if self.has_nan {
            return topk::mark_nan(list);
        }
        topk::fill(
            list,
            keep_highest(&mut self.sort_keys, self.count).iter().copied().map(index_of),
        );
    }
}
