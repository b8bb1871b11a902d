//! The life cycle of a step on the CPU.

use std::sync::Arc;

use super::{Cpu, Rows, TopkIndices, sample, simd::vectorize};
use crate::{
    Backend, BackendError, Batch, CacheMemory, Device, Draw, HostMemory, NotFinite, Profiling,
    Sampled, Timing,
};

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

    fn read_topk_indices(&mut self, topk: &TopkIndices) -> Result<Vec<Vec<u32>>, BackendError> {
        Ok((0..self.batch.rows.len()).map(|at| topk.list(at).unwrap_or_default().into()).collect())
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
