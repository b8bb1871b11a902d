//! Products of activations and packed weights.
#![allow(unsafe_code)]

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    Rows,
    formats::{Format, HALF_PANEL, PANEL, with_format},
    matrix::Matrix,
    scratch::Scratch,
    simd::{Isa, Simd, prefetch, tiles, vectorize, with_tile_rows},
    threads::{DisjointSlice, Threads},
};
use crate::Encoding;

/// How far ahead a single pass over a panel prefetches its weights, into L1 and into L2.
const PREFETCH_BYTES: usize = 1024;
const L2_PREFETCH_BYTES: usize = 8192;
/// A single pass of so few rows waits for memory, and prefetches into L1.
const STREAMING_ROWS: usize = 2;

/// One matrix, the interleaved rows to multiply by it, and where the result goes.
pub struct Product<'a> {
    pub input: &'a [f32],
    pub matrix: &'a Matrix,
    /// The products of one call must write disjoint parts of it.
    pub out: DisjointSlice<'a, f32>,
    /// Where in `out` the first row begins, and how far apart the rows are.
    pub start: usize,
    pub stride: usize,
}

pub fn matmul(
    isa: Isa,
    threads: &mut Threads,
    staging: &mut Scratch,
    input: &Rows,
    products: &mut [(&Matrix, &mut Rows)],
) {
    let [staged] = staging.carve([input.values().len()]);
    let all = 0..input.len();
    interleave(isa, threads, [all].into_iter(), input.width(), |row| input.row(row), staged);
    let products = products.iter_mut().map(|(matrix, out)| {
        assert_eq!((matrix.inputs, matrix.outputs), (input.width(), out.width()));
        let out = DisjointSlice::new(out.resize(input.len()));
        Product { input: staged, matrix, out, start: 0, stride: matrix.outputs }
    });
    multiply(isa, threads, &products.collect::<SmallVec<[_; 8]>>());
}

pub fn matmul_groups(
    isa: Isa,
    threads: &mut Threads,
    staging: &mut Scratch,
    input: &Rows,
    groups: &[Matrix],
    out: &mut Rows,
) {
    let len = input.len();
    let stride = out.width();
    let outputs = stride / groups.len();
    let [mut staging] = staging.carve([input.values().len()]);
    let out = DisjointSlice::new(out.resize(len));
    let mut products = SmallVec::<[_; 16]>::new();
    let mut first_input = 0;
    for alike in groups.chunk_by(|a, b| a.inputs == b.inputs) {
        let inputs = alike[0].inputs;
        let staged = staging.split_off_mut(..alike.len() * len * inputs).unwrap_or_default();
        let runs = (0..alike.len()).map(|group| group * len..(group + 1) * len);
        let row = |at: usize| &input.row(at % len)[first_input + at / len * inputs..];
        interleave(isa, threads, runs, inputs, row, staged);
        first_input += alike.len() * inputs;
        let staged = &*staged;
        for (group, matrix) in alike.iter().enumerate() {
            assert_eq!(matrix.outputs, outputs);
            let input = &staged[group * len * inputs..][..len * inputs];
            products.push(Product { input, matrix, out, start: products.len() * outputs, stride });
        }
    }
    assert_eq!(first_input, input.width());
    multiply(isa, threads, &products);
}

/// Transposes each tile of rows into `staged`, since a product reads a tile input by input.
///
/// Each of `runs`, which must ascend, is the rows of one product. No tile crosses two runs.
pub fn interleave<'a>(
    isa: Isa,
    threads: &mut Threads,
    runs: impl Iterator<Item = Range<usize>>,
    width: usize,
    row: impl Fn(usize) -> &'a [f32] + Sync,
    staged: &mut [f32],
) {
    let max_rows = isa.tile_rows();
    let staged = DisjointSlice::new(staged);
    let of_run = |run: Range<usize>| {
        tiles(run.len(), max_rows).map(move |tile| run.start + tile.start..run.start + tile.end)
    };
    let tiles: SmallVec<[_; 64]> = runs.flat_map(of_run).collect();
    assert!(tiles.is_sorted_by(|before, after| before.end <= after.start));
    threads.run(tiles.len(), |tile, _| {
        let rows = tiles[tile].clone();
        // SAFETY: tiles do not overlap, and each is one task's.
        let to = unsafe { staged.claim(rows.start * width..rows.end * width) };
        with_tile_rows!(rows.len(), max_rows, |ROWS| {
            transpose::<ROWS>(std::array::from_fn(|at| row(rows.start + at)), to.as_chunks_mut().0)
        });
    });
}

