//! The operations that every backend has, as tasks for the threads.

use super::{
    Cpu, Rows, Vector, codec, gqa::Gqa, matmul, matrix::Matrix, pointwise, simd::vectorize,
};
use crate::{Ops, Paged, Rope, Work};

/// Gives `$out` `$len` rows, and runs `$body` on each with the processor's vectors.
macro_rules! each_row {
    ($cpu:expr, $out:expr, $len:expr, |$number:pat_param, $row:ident| $body:expr) => {{
        let isa = $cpu.isa;
        let len = $len;
        let width = $out.width();
        $cpu.threads
            .for_rows($out.resize(len), width, |$number, $row, _| vectorize!(isa, |_| $body));
    }};
}
pub(super) use each_row;

impl Ops for Cpu {
    fn embed(&mut self, table: &Matrix, out: &mut Rows) {
        self.stopwatch.start("embed");
        let isa = self.isa;
        let rows = &self.batch.rows;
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

    fn add(&mut self, rows: &mut Rows, other: &Rows) {
        self.stopwatch.start("add");
        each_row!(self, rows, other.len(), |at, row| pointwise::add(row, other.row(at)));
    }

    fn add_bias(&mut self, rows: &mut Rows, bias: &Vector) {
        self.stopwatch.start("add_bias");
        each_row!(self, rows, rows.len(), |_, row| pointwise::add(&mut row[..bias.len()], bias));
    }

    fn rms_norm(&mut self, input: &Rows, gain: &Vector, eps: f32, out: &mut Rows) {
        self.stopwatch.start("rms_norm");
        each_row!(self, out, input.len(), |at, row| pointwise::rms_norm(
            input.row(at),
            gain,
            eps,
            row
        ));
    }

    fn swiglu(&mut self, gate: &mut Rows, up: &mut Rows, limit: f32) {
        self.stopwatch.start("swiglu");
        each_row!(self, gate, up.len(), |at, row| pointwise::swiglu(row, up.row(at), limit));
    }

    fn rope_angles(&mut self, frequencies: &Vector, group_tokens: usize, out: &mut Rows) {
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

    fn store(&mut self, rows: &Rows, to: Paged) {
        self.stopwatch.start("store");
        assert_eq!(rows.width(), to.heads * to.row.width);
        let completes = |position: usize| (position + 1).is_multiple_of(to.tokens_per_entry);
        for (at, row) in self.batch.rows.iter().enumerate().filter(|(_, r)| completes(r.position)) {
            let pages = self.batch.pages(row.span);
            let entry = row.position / to.tokens_per_entry;
            for (head, values) in rows.row(at).chunks(to.row.width).enumerate() {
                let place = to.locate(pages, head, entry);
                self.memory.write(place, |bytes| codec::encode(to.row, values, bytes));
            }
        }
    }

    fn attend_gqa(&mut self, queries: &Rows, keys: Paged, values: Paged, out: &mut Rows) {
        self.stopwatch.start_work("attend", || Work::gqa(&self.batch, keys, queries.width()));
        let gqa = Gqa { batch: &self.batch, memory: &self.memory, queries, keys, values };
        gqa.run(self.isa, &mut self.threads, &mut self.runs, out);
    }

    fn select_outputs(&mut self, input: &Rows, out: &mut Rows) {
        self.stopwatch.start("select_outputs");
        let outputs = &self.batch.outputs;
        each_row!(self, out, outputs.len(), |at, row| row.copy_from_slice(input.row(outputs[at])));
    }
}
