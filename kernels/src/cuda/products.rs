//! Dense and block-diagonal products, and the rounding of their activations.

use std::ops::Range;

use super::{
    Cuda,
    arguments::{Format, Job, Operand, Operands},
    jobs::Product,
    matrix::{Matrix, Stack},
    module::Tile,
    packing::STEP,
    passes::{Pass, Round},
    pending::Access,
    queue::Scratch,
    rows::{Rows, View},
};
use crate::Work;

impl Cuda {
    /// Rows as a product takes them, with each of the `groups` of inputs starting a step. They are
    /// rounded in the launch of the pass that makes them.
    pub(super) fn operands(
        &mut self,
        input: View,
        operand: Operand,
        groups: &[Range<usize>],
    ) -> (Operands, Access) {
        let is_in_steps = groups.iter().all(|group| group.start.is_multiple_of(STEP));
        if operand == Operand::Plain
            && input.is_rounded
            && is_in_steps
            && input.width.is_multiple_of(STEP)
        {
            let row_bytes = input.pitch() as u64;
            return (Operands { start: input.start, row_bytes }, input.read());
        }
        let whole = 0..input.width;
        let groups = if is_in_steps { std::slice::from_ref(&whole) } else { groups };
        let bytes_of = |group: &Range<usize>| group.len().div_ceil(STEP) * operand.step_bytes();
        let row_bytes: usize = groups.iter().map(bytes_of).sum();
        let [start] = self.queue.scratch_in(Scratch::Operands(operand), [input.len * row_bytes]);
        let all = Access::to_rows(start, input.len, row_bytes);
        let mut to = Operands { start, row_bytes: row_bytes as u64 };
        for group in groups {
            let width = group.len() as u32;
            let round = Round { from: input.from(group.start), to, width, operand: operand as u32 };
            let pass =
                Pass::new(round, [input.len, group.len() / 8], &[input.read(), all.written()]);
            if !self.queue.pending.has_result_of(&pass) {
                self.queue.pass(pass);
            }
            to.start = to.start + bytes_of(group);
        }
        (Operands { start, ..to }, all)
    }

    /// A product with its operands, which is yet to be told of its matrices.
    pub(super) fn product<'a>(
        &mut self,
        input: View,
        groups: &[Range<usize>],
        kinds: impl IntoIterator<Item = &'a (Format, Operand)>,
        tile: Tile,
        out: View,
    ) -> Product {
        let row_blocks = out.len.div_ceil(tile.tokens());
        let mut product = Product {
            job: Job {
                out: out.place(),
                rows: out.len as u32,
                row_blocks: row_blocks as u32,
                ..Job::default()
            },
            tile,
            format: Format::NvFp4,
            steps: 0,
            outputs: out.width / groups.len(),
            groups: groups.len(),
            busy_row_blocks: row_blocks,
            accesses: [out.written()].into_iter().collect(),
            work: Work::default(),
        };
        let steps = groups.iter().map(|group| group.len().div_ceil(STEP)).max().unwrap_or(0);
        for &(format, operand) in kinds {
            let (operands, access) = self.operands(input, operand, groups);
            product.job.inputs[operand as usize] = operands;
            product.accesses.push(access);
            product.format = product.format.min(format);
            product.steps = product.steps.max(steps << u32::from(operand == Operand::Twofold));
        }
        product
    }

    /// Wide blocks are worth it only if there are enough of them to fill the GPU.
    pub(super) fn tile_for(&self, rows: usize, outputs: usize, widest: Format) -> Tile {
        let wide_blocks =
            outputs.div_ceil(Tile::Wide.outputs()) * rows.div_ceil(Tile::Wide.tokens());
        let is_too_wide = wide_blocks < self.queue.multiprocessors || widest == Format::F32;
        Tile::for_rows(rows).min(if is_too_wide { Tile::Medium } else { Tile::Wide })
    }

    pub(super) fn multiply(&mut self, input: &Rows, products: &mut [(&Matrix, &mut Rows)]) {
        let outputs = products.iter().map(|(_, out)| out.width).sum();
        for (matrix, out) in products {
            assert_eq!(matrix.shape(), [out.width, input.width]);
            self.multiply_one(**input, matrix, outputs, out.resize(input.len));
        }
    }

    /// `all_outputs` are those of the products that come with it.
    pub(super) fn multiply_one(
        &mut self,
        input: View,
        matrix: &Matrix,
        all_outputs: usize,
        out: View,
    ) {
        let tile = self.tile_for(input.len, all_outputs, matrix.kind.0);
        let whole = 0..input.width;
        let mut product = self.product(input, &[whole], [&matrix.kind], tile, out);
        product.job.matrix = matrix.place;
        product.outputs = matrix.shape()[0];
        product.work = self.queue.work(|| Work::products([matrix.size()], input.len));
        self.queue.product(product);
    }

    pub(super) fn multiply_groups(&mut self, input: &Rows, groups: &Stack, out: &mut Rows) {
        let inputs = groups.inputs.last().map_or(0, |last| last.end);
        assert_eq!([groups.matrices.len() * groups.shape()[0], inputs], [out.width, input.width]);
        let tile = self.tile_for(input.len, out.width, groups.kinds[0].0);
        let mut product =
            self.product(**input, &groups.inputs, &groups.kinds, tile, out.resize(input.len));
        product.job.matrices = groups.table.start;
        product.job.first_steps = groups.first_steps.start;
        let sizes = groups.matrices.iter().map(Matrix::size);
        product.work = self.queue.work(|| Work::products(sizes, input.len));
        self.queue.product(product);
    }

    /// Makes one product of the two that are about to give `gate` and `up`, with SwiGLU at its end.
    pub(super) fn gate_products(&mut self, gate: &Rows, up: &Rows, limit: f32) -> bool {
        let products = &mut self.queue.pending.products;
        let [.., first, second] = &mut products[..] else { return false };
        let kind = |job: &Job| (job.matrix.format, job.matrix.operand, job.inputs, job.matrices);
        if [first.job.out, second.job.out] != [gate.place(), up.place()]
            || kind(&first.job) != kind(&second.job)
            || first.groups > 1
        {
            return false;
        }
        first.job = Job { up: second.job.matrix, is_gated: 1, limit, ..first.job };
        first.work = Work::together([&first.work, &second.work]);
        products.pop();
        true
    }
}