fn transpose<const ROWS: usize>(rows: [&[f32]; ROWS], to: &mut [[f32; ROWS]]) {
    let rows = rows.map(|row| &row[..to.len()]);
    for (column, to) in to.iter_mut().enumerate() {
        *to = rows.map(|row| row[column]);
    }
}

/// Runs all of `products` in one parallel region, with a task for each panel or pair of them.
pub fn multiply(isa: Isa, threads: &mut Threads, products: &[Product<'_>]) {
    if products.iter().all(|product| product.input.is_empty()) {
        return;
    }
    let count = threads.count();
    let tasks_of = |product: &Product<'_>| product.matrix.panels() - product.pairs(isa, count);
    threads.run(products.iter().map(tasks_of).sum(), |mut task, _| {
        for product in products {
            if task < tasks_of(product) {
                let pairs = product.pairs(isa, count);
                return with_format!(product.matrix.encoding, |F| match task < pairs {
                    true =>
                        vectorize!(isa, |simd| product.pair::<_, F>(simd, [task, task + pairs])),
                    false => vectorize!(isa, |simd| product.panel::<_, F>(simd, task + pairs)),
                });
            }
            task -= tasks_of(product);
        }
    });
}

impl Product<'_> {
    /// How many pairs of panels are multiplied together, which is as many for each thread. One row
    /// waits for memory, and a core reads two distant places faster than one. FP4 waits for its
    /// widening instead, which needs the registers unless a panel takes a single pass.
    fn pairs(&self, isa: Isa, threads: usize) -> usize {
        let is_one_row = self.input.len() == self.matrix.inputs;
        let is_fp4 = matches!(self.matrix.encoding, Encoding::MxFp4 | Encoding::NvFp4);
        let lacks_registers = is_fp4 && isa.lanes() < HALF_PANEL;
        if is_one_row && !lacks_registers {
            self.matrix.panels() / (2 * threads) * threads
        } else {
            0
        }
    }

    /// As [`panel`](Self::panel), for one row and two panels.
    #[inline(always)]
    fn pair<S: Simd, F: Format>(&self, simd: S, panels: [usize; 2]) {
        let passes = HALF_PANEL / S::LANES;
        let mut out = [[0.0; PANEL]; 2];
        let mut input = self.input;
        let [first, second] = panels.map(|panel| self.matrix.runs::<F>(self.matrix.panel(panel)));
        for ((scales, weights), (other_scales, others)) in first.zip(second) {
            // For each panel and each of at most two passes.
            let mut sums = [[[simd.splat(0.0); 2]; 2]; 2];
            let own = input.split_off(..weights.len() / F::BYTES).unwrap_or_default();
            let packed = weights.chunks_exact(F::BYTES).zip(others.chunks_exact(F::BYTES));
            for (&input, packed) in own.iter().zip(packed) {
                let x = simd.splat(input);
                for (sums, packed) in sums.iter_mut().zip(<[_; 2]>::from(packed)) {
                    prefetch::<true>(packed.as_ptr().wrapping_add(PREFETCH_BYTES));
                    for (pass, sums) in sums[..passes].iter_mut().enumerate() {
                        let [low, high] = F::unpack(simd, packed, pass * S::LANES);
                        let [a, b] = *sums;
                        *sums = [simd.mul_add(x, low, a), simd.mul_add(x, high, b)];
                    }
                }
            }
            for (at, scales) in [scales, other_scales].into_iter().enumerate() {
                for (pass, &sums) in sums[at][..passes].iter().enumerate() {
                    let lane = pass * S::LANES;
                    let scales = F::scales(simd, scales, lane, self.matrix.overall_scale);
                    add_scaled(simd, sums, scales, &mut out[at][lane..]);
                }
            }
        }
        for (panel, out) in panels.into_iter().zip(out) {
            self.write(0..1, panel, &[out]);
        }
    }

    #[inline(always)]
    fn panel<S: Simd, F: Format>(&self, simd: S, panel: usize) {
        let weights = self.matrix.panel(panel);
        let width = self.matrix.inputs;
        let count = self.input.len() / width;
        let passes = HALF_PANEL / S::LANES;
        // With very few rows, the whole panel's sums fit in registers, and hide the FMA latency.
        if passes == 2 && (1..=S::TILE_ROWS / 3).contains(&count) {
            return with_tile_rows!(count, S::TILE_ROWS / 3, |ROWS| {
                let mut sums = [[0.0; PANEL]; ROWS];
                let prefetcher = &mut Prefetcher::new::<F>(weights, ROWS, 1);
                let input = self.input.as_chunks().0;
                let lanes = [0, S::LANES];
                tile::<S, F, ROWS, 2>(
                    simd,
                    input,
                    (self.matrix, weights),
                    lanes,
                    prefetcher,
                    &mut sums,
                );
                self.write(0..ROWS, panel, &sums);
            });
        }
        let tiles = tiles(count, S::TILE_ROWS);
        let prefetcher = &mut Prefetcher::new::<F>(weights, count, tiles.len() * passes);
        for rows in tiles {
            let input = &self.input[rows.start * width..rows.end * width];
            with_tile_rows!(rows.len(), S::TILE_ROWS, |ROWS| {
                let mut sums = [[0.0; PANEL]; ROWS];
                let input = input.as_chunks().0;
                for lane in (0..HALF_PANEL).step_by(S::LANES) {
                    tile::<S, F, ROWS, 1>(
                        simd,
                        input,
                        (self.matrix, weights),
                        [lane],
                        prefetcher,
                        &mut sums,
                    );
                }
                self.write(rows, panel, &sums);
            });
        }
    }

    #[inline(always)]
    fn write(&self, rows: Range<usize>, panel: usize, sums: &[[f32; PANEL]]) {
        let width = self.matrix.outputs;
        let column = panel * PANEL;
        for (row, sums) in rows.zip(sums) {
            let start = self.start + row * self.stride + column;
            // SAFETY: these values are this product's and this panel's alone, and a panel is one
            // task's.
            let to = unsafe { self.out.claim(start..start + PANEL.min(width - column)) };
            match to.first_chunk_mut() {
                Some(whole) => *whole = *sums,
                None => to.copy_from_slice(&sums[..to.len()]),
            }
        }
    }
}

