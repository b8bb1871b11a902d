//! The operations of a [`Backend`], as tasks for the threads.

use std::sync::Arc;

use super::{
    Cpu, Picks, Rows, codec, compress, dense::Dense, experts, latent, matmul, matrix::Matrix,
    pointwise, sample, select, simd::vectorize, streams,
};
use crate::{
    Allocator, Backend, BackendError, Batch, CacheMemory, Carry, Device, Draw, Experts, HostMemory,
    Latent, Mixer, NotFinite, Paged, Profiling, Rope, Routing, Sampled, Timing, Weights, Window,
    Work,
};

/// Gives `$out` `$len` rows, and runs `$body` on each with the processor's vectors.
macro_rules! each_row {
    ($cpu:expr, $out:expr, $len:expr, |$number:pat_param, $row:ident| $body:expr) => {{
        let (isa, len, width) = ($cpu.isa, $len, $out.width());
        $cpu.threads
            .for_rows($out.resize(len), width, |$number, $row, _| vectorize!(isa, |_| $body));
    }};
}

impl Allocator for Cpu {
    type Matrix = Matrix;
    type Stack = Vec<Matrix>;
    type Exact = Matrix;
    type Vector = Box<[f32]>;
    type Rows = Rows;
    type Picks = Picks;

    fn matrix(&mut self, weights: &Weights<'_>) -> Result<Matrix, BackendError> {
        Matrix::pack(weights, &mut self.weights, &mut self.threads)
    }

    fn stack(&mut self, matrices: Vec<Matrix>) -> Result<Vec<Matrix>, BackendError> {
        Ok(matrices)
    }

    fn exact(&mut self, weights: &Weights<'_>) -> Result<Matrix, BackendError> {
        self.matrix(weights)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Box<[f32]>, BackendError> {
        Ok(values.into())
    }

    fn rows(&mut self, capacity: usize, width: usize) -> Result<Rows, BackendError> {
        Rows::new(capacity, width)
    }

    fn picks(&mut self, capacity: usize, width: usize) -> Result<Picks, BackendError> {
        Picks::new(capacity, width)
    }

    fn table(&mut self, ids: &[u32], width: usize) -> Result<Picks, BackendError> {
        Picks::of(ids, width)
    }
}

impl Backend for Cpu {
    fn device(&self) -> Device {
        Device { kind: "cpu", arithmetic: "cpu".into(), kernels: self.isa.name().into() }
    }

    fn allocate_cache(&mut self, bytes: usize) -> Result<Arc<dyn CacheMemory>, BackendError> {
        Ok(self.adopt(HostMemory::private(bytes)?))
    }

    fn begin(&mut self, batch: &Batch) {
        self.batch.copy_from(batch);
    }

    fn embed(&mut self, table: &Matrix, out: &mut Rows) {
        self.stopwatch.start("embed");
        let (isa, rows) = (self.isa, &self.batch.rows);
        self.threads.for_rows(out.resize(rows.len()), table.inputs, |row, out, _| {
            vectorize!(isa, |simd| table.read_output(simd, rows[row].token as usize, out));
        });
    }

    fn matmul(&mut self, input: &Rows, products: &mut [(&Matrix, &mut Rows)]) {
        self.stopwatch.start_work("matmul", || {
            Work::products(products.iter().map(|(matrix, _)| matrix.size()), input.len())
        });
        matmul::matmul(self.isa, &mut self.threads, &mut self.staging, input, products);
    }

    fn matmul_groups(&mut self, input: &Rows, groups: &Vec<Matrix>, out: &mut Rows) {
        self.stopwatch.start_work("matmul_groups", || {
            Work::products(groups.iter().map(Matrix::size), input.len())
        });
        matmul::matmul_groups(self.isa, &mut self.threads, &mut self.staging, input, groups, out);
    }

    fn split(&mut self, input: &Rows, heads: usize, parts: [&mut Rows; 2]) {
        self.stopwatch.start("split");
        assert_eq!(input.width(), parts[0].width() + parts[1].width());
        for (skipped, out) in [0, parts[0].width() / heads].into_iter().zip(parts) {
            each_row!(self, out, input.len(), |at, row| {
                pointwise::take_part(input.row(at), heads, skipped, row)
            });
        }
    }

