//! The operations that only some model families need, as launches.

use super::{
    Cuda,
    arguments::{self, Address, Slotted},
    kernel::Grid,
    module::Module,
    step::{Rows, TopkIndices},
    stream::Buffer,
};
use crate::{
    Carry, CompressorOps, Experts, HyperConnection, HyperConnectionOps, IndexerOps, MlaInputs,
    MlaOps, MoeOps, MtpOps, Paged, Routing, Window, WindowOps,
};

impl MoeOps for Cuda {
    fn zero(&mut self, like: &Rows, out: &mut Rows) {
        let rows = like.len;
        self.pointwise("zero", [rows, out.width], &[&out.resize(rows), &out.width]);
    }

    fn route(&mut self, logits: &mut Rows, routing: &Routing<Self>, out: &mut TopkIndices) {
        self.launch_router(logits, routing, out);
    }

    fn add_experts(
        &mut self,
        input: &Rows,
        routes: (&TopkIndices, &Rows),
        experts: &Experts<Self>,
        limit: f32,
        out: &mut Rows,
    ) {
        self.launch_experts(input, routes, experts, limit, out);
    }
}

impl MlaOps for Cuda {
    fn normalize_heads(&mut self, rows: &mut Rows, head_width: usize, eps: f32) {
        let heads = [rows.len * (rows.width / head_width), head_width];
        self.normalize(rows.start(), Address::default(), eps, rows.start(), heads);
    }

    fn attend_mla(&mut self, attention: &MlaInputs<'_, Self>, out: &mut Rows) {
        self.launch_mla(attention, out);
    }
}

impl IndexerOps for Cuda {
    fn subtract_mean(&mut self, rows: &mut Rows) {
        let grid = Grid::new([rows.len, 1, 1], rows.width / 4);
        self.queue.launch(Module::Pointwise, "centre", grid, &[rows, &rows.width]);
    }

    fn index_topk(&mut self, queries: &Rows, weights: &Rows, keys: Paged, out: &mut TopkIndices) {
        self.launch_indexer(queries, weights, keys, out);
    }
}

impl CompressorOps for Cuda {
    fn compress(
        &mut self,
        values: &Rows,
        gates: &Rows,
        bias: &Buffer,
        carry: Carry,
        out: &mut Rows,
    ) {
        let width = out.width;
        let sums = self.ring(carry.ring(width));
        let to = out.resize(values.len);
        self.queue.launch(
            Module::Cache,
            "compress",
            Grid::new([values.len, width.div_ceil(256), 1], width),
            &[
                &self.step.place,
                values,
                gates,
                bias,
                &sums,
                &carry.group_tokens,
                &carry.overlaps,
                &to,
                &width,
            ],
        );
    }
}

impl WindowOps for Cuda {
    fn store_window(&mut self, rows: &Rows, to: Window) {
        let format = arguments::RowFormat::from(to.row);
        let ring = self.ring(to.ring());
        let grid = Grid::new([rows.len, 1, 1], 32);
        self.queue.launch(
            Module::Cache,
            "store_window",
            grid,
            &[&self.step.place, rows, &format, &ring],
        );
    }
}

impl HyperConnectionOps for Cuda {
    fn hc_expand(&mut self, input: &Rows, out: &mut Rows) {
        let from = (input.start(), input.width);
        let to = (out.resize(input.len), out.width);
        self.copy_heads(from, 0, to, [input.len, out.width / input.width, input.width]);
    }

    fn hc_pre(
        &mut self,
        from: &Rows,
        connection: &HyperConnection<Self>,
        weights: &mut Rows,
        out: &mut Rows,
    ) {
        self.launch_hc_pre(from, connection, weights, out);
    }

    fn hc_post(&mut self, to: &mut Rows, weights: &Rows, update: &Rows) {
        self.launch_hc_post(to, weights, update);
    }
}

impl MtpOps for Cuda {
    fn preceding(&mut self, rows: &Rows, last: Window, out: &mut Rows) {
        let last = Slotted::new(self.cache_start(), last.place);
        let to = out.resize(self.step.rows);
        let grid = Grid::channels(out.len, out.width);
        let step = self.step.place;
        self.queue.launch(Module::Cache, "preceding", grid, &[&step, rows, &last, &to, &out.width]);
    }
}
