//! The indexer: scores a sequence's entries a block at a time, and keeps only the top-k so far.
//!
//! Its time grows with the context, and its scratch memory only with k.
#![allow(unsafe_code)]

use std::ops::Range;

use super::{
    Cpu, Rows, TopkIndices,
    block::{Attention, BLOCK, Line},
    math::{index_of, keep_highest, larger, sort_key},
    scratch::Scratch,
    simd::{Simd, vectorize},
    threads::DisjointSlice,
    topk,
};
use crate::{Batch, Candidates, HostMemory, MOST_BLOCK_ENTRIES, Paged};

/// Queries that share one decoding of a block of keys.
const QUERIES_PER_TASK: usize = 192;
const _: () = assert!(BLOCK.is_multiple_of(MOST_BLOCK_ENTRIES));

struct Selection<'a> {
    batch: &'a Batch,
    memory: &'a HostMemory,
    queries: &'a Rows,
    weights: &'a Rows,
    keys: Paged,
    count: usize,
    /// The entries of a candidate block, and how many blocks are to be proposed or which are given.
    block_entries: usize,
    proposed: usize,
    given: Option<&'a TopkIndices>,
}

/// A superset of the top-k so far, which is pruned whenever it grows to twice k.
struct Shortlist {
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
    candidates: Candidates<'_, Cpu>,
    out: &mut TopkIndices,
) {
    let Cpu { isa, threads, batch, memory, runs, .. } = cpu;
    assert_eq!(queries.width(), weights.width() * keys.row.width);
    batch.runs(QUERIES_PER_TASK.div_ceil(weights.width()), runs);
    let (block_entries, proposals, given) = match candidates {
        Candidates::All => (1, None, None),
        Candidates::Proposed(entries, blocks) => (entries, Some(blocks), None),
        Candidates::Within(entries, blocks) => (entries, None, Some(blocks)),
    };
    let (count, proposed) = (out.width(), proposals.as_ref().map_or(0, |own| own.width()));
    let selection =
        Selection { batch, memory, queries, weights, keys, count, block_entries, proposed, given };
    let lists = [Some(out), proposals].map(|own| {
        let stride = own.as_ref().map_or(0, |own| own.width() + 1);
        (DisjointSlice::new(own.map_or(&mut [][..], |own| own.lists(queries.len()))), stride)
    });
    threads.run(runs.len(), |run, scratch| {
        let rows = runs[run].clone();
        let lists = lists.each_ref().map(|(lists, stride)| {
            // SAFETY: runs do not overlap, and each is one task's.
            unsafe { lists.claim(rows.start * stride..rows.end * stride) }
        });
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
        [entries, blocks]: [&mut [u32]; 2],
    ) {
        let mut entries = entries.chunks_mut(self.count + 1);
        let mut blocks = blocks.chunks_mut(self.proposed + 1);
        while !rows.is_empty() && self.visible(rows.start) <= self.count {
            let visible = self.visible(rows.start);
            entries.next().map(|list| topk::fill(list, 0..visible as u32));
            let all = visible.div_ceil(self.block_entries);
            blocks.next().map(|list| topk::fill(list, 0..all as u32));
            rows.start += 1;
        }
        if !rows.is_empty() {
            for [mut of_entries, mut of_blocks] in self.score(simd, rows, scratch) {
                entries.next().into_iter().for_each(|list| of_entries.store(list));
                blocks.next().into_iter().for_each(|list| of_blocks.store(list));
            }
        }
    }

    /// Offers the scores of a row's entries from `start` on, and those of their blocks.
    #[inline(always)]
    fn offer(
        &self,
        row: usize,
        start: usize,
        scores: &mut [f32],
        [of_entries, of_blocks]: &mut [Shortlist; 2],
    ) {
        let blocks = (start / self.block_entries..).zip(scores.chunks_mut(self.block_entries));
        if let Some(given) = self.given {
            let given = given.list(row).unwrap_or_default();
            let others = blocks.filter(|&(block, _)| given.binary_search(&(block as u32)).is_err());
            others.for_each(|(_, scores)| scores.fill(f32::NEG_INFINITY));
        } else if self.proposed > 0 {
            let newest = (self.visible(row) - 1) / self.block_entries;
            for (block, scores) in blocks {
                let least = if block == newest { f32::INFINITY } else { f32::NEG_INFINITY };
                of_blocks.offer(block, &[scores.iter().copied().fold(least, larger)]);
            }
        }
        of_entries.offer(start, scores);
    }

    #[inline(always)]
    fn score<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        scratch: &mut Scratch,
    ) -> Vec<[Shortlist; 2]> {
        let heads = self.weights.width();
        let format = self.keys.row;
        let mut scorer = Attention::new(scratch, rows.len() * heads, format.width, 0);
        let queries = rows.clone().flat_map(|row| self.queries.row(row).chunks(format.width));
        for (query, channels) in queries.enumerate() {
            scorer.set_query(query, channels, 1.0);
        }
        let new = |_| [self.count, self.proposed].map(Shortlist::new);
        let mut shortlists = Vec::from_iter(rows.clone().map(new));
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
            for ((row, dots), own) in
                rows.clone().zip(scorer.scores().chunks(heads)).zip(&mut shortlists)
            {
                let seen = self.visible(row).saturating_sub(start).min(BLOCK);
                self.offer(row, start, &mut sum_of_heads(dots, self.weights.row(row))[..seen], own);
            }
        }
        shortlists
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

impl Shortlist {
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

    fn store(&mut self, list: &mut [u32]) {
        if self.has_nan {
            return topk::mark_nan(list);
        }
        let count = self.count.min(self.sort_keys.len());
        topk::fill(list, keep_highest(&mut self.sort_keys, count).iter().copied().map(index_of));
    }
}