    fn join(&mut self, parts: [&Rows; 2], heads: usize, out: &mut Rows) {
        self.stopwatch.start("join");
        each_row!(self, out, parts[0].len(), |at, row| {
            pointwise::join(parts.map(|part| part.row(at)), heads, row)
        });
    }

    fn repeat(&mut self, input: &Rows, out: &mut Rows) {
        self.stopwatch.start("repeat");
        each_row!(self, out, input.len(), |at, row| {
            row.chunks_mut(input.width()).for_each(|copy| copy.copy_from_slice(input.row(at)))
        });
    }

    fn add(&mut self, rows: &mut Rows, other: &Rows) {
        self.stopwatch.start("add");
        each_row!(self, rows, other.len(), |at, row| pointwise::add(row, other.row(at)));
    }

    fn sum_ranks(&mut self, rows: &mut Rows) {
        self.stopwatch.start("sum_ranks");
        self.exchange.sum(rows.resize(rows.len()));
    }

    fn add_bias(&mut self, rows: &mut Rows, bias: &Box<[f32]>) {
        self.stopwatch.start("add_bias");
        each_row!(self, rows, rows.len(), |_, row| pointwise::add(row, bias));
    }

    fn rms_norm(&mut self, input: &Rows, gain: &Box<[f32]>, eps: f32, out: &mut Rows) {
        self.stopwatch.start("rms_norm");
        each_row!(self, out, input.len(), |at, row| pointwise::rms_norm(
            input.row(at),
            gain,
            eps,
            row
        ));
    }

    fn normalize_heads(&mut self, rows: &mut Rows, head_width: usize, eps: f32) {
        self.stopwatch.start("normalize_heads");
        each_row!(self, rows, rows.len(), |_, row| pointwise::normalize_heads(
            row, head_width, eps
        ));
    }

    fn centre(&mut self, rows: &mut Rows) {
        self.stopwatch.start("centre");
        each_row!(self, rows, rows.len(), |_, row| pointwise::centre(row));
    }

    fn swiglu(&mut self, gate: &mut Rows, up: &Rows, limit: f32) {
        self.stopwatch.start("swiglu");
        each_row!(self, gate, up.len(), |at, row| pointwise::swiglu(row, up.row(at), limit));
    }

    fn angles(&mut self, frequencies: &Box<[f32]>, group_tokens: usize, out: &mut Rows) {
        self.stopwatch.start("angles");
        let rows = &self.batch.rows;
        each_row!(self, out, rows.len(), |at, row| {
            let position = rows[at].position / group_tokens * group_tokens;
            pointwise::angles(frequencies, position as f32, row)
        });
    }

    fn rope(&mut self, rows: &mut Rows, angles: &Rows, rope: Rope) {
        self.stopwatch.start("rope");
        each_row!(self, rows, rows.len(), |at, row| pointwise::rope(row, angles.row(at), rope));
    }

    fn read_streams(
        &mut self,
        from: &Rows,
        mixer: &Mixer<Self>,
        numbers: &mut Rows,
        out: &mut Rows,
    ) {
        self.matmul(from, &mut [(&mixer.projection, numbers)]);
        self.stopwatch.start("read_streams");
        let count = from.width() / out.width();
        each_row!(self, numbers, from.len(), |at, row| streams::weigh(
            from.row(at),
            count,
            mixer,
            row
        ));
        each_row!(self, out, from.len(), |at, row| streams::read(
            from.row(at),
            numbers.row(at),
            row
        ));
    }

    fn write_streams(&mut self, to: &mut Rows, weights: &Rows, update: &Rows) {
        self.stopwatch.start("write_streams");
        let (isa, width) = (self.isa, to.width());
        self.threads.for_rows(to.resize(update.len()), width, |at, row, scratch| {
            vectorize!(isa, |_| streams::write(row, weights.row(at), update.row(at), scratch));
        });
    }

    fn compress(
        &mut self,
        values: &Rows,
        gates: &Rows,
        bias: &Box<[f32]>,
        carry: Carry,
        out: &mut Rows,
    ) {
        self.stopwatch.start("compress");
        compress::compress(self, [values, gates], bias, carry, out);
    }

