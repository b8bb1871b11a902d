//! The operations that every backend has, as launches.

use super::{
    Cuda,
    arguments::Address,
    kernel::Grid,
    matrix::{Matrix, Stack},
    module::Module,
    step::Rows,
    stream::Buffer,
};
use crate::{Ops, Paged, Pairing, Rope};

impl Cuda {
    /// Copies `width` channels of each head. `from` and `to` are each an address and a row width.
    pub(super) fn copy_heads(
        &mut self,
        from: (Address, usize),
        stride: usize,
        to: (Address, usize),
        [rows, heads, width]: [usize; 3],
    ) {
        self.pointwise(
            "copy_heads",
            [rows, heads * width],
            &[&from.0, &from.1, &stride, &to.0, &to.1, &width, &heads],
        );
    }

    pub(super) fn normalize(
        &mut self,
        from: Address,
        gain: Address,
        eps: f32,
        to: Address,
        [rows, width]: [usize; 2],
    ) {
        let grid = Grid::new([rows, 1, 1], width / 4);
        self.queue.launch(Module::Pointwise, "rms_norm", grid, &[&from, &gain, &eps, &to, &width]);
    }
}

impl Ops for Cuda {
    fn embed(&mut self, table: &Matrix, out: &mut Rows) {
        let module = Module::Embed(table.format);
        let grid = Grid::channels(self.step.rows, out.width.div_ceil(16));
        self.queue.launch(
            module,
            "embed",
            grid,
            &[&self.step.place, &table.place, &out.resize(self.step.rows)],
        );
    }

    fn matmul(&mut self, input: &Rows, products: &mut [(&Matrix, &mut Rows)]) {
        self.multiply(input, products);
    }

    fn matmul_groups(&mut self, input: &Rows, groups: &Stack, out: &mut Rows) {
        self.multiply_groups(input, groups, out);
    }

    fn split(&mut self, input: &Rows, heads: usize, parts: [&mut Rows; 2]) {
        for (skipped, out) in [0, parts[0].width / heads].into_iter().zip(parts) {
            let from = (input.start() + 4 * skipped, input.width);
            let to = (out.resize(input.len), out.width);
            self.copy_heads(from, input.width / heads, to, [input.len, heads, out.width / heads]);
        }
    }

    fn join(&mut self, parts: [&Rows; 2], heads: usize, out: &mut Rows) {
        for (skipped, part) in [0, parts[0].width / heads].into_iter().zip(parts) {
            let width = part.width / heads;
            let to = (out.resize(part.len) + 4 * skipped, out.width);
            self.copy_heads((part.start(), part.width), width, to, [part.len, heads, width]);
        }
    }

    fn add(&mut self, rows: &mut Rows, other: &Rows) {
        self.pointwise(
            "add",
            [rows.len, rows.width],
            &[rows, &rows.width, other, &other.width, &rows.width],
        );
    }

    fn add_bias(&mut self, rows: &mut Rows, bias: &Buffer) {
        let width = bias.bytes / 4;
        self.pointwise("add", [rows.len, width], &[rows, &rows.width, bias, &0, &width]);
    }

    fn rms_norm(&mut self, input: &Rows, gain: &Buffer, eps: f32, out: &mut Rows) {
        let width = gain.bytes / 4;
        let slices = [input.len * (input.width / width), width];
        self.normalize(input.start(), gain.start, eps, out.resize(input.len), slices);
    }

    fn swiglu(&mut self, gate: &mut Rows, up: &Rows, limit: f32) {
        self.pointwise("swiglu", [up.len, up.width], &[gate, up, &limit, &up.width]);
    }

    fn rope_angles(&mut self, frequencies: &Buffer, group_tokens: usize, out: &mut Rows) {
        let step = self.step.place;
        let rows = self.step.rows;
        let pairs = out.width / 2;
        self.pointwise(
            "angles",
            [rows, pairs],
            &[&step, frequencies, &group_tokens, &out.resize(rows), &pairs],
        );
    }

    fn rope(&mut self, rows: &mut Rows, angles: &Rows, rope: Rope) {
        let Rope { head_width, first_channel, pairing, inverse } = rope;
        let pairs = angles.width / 2;
        let adjacent = pairing == Pairing::Interleaved;
        let direction: f32 = if inverse { -1.0 } else { 1.0 };
        self.pointwise(
            "rope",
            [rows.len, rows.width / head_width * pairs],
            &[
                rows,
                &rows.width,
                angles,
                &pairs,
                &head_width,
                &first_channel,
                &adjacent,
                &direction,
            ],
        );
    }

    fn store(&mut self, rows: &Rows, to: Paged) {
        assert_eq!(rows.width, to.heads * to.row.width);
        let grid = Grid::new([rows.len, to.heads, 1], 32);
        self.queue.launch(Module::Cache, "store", grid, &[&self.step.place, rows, &self.paged(to)]);
    }

    fn attend_gqa(&mut self, queries: &Rows, keys: Paged, values: Paged, out: &mut Rows) {
        self.launch_gqa(queries, keys, values, out);
    }

    fn select_outputs(&mut self, input: &Rows, out: &mut Rows) {
        let (numbers, count) = self.step.outputs;
        let width = input.width;
        self.pointwise(
            "gather_rows",
            [count, width],
            &[input, &numbers, &out.resize(count), &width],
        );
    }
}
