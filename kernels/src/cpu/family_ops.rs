//! The operations that only some model families need, as tasks for the threads.

use super::{
    Cpu, Rows, TopkIndices, Vector, codec, compress, experts, hyper_connections, indexer, mla,
    ops::each_row, pointwise, simd::vectorize,
};
use crate::{
    Carry, CompressorOps, Experts, HyperConnection, HyperConnectionOps, IndexerOps, MlaInputs,
    MlaOps, MoeOps, MtpOps, Ops, Paged, Routing, Window, WindowOps, Work,
};

impl MoeOps for Cpu {
    fn zero(&mut self, like: &Rows, out: &mut Rows) {
        self.stopwatch.start("zero");
        out.resize(like.len()).fill(0.0);
    }

    fn route(&mut self, logits: &mut Rows, routing: &Routing<Self>, out: &mut TopkIndices) {
        self.stopwatch.start("route");
        experts::route(self, logits, routing, out);
    }

    fn add_experts(
        &mut self,
        input: &Rows,
        routes: (&TopkIndices, &Rows),
        experts: &Experts<Self>,
        limit: f32,
        out: &mut Rows,
    ) {
        self.stopwatch.start_work("add_experts", || {
            let matrices = [&experts.gate, &experts.up, &experts.down].map(|stack| stack[0].size());
            Work::experts(
                matrices,
                [experts.up.len(), routes.1.width()],
                [input.len(), routes.0.width()],
            )
        });
        experts::add(self, input, routes, experts, limit, out);
    }
}

impl MlaOps for Cpu {
    fn normalize_heads(&mut self, rows: &mut Rows, head_width: usize, eps: f32) {
        self.stopwatch.start("normalize_heads");
        each_row!(self, rows, rows.len(), |_, row| pointwise::normalize_heads(
            row, head_width, eps
        ));
    }

    fn attend_mla(&mut self, attention: &MlaInputs<'_, Self>, out: &mut Rows) {
        self.stopwatch.start_work("attend_latent", || {
            let flop = 2 * (attention.queries.width() + out.width());
            Work::mla(&self.batch, attention, attention.topk.map(TopkIndices::width), flop)
        });
        mla::attend(self, attention, out);
    }
}

impl IndexerOps for Cpu {
    fn subtract_mean(&mut self, rows: &mut Rows) {
        self.stopwatch.start("centre");
        each_row!(self, rows, rows.len(), |_, row| pointwise::subtract_mean(row));
    }

    fn index_topk(&mut self, queries: &Rows, weights: &Rows, keys: Paged, out: &mut TopkIndices) {
        self.stopwatch.start_work("select", || {
            Work::cache(&self.batch, keys, usize::MAX, 2 * queries.width())
        });
        indexer::index_topk(self, queries, weights, keys, out);
    }
}

impl CompressorOps for Cpu {
    fn compress(
        &mut self,
        values: &Rows,
        gates: &Rows,
        bias: &Vector,
        carry: Carry,
        out: &mut Rows,
    ) {
        self.stopwatch.start("compress");
        compress::compress(self, [values, gates], bias, carry, out);
    }
}

impl WindowOps for Cpu {
    fn store_window(&mut self, rows: &Rows, to: Window) {
        self.stopwatch.start("store_window");
        let mut held = self.held.hold(to.ring(), self.batch.draft_rows).chunks_mut(to.row.bytes());
        for span in &self.batch.spans {
            for at in (span.rows.start..span.draft.rows.start).rev().take(to.tokens) {
                let place = to.locate(span.slot, self.batch.rows[at].position);
                self.memory.write(place, |bytes| codec::encode(to.row, rows.row(at), bytes));
            }
            for (at, bytes) in span.draft.rows.clone().zip(&mut held) {
                codec::encode(to.row, rows.row(at), bytes);
            }
        }
    }
}

impl HyperConnectionOps for Cpu {
    fn hc_expand(&mut self, input: &Rows, out: &mut Rows) {
        self.stopwatch.start("repeat");
        each_row!(self, out, input.len(), |at, row| {
            row.chunks_mut(input.width()).for_each(|copy| copy.copy_from_slice(input.row(at)))
        });
    }

    fn hc_pre(
        &mut self,
        from: &Rows,
        connection: &HyperConnection<Self>,
        weights: &mut Rows,
        out: &mut Rows,
    ) {
        self.matmul(from, &mut [(&connection.projection, weights)]);
        self.stopwatch.start("read_streams");
        let count = from.width() / out.width();
        each_row!(self, weights, from.len(), |at, row| hyper_connections::compute_weights(
            from.row(at),
            count,
            connection,
            row
        ));
        each_row!(self, out, from.len(), |at, row| hyper_connections::mix_input(
            from.row(at),
            weights.row(at),
            row
        ));
    }

    fn hc_post(&mut self, to: &mut Rows, weights: &Rows, update: &Rows) {
        self.stopwatch.start("write_streams");
        let isa = self.isa;
        let width = to.width();
        self.threads.for_rows(to.resize(update.len()), width, |at, row, scratch| {
            vectorize!(isa, |_| hyper_connections::add_output(
                row,
                weights.row(at),
                update.row(at),
                scratch
            ));
        });
    }
}

impl MtpOps for Cpu {
    fn preceding(&mut self, rows: &Rows, last: Window, out: &mut Rows) {
        self.stopwatch.start("preceding");
        let batch = &self.batch;
        let memory = &self.memory;
        each_row!(self, out, batch.rows.len(), |at, row| {
            let span = &batch.spans[batch.rows[at].span];
            match (batch.rows[at].position, at == span.rows.start) {
                (0, _) => row.fill(0.0),
                (_, true) => {
                    codec::decode(last.row, memory.read(last.locate(span.slot, 0)), 0, row)
                }
                (_, false) => row.copy_from_slice(rows.row(at - 1)),
            }
        });
    }
}