    fn store_window(&mut self, rows: &Rows, to: Window) {
        self.stopwatch.start("store_window");
        for span in &self.batch.spans {
            for at in span.rows.clone().rev().take(to.tokens) {
                let place = to.locate(span.slot, self.batch.rows[at].position);
                self.memory.write(place, |bytes| codec::encode(to.row, rows.row(at), bytes));
            }
        }
    }

    fn preceding(&mut self, rows: &Rows, last: Window, out: &mut Rows) {
        self.stopwatch.start("preceding");
        let (batch, memory) = (&self.batch, &self.memory);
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

    fn select(&mut self, queries: &Rows, weights: &Rows, keys: Paged, out: &mut Picks) {
        self.stopwatch.start_work("select", || {
            Work::cache(&self.batch, keys, usize::MAX, 2 * queries.width())
        });
        select::select(self, queries, weights, keys, out);
    }

    fn attend_latent(&mut self, attention: &Latent<'_, Self>, out: &mut Rows) {
        self.stopwatch.start_work("attend_latent", || {
            let flop = 2 * (attention.queries.width() + out.width());
            Work::latent(&self.batch, attention, attention.picks.map(Picks::width), flop)
        });
        latent::attend(self, attention, out);
    }

    fn route(&mut self, logits: &mut Rows, routing: &Routing<Self>, out: &mut Picks) {
        self.stopwatch.start("route");
        experts::route(self, logits, routing, out);
    }

    fn add_experts(
        &mut self,
        input: &Rows,
        routes: (&Picks, &Rows),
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

    fn store(&mut self, rows: &Rows, to: Paged) {
        self.stopwatch.start("store");
        assert_eq!(rows.width(), to.heads * to.row.width);
        let completes = |position: usize| (position + 1).is_multiple_of(to.tokens_per_entry);
        for (at, row) in self.batch.rows.iter().enumerate().filter(|(_, r)| completes(r.position)) {
            let (pages, entry) = (self.batch.pages(row.span), row.position / to.tokens_per_entry);
            for (head, values) in rows.row(at).chunks(to.row.width).enumerate() {
                let place = to.locate(pages, head, entry);
                self.memory.write(place, |bytes| codec::encode(to.row, values, bytes));
            }
        }
    }

    fn attend(&mut self, queries: &Rows, keys: Paged, values: Paged, out: &mut Rows) {
        self.stopwatch.start_work("attend", || Work::dense(&self.batch, keys, queries.width()));
        let dense = Dense { batch: &self.batch, memory: &self.memory, queries, keys, values };
        dense.run(self.isa, &mut self.threads, &mut self.runs, out);
    }

    fn select_outputs(&mut self, input: &Rows, out: &mut Rows) {
        self.stopwatch.start("select_outputs");
        let outputs = &self.batch.outputs;
        each_row!(self, out, outputs.len(), |at, row| row.copy_from_slice(input.row(outputs[at])));
    }

    fn write(&mut self, values: &[f32], rows: &mut Rows) -> Result<(), BackendError> {
        rows.resize(values.len() / rows.width()).copy_from_slice(values);
        Ok(())
    }

    fn finish(&mut self) -> Result<(), BackendError> {
        self.stopwatch.stop();
        self.exchange.check()
    }

    fn profile(&mut self, profiling: Profiling) -> Vec<Timing> {
        self.stopwatch.reset(profiling == Profiling::Kernels)
    }

    fn read(&mut self, rows: &Rows) -> Result<Vec<f32>, BackendError> {
        Ok(rows.values().into())
    }

    fn read_picks(&mut self, picks: &Picks) -> Result<Vec<Vec<u32>>, BackendError> {
        Ok((0..self.batch.rows.len()).map(|at| picks.list(at).unwrap_or_default().into()).collect())
    }

    fn sample(
        &mut self,
        logits: &Rows,
        draws: &[Draw],
    ) -> Result<Vec<Result<Sampled, NotFinite>>, BackendError> {
        self.finish()?;
        self.stopwatch.start("sample");
        let (isa, mut results) = (self.isa, vec![Err(NotFinite); draws.len()]);
        self.threads.for_each(&mut results, |at, result, scratch| {
            *result = vectorize!(isa, |_| sample::sample(logits.row(at), &draws[at], scratch));
        });
        self.stopwatch.stop();
        Ok(results)
    }
}
