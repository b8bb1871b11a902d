//! Grouped-query attention (GQA) over whole sequences, in blocks at absolute positions.
#![allow(unsafe_code)]

use std::ops::Range;

use super::{
    Rows,
    block::{Attention, BLOCK},
    scratch::Scratch,
    simd::{Isa, Simd, vectorize},
    threads::{DisjointSlice, Threads},
};
use crate::{Batch, HostMemory, Paged};

/// Queries that share one decoding of a block: enough to hide its cost, few enough to stay cached.
const QUERIES_PER_TASK: usize = 96;

pub struct Gqa<'a> {
    pub batch: &'a Batch,
    pub memory: &'a HostMemory,
    pub queries: &'a Rows,
    pub keys: Paged,
    pub values: Paged,
}

impl Gqa<'_> {
    /// `runs` is working space, for the rows that each task takes.
    pub fn run(
        &self,
        isa: Isa,
        threads: &mut Threads,
        runs: &mut Vec<Range<usize>>,
        out: &mut Rows,
    ) {
        assert_eq!(
            (self.queries.width(), self.keys.row.width),
            (out.width(), self.values.row.width)
        );
        self.batch.runs(QUERIES_PER_TASK.div_ceil(self.group()), runs);
        let heads = self.keys.heads;
        let out = DisjointSlice::new(out.resize(self.queries.len()));
        threads.run(runs.len() * heads, |task, scratch| {
            let rows = runs[task / heads].clone();
            let head = task % heads;
            vectorize!(isa, |simd| self.attend(simd, rows, head, scratch, &out));
        });
    }

    /// How many query heads share a KV head.
    fn group(&self) -> usize {
        self.queries.width() / (self.keys.heads * self.keys.row.width)
    }

    #[inline(always)]
    fn attend<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        head: usize,
        scratch: &mut Scratch,
        out: &DisjointSlice<'_, f32>,
    ) {
        let width = self.keys.row.width;
        let group = self.group();
        let first = self.batch.rows[rows.start];
        let place = |query: usize| {
            let row = (rows.start + query / group) * self.queries.width();
            let start = row + (head * group + query % group) * width;
            start..start + width
        };
        let count = rows.len() * group;
        let scale = 1.0 / (width as f32).sqrt();
        let mut attention = Attention::new(scratch, count, width, width);
        for query in 0..count {
            attention.set_query(query, &self.queries.values()[place(query)], scale);
        }

        let pages = self.batch.pages(first.span);
        let end = first.position + rows.len();
        for start in (0..end).step_by(BLOCK) {
            let block = start..end.min(start + BLOCK);
            let next = start + BLOCK..end.min(start + 2 * BLOCK);
            let [keys, values] = [(&self.keys, &block), (&self.values, &block)];
            self.load(&mut attention, pages, head, keys, values);
            attention.score(simd, block.len());
            attention.weigh(|query| (first.position + query / group + 1).saturating_sub(start));
            self.load(&mut attention, pages, head, values, (&self.keys, &next));
            attention.mix(simd, block.len());
        }

        for query in 0..count {
            // SAFETY: these rows' heads of this group are this task's alone.
            attention.finish(query, unsafe { out.claim(place(query)) });
        }
    }

    /// Decodes the rows of a block, and meanwhile prefetches those that are needed next.
    #[inline(always)]
    fn load(
        &self,
        attention: &mut Attention<'_>,
        pages: &[u32],
        head: usize,
        (from, block): (&Paged, &Range<usize>),
        (next_from, next): (&Paged, &Range<usize>),
    ) {
        let mut slot = 0;
        let mut next = next_from.runs(pages, head, next.clone());
        for run in from.runs(pages, head, block.clone()) {
            let ahead = self.memory.read(next.next().unwrap_or(run.clone())).as_ptr();
            slot = attention.load_rows(slot, from.row, self.memory.read(run), ahead);
        }
    }
}
