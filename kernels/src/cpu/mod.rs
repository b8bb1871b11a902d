//! The CPU backend: f32 activations, packed weights, and the widest vectors the processor has.

mod block;
mod codec;
mod dense;
mod math;
mod matmul;
mod matrix;
mod pointwise;
mod rows;
mod sample;
mod scratch;
mod simd;
#[cfg(test)]
mod tests;
mod threads;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::{ops::Range, sync::Arc};

use self::{
    dense::Dense,
    matrix::Matrix,
    rows::Rows,
    scratch::Scratch,
    simd::{Isa, vectorize},
    threads::Threads,
};
use crate::{
    Backend, BackendError, Batch, CacheMemory, Device, Draw, HostMemory, NotFinite, Paged, Rope,
    Sampled, Weights,
};

pub struct Cpu {
    isa: Isa,
    threads: Threads,
    batch: Batch,
    memory: Arc<HostMemory>,
    staging: Scratch,
    runs: Vec<Range<usize>>,
}

impl Cpu {
    pub fn new(threads: usize) -> Result<Self, BackendError> {
        Ok(Self {
            isa: Isa::available().next().unwrap_or(Isa::Portable),
            threads: Threads::new(threads)?,
            batch: Batch::default(),
            memory: Arc::new(HostMemory::private(0)?),
            staging: Scratch::default(),
            runs: Vec::new(),
        })
    }
}

/// Gives `$out` `$len` rows, and runs `$body` on each with the processor's vectors.
macro_rules! each_row {
    ($cpu:expr, $out:expr, $len:expr, |$number:pat_param, $row:ident| $body:expr) => {{
        let (isa, len, width) = ($cpu.isa, $len, $out.width());
        $cpu.threads
            .for_rows($out.resize(len), width, |$number, $row, _| vectorize!(isa, |_| $body));
    }};
}

impl Backend for Cpu {
    type Matrix = Matrix;
    type Vector = Box<[f32]>;
    type Rows = Rows;

    fn device(&self) -> Device {
        Device { kind: "cpu", kernels: self.isa.name() }
    }

    fn matrix(&mut self, weights: &Weights<'_>) -> Result<Matrix, BackendError> {
        Matrix::pack(weights, &mut self.threads)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Box<[f32]>, BackendError> {
        Ok(values.into())
    }

    fn rows(&mut self, capacity: usize, width: usize) -> Result<Rows, BackendError> {
        Rows::new(capacity, width)
    }

    fn adopt(&mut self, memory: HostMemory) -> Arc<dyn CacheMemory> {
        self.memory = Arc::new(memory);
        self.memory.clone()
    }

    fn begin(&mut self, batch: &Batch) {
        self.batch.copy_from(batch);
    }

    fn embed(&mut self, table: &Matrix, out: &mut Rows) {
        let (isa, rows) = (self.isa, &self.batch.rows);
        self.threads.for_rows(out.resize(rows.len()), table.inputs, |row, out, _| {
            vectorize!(isa, |simd| table.read_output(simd, rows[row].token as usize, out));
        });
    }

    fn matmul(&mut self, input: &Rows, products: &mut [(&Matrix, &mut Rows)]) {
        matmul::matmul(self.isa, &mut self.threads, &mut self.staging, input, products);
    }

    fn add(&mut self, rows: &mut Rows, other: &Rows) {
        each_row!(self, rows, other.len(), |at, row| pointwise::add(row, other.row(at)));
    }

    fn add_bias(&mut self, rows: &mut Rows, bias: &Box<[f32]>) {
        each_row!(self, rows, rows.len(), |_, row| pointwise::add(row, bias));
    }

    fn rms_norm(&mut self, input: &Rows, gain: &Box<[f32]>, eps: f32, out: &mut Rows) {
        each_row!(self, out, input.len(), |at, row| pointwise::rms_norm(
            input.row(at),
            gain,
            eps,
            row
        ));
    }

    fn swiglu(&mut self, gate: &mut Rows, up: &Rows) {
        each_row!(self, gate, up.len(), |at, row| pointwise::swiglu(row, up.row(at)));
    }

    fn angles(&mut self, frequencies: &Box<[f32]>, out: &mut Rows) {
        let rows = &self.batch.rows;
        each_row!(self, out, rows.len(), |at, row| {
            pointwise::angles(frequencies, rows[at].position as f32, row)
        });
    }

    fn rope(&mut self, rows: &mut Rows, angles: &Rows, rope: Rope) {
        each_row!(self, rows, rows.len(), |at, row| pointwise::rope(row, angles.row(at), rope));
    }

    fn store(&mut self, rows: &Rows, to: Paged) {
        assert_eq!(rows.width(), to.heads * to.row.width);
        for (at, row) in self.batch.rows.iter().enumerate() {
            let (pages, entry) = (self.batch.pages(row.span), row.position / to.tokens_per_entry);
            for (head, values) in rows.row(at).chunks(to.row.width).enumerate() {
                let place = to.locate(pages, head, entry);
                self.memory.write(place, |bytes| codec::encode(to.row, values, bytes));
            }
        }
    }

    fn attend(&mut self, queries: &Rows, keys: Paged, values: Paged, out: &mut Rows) {
        let dense = Dense { batch: &self.batch, memory: &self.memory, queries, keys, values };
        dense.run(self.isa, &mut self.threads, &mut self.runs, out);
    }

    fn select_outputs(&mut self, input: &Rows, out: &mut Rows) {
        let outputs = &self.batch.outputs;
        each_row!(self, out, outputs.len(), |at, row| row.copy_from_slice(input.row(outputs[at])));
    }

    fn sample(
        &mut self,
        logits: &Rows,
        draws: &[Draw],
    ) -> Result<Vec<Result<Sampled, NotFinite>>, BackendError> {
        let (isa, mut results) = (self.isa, vec![Err(NotFinite); draws.len()]);
        self.threads.for_each(&mut results, |at, result, scratch| {
            *result = vectorize!(isa, |_| sample::sample(logits.row(at), &draws[at], scratch));
        });
        Ok(results)
    }
}
