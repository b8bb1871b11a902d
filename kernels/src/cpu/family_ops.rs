//! The operations that only some model families need, as tasks for the threads.

use super::{
    Cpu, Rows, TopkIndices, codec, compress, experts, hyper_connections, indexer, mla,
    ops::each_row, pointwise, simd::vectorize,
};
use crate::{
    Candidates, CompressorOps, Experts, HyperConnection, HyperConnectionOps, IndexerOps, MlaInputs,
    MlaOps, MoeOps, MtpOps, Ops, Paged, Pooling, Rope, Routing, TailOps, Window, WindowOps, Work,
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
    fn attend_mla(&mut self, queries: &mut Rows, attention: &MlaInputs<'_, Self>, out: &mut Rows) {
        if let Some(eps) = attention.query_eps {
            self.stopwatch.start("normalize_heads");
            let width = queries.width() / attention.heads;
            each_row!(self, queries, queries.len(), |_, row| pointwise::normalize_heads(
                row, width, eps
            ));
        }
        if let Some((angles, rope)) = attention.rotation {
            self.rope(queries, angles, rope);
        }
        self.stopwatch.start_work("attend_latent", || {
            let flop = 2 * (queries.width() + out.width());
            Work::mla(&self.batch, attention, attention.topk.map(TopkIndices::width), flop)
        });
        mla::attend(self, queries, attention, out);
        if let Some((angles, rope)) = attention.rotation {
            self.rope(out, angles, Rope { inverse: true, ..rope });
        }
    }
}

impl IndexerOps for Cpu {
    fn subtract_mean(&mut self, rows: &mut Rows) {
        self.stopwatch.start("centre");
        each_row!(self, rows, rows.len(), |_, row| pointwise::subtract_mean(row));
    }

    fn index_topk(
        &mut self,
        queries: &mut Rows,
        (angles, rope): (&Rows, Rope),
        weights: &Rows,
        keys: Paged,
        candidates: Candidates<'_, Self>,
        out: &mut TopkIndices,
    ) {
        self.rope(queries, angles, rope);
        self.stopwatch.start_work("select", || {
            Work::cache(&self.batch, keys, usize::MAX, 2 * queries.width())
        });
        indexer::index_topk(self, queries, weights, keys, candidates, out);
    }
}

impl CompressorOps for Cpu {
    fn compress(&mut self, pooling: &Pooling<'_, Self>, out: &mut Rows) {
        self.stopwatch.start("compress");
        compress::compress(self, [pooling.values, pooling.gates], pooling.bias, pooling.carry, out);
    }

    /// `compress` walks each sequence in one task, so it has stored the carry on its way.
    fn store_carry(&mut self, _: &Pooling<'_, Self>) {}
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
        earlier: Option<&Rows>,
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
        self.hc_mix(from, earlier.unwrap_or(weights), out);
    }

    fn hc_mix(&mut self, from: &Rows, weights: &Rows, out: &mut Rows) {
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

impl TailOps for Cpu {
    fn keep_tail(&mut self, live: &mut [&mut Rows]) {
        self.batch.keep_tail();
        self.exchange.gathered_tokens.clear();
        for rows in live {
            rows.resize(self.batch.rows.len());
        }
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
