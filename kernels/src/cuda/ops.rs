//! The operations that every backend has, as passes and launches.

use super::{
    Cuda,
    arguments::{self, Address, Rotation},
    kernel::Grid,
    matrix::{Matrix, Stack},
    module::Module,
    passes::{self, Add, Angles, CopyHeads, Norm, Pass, Store, Swiglu},
    pending::Access,
    rows::{Rows, View},
    stream::Buffer,
};
use crate::{Ops, Paged, Pairing, Rope};

/// As in `cuda/pointwise.cuh`.
const WARP_NORM_WIDTH: usize = 512;

pub(super) fn rotation(angles: &Rows, rope: Rope) -> Rotation {
    let [pairs, first_channel] = [angles.width / 2, rope.first_channel].map(|n| n as u32);
    Rotation { angles: angles.floats(), pairs, first_channel }
}

impl Cuda {
    /// Copies `width` channels of each head, or writes zeros. `from` has the step between its heads,
    /// and each side may skip some channels of each.
    pub(super) fn copy_heads(
        &mut self,
        from: Option<(View, usize)>,
        to: View,
        [heads, width]: [usize; 2],
        skipped: [usize; 2],
    ) {
        let copy = CopyHeads {
            from: from.map(|(from, _)| from.from(skipped[0])).unwrap_or_default(),
            to: to.from(skipped[1]),
            sources: Address::default(),
            heads: heads as u32,
            width: width as u32,
            from_stride: from.map_or(0, |(_, stride)| stride as u32),
            to_stride: (to.width / heads) as u32,
        };
        let accesses = [from.map_or(to, |(from, _)| from).read(), to.written()];
        self.queue.pass(Pass::new(copy, [to.len, heads * width / 8], &accesses));
    }

    pub(super) fn swiglu_pass(&mut self, [gates, ups]: [View; 2], limit: f32, to: View) {
        let width = to.width as u32;
        let swiglu =
            Swiglu { gates: gates.place(), ups: ups.place(), to: to.place(), limit, width };
        let accesses = [gates.read(), ups.read(), to.written()];
        self.queue.pass(Pass::new(swiglu, [to.len, to.width / 8], &accesses));
    }
}

impl Ops for Cuda {
    fn embed(&mut self, table: &Matrix, out: &mut Rows) {
        let grid = Grid::channels(self.step.rows, out.width.div_ceil(16));
        let out = out.resize(self.step.rows).floats();
        let module = Module::Embed(table.kind.0);
        self.queue.launch(module, "embed", grid, &[&self.step.place, &table.place, &out]);
    }

    fn matmul(&mut self, input: &Rows, products: &mut [(&Matrix, &mut Rows)]) {
        self.multiply(input, products);
    }

    fn matmul_groups(&mut self, input: &Rows, groups: &Stack, out: &mut Rows) {
        self.multiply_groups(input, groups, out);
    }

    fn split(&mut self, input: &Rows, heads: usize, parts: [&mut Rows; 2]) {
        for (skipped, out) in [0, parts[0].width / heads].into_iter().zip(parts) {
            let from = Some((**input, input.width / heads));
            self.copy_heads(from, out.resize(input.len), [heads, out.width / heads], [skipped, 0]);
        }
    }

    fn join(&mut self, parts: [&Rows; 2], heads: usize, out: &mut Rows) {
        for (skipped, part) in [0, parts[0].width / heads].into_iter().zip(parts) {
            let width = part.width / heads;
            self.copy_heads(
                Some((**part, width)),
                out.resize(part.len),
                [heads, width],
                [0, skipped],
            );
        }
    }

    fn add(&mut self, rows: &mut Rows, other: &Rows) {
        let add =
            Add { rows: rows.place(), other: other.place(), width: rows.width as u32, unused: 0 };
        self.queue.pass(Pass::new(
            add,
            [rows.len, rows.width / 8],
            &[other.read(), rows.written()],
        ));
    }

    fn add_bias(&mut self, rows: &mut Rows, bias: &Buffer) {
        let width = bias.bytes / 4;
        let other = arguments::Rows { start: bias.start, ..Default::default() };
        let add = Add { rows: rows.place(), other, width: width as u32, unused: 0 };
        self.queue.pass(Pass::new(add, [rows.len, width / 8], &[rows.written()]));
    }

    fn rms_norm(&mut self, input: &Rows, gain: &Buffer, eps: f32, out: &mut Rows) {
        let width = gain.bytes / 4;
        let heads = input.width / width;
        let to = out.resize(input.len);
        let norm = Norm {
            from: input.place(),
            to: to.place(),
            gain: gain.start,
            eps,
            heads: heads as u32,
            width: width as u32,
            unused: 0,
        };
        let threads = if width <= WARP_NORM_WIDTH { 32 * heads } else { width };
        self.queue.pass(Pass::new(norm, [to.len, threads], &[input.read(), to.written()]));
    }

    fn swiglu(&mut self, gate: &mut Rows, up: &mut Rows, limit: f32) {
        if !self.gate_products(gate, up, limit) {
            self.swiglu_pass([**gate, **up], limit, **gate);
        }
    }

    fn rope_angles(&mut self, frequencies: &Buffer, group_tokens: usize, out: &mut Rows) {
        let to = out.resize(self.step.rows);
        let angles = Angles {
            frequencies: frequencies.start,
            to: to.floats(),
            pairs: (to.width / 2) as u32,
            group_tokens: group_tokens as u32,
        };
        self.queue.pass(Pass::new(angles, [to.len, to.width / 2], &[to.written()]));
    }

    fn rope(&mut self, rows: &mut Rows, angles: &Rows, rope: Rope) {
        let heads = rows.width / rope.head_width;
        let body = passes::Rope {
            rows: rows.place(),
            rotation: rotation(angles, rope),
            heads: heads as u32,
            head_width: rope.head_width as u32,
            is_interleaved: (rope.pairing == Pairing::Interleaved).into(),
            direction: if rope.inverse { -1.0 } else { 1.0 },
        };
        let size = [rows.len, heads * angles.width / 2];
        self.queue.pass(Pass::new(body, size, &[angles.read(), rows.written()]));
    }

    fn store(&mut self, rows: &Rows, to: Paged) {
        assert_eq!(rows.width, to.heads * to.row.width);
        let store =
            Store { from: rows.place(), to: self.paged(to), heads: to.heads as u32, unused: 0 };
        let accesses = [rows.read(), Access::to_cache(store.to.start).written()];
        self.queue.pass(Pass::new(store, [rows.len, 32 * to.heads], &accesses));
    }

    fn attend_gqa(&mut self, queries: &Rows, keys: Paged, values: Paged, out: &mut Rows) {
        self.launch_gqa(queries, keys, values, out);
    }

    fn select_outputs(&mut self, input: &Rows, out: &mut Rows) {
        let (sources, count) = self.step.outputs;
        let to = out.resize(count);
        let copy = CopyHeads {
            from: input.place(),
            to: to.place(),
            sources,
            heads: 1,
            width: to.width as u32,
            ..CopyHeads::default()
        };
        let accesses = [input.read().across_rows(), to.written()];
        self.queue.pass(Pass::new(copy, [count, to.width / 8], &accesses));
    }
}
