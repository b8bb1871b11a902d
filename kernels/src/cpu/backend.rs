//! The life cycle of a step on the CPU.

use std::{ops::Range, sync::Arc};

use super::{Cpu, Rows, TopkIndices, sample, simd::vectorize};
use crate::{
    Backend, BackendError, Batch, CacheMemory, Device, Drafted, Draw, Edit, HostMemory, NotFinite,
    Profiling, Sampled, Timing,
};

impl Backend for Cpu {
    const IS_ASYNCHRONOUS: bool = false;

    fn device(&self) -> Device {
        Device { kind: "cpu", arithmetic: "cpu".into(), kernels: self.isa.name().into() }
    }

    #[allow(unsafe_code)]
    unsafe fn allocate_cache(
        &mut self,
        bytes: usize,
    ) -> Result<Arc<dyn CacheMemory>, BackendError> {
        Ok(self.share(HostMemory::private(bytes)?))
    }

    fn edit(&mut self, edits: &[Edit]) -> Result<(), BackendError> {
        edits.iter().for_each(|edit| self.memory.apply(edit));
        Ok(())
    }

    fn begin(&mut self, batch: &Batch) {
        assert!(!batch.has_sampled_inputs(), "a CPU runs one step at a time");
        self.batch.copy_from(batch);
        self.held.clear();
        self.exchange.gathered_tokens.clear();
    }

    /// Each operation has already run.
    fn launch(&mut self) -> Result<(), BackendError> {
        self.finish()
    }

    fn draw(&mut self, logits: &Rows, draws: &[Draw]) -> Result<(), BackendError> {
        self.stopwatch.start("sample");
        let isa = self.isa;
        self.drawn = vec![Err(NotFinite); draws.len()];
        self.threads.for_each(&mut self.drawn, |at, result, scratch| {
            *result = vectorize!(isa, |_| sample::sample(logits.row(at), &draws[at], scratch));
        });
        self.commit_drafts();
        Ok(())
    }

    fn end_step(&mut self) -> Result<(), BackendError> {
        self.finish()
    }

    fn wait_for_step(&mut self) -> Result<Vec<Result<Sampled, NotFinite>>, BackendError> {
        Ok(std::mem::take(&mut self.drawn))
    }

    fn drafted(&self, rows: usize) -> Vec<Drafted> {
        self.drafted.iter().copied().take(rows).collect()
    }

    fn checksums(&mut self, ranges: &[Range<usize>]) -> Result<Vec<u32>, BackendError> {
        Ok(self.memory.checksums_unlocked(ranges))
    }

    fn weight_checksums(&mut self) -> Result<Vec<u32>, BackendError> {
        Ok(self.weights.checksums())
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
}