/// Prefetches weights while the processor multiplies. If a panel takes several passes, each of them
/// prefetches a part of the next panel.
struct Prefetcher {
    address: *const u8,
    step: usize,
}

impl Prefetcher {
    #[inline(always)]
    fn new<F: Format>(panel: &[u8], rows: usize, passes: usize) -> Self {
        let distance = match (passes, rows) {
            (1, ..=STREAMING_ROWS) => PREFETCH_BYTES,
            (1, _) => L2_PREFETCH_BYTES,
            _ => panel.len(),
        };
        Self {
            address: panel.as_ptr().wrapping_add(distance),
            step: F::BYTES.div_ceil(passes.max(1)),
        }
    }

    #[inline(always)]
    fn fetch(&mut self, is_for_this_pass: bool) {
        if is_for_this_pass {
            prefetch::<true>(self.address)
        } else {
            prefetch::<false>(self.address)
        }
        self.address = self.address.wrapping_add(self.step);
    }
}

/// One pass over a panel, for the two vectors of outputs at each of `lanes`. It adds to `out`.
///
/// A scale multiplies the sum of the inputs that share it, and not each weight.
#[inline(always)]
fn tile<S: Simd, F: Format, const ROWS: usize, const WIDE: usize>(
    simd: S,
    input: &[[f32; ROWS]],
    (matrix, panel): (&Matrix, &[u8]),
    lanes: [usize; WIDE],
    prefetcher: &mut Prefetcher,
    out: &mut [[f32; PANEL]; ROWS],
) {
    assert!(lanes.iter().all(|&lane| lane <= HALF_PANEL - S::LANES));
    let mut input = input;
    for (scales, weights) in matrix.runs::<F>(panel) {
        let mut sums = [[[simd.splat(0.0); 2]; ROWS]; WIDE];
        let own = input.split_off(..weights.len() / F::BYTES).unwrap_or_default();
        prefetcher.address =
            prefetcher.address.wrapping_add(prefetcher.step * F::SCALE_BYTES / F::BYTES);
        for (input, packed) in own.iter().zip(weights.chunks_exact(F::BYTES)) {
            prefetcher.fetch(WIDE * S::LANES == HALF_PANEL && ROWS <= STREAMING_ROWS);
            for at in 0..WIDE {
                let [low, high] = F::unpack(simd, packed, lanes[at]);
                for row in 0..ROWS {
                    let x = simd.splat(input[row]);
                    let [a, b] = sums[at][row];
                    sums[at][row] = [simd.mul_add(x, low, a), simd.mul_add(x, high, b)];
                }
            }
        }
        for at in 0..WIDE {
            let scales = F::scales(simd, scales, lanes[at], matrix.overall_scale);
            for row in 0..ROWS {
                add_scaled(simd, sums[at][row], scales, &mut out[row][lanes[at]..]);
            }
        }
    }
}

/// Adds a run's sums to a vector of outputs in each half of a panel.
#[inline(always)]
fn add_scaled<S: Simd>(simd: S, sums: [S::F32s; 2], scales: [S::F32s; 2], out: &mut [f32]) {
    for half in 0..2 {
        let to = &mut out[half * HALF_PANEL..];
        simd.store(simd.mul_add(sums[half], scales[half], simd.load(to)), to);
    }
}
