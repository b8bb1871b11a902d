//! The life cycle of a step on a GPU.

use std::sync::Arc;

use super::{
    Cuda,
    arguments::NOWHERE,
    card::Result,
    memory::CardMemory,
    step::{Rows, TopkIndices},
};
use crate::{
    Backend, BackendError, Batch, CacheMemory, Device, Draw, NotFinite, Profiling, Sampled, Timing,
};

impl Backend for Cuda {
    fn device(&self) -> Device {
        let (card, compiler) = (&self.queue.stream.card, &self.compiler.version);
        let operands = if self.block_scaled { "block-scaled" } else { "bf16" };
        let target = format!("sm_{} {operands} nvrtc-{compiler}", card.architecture);
        Device {
            kind: "cuda",
            arithmetic: format!("cuda {target}"),
            kernels: format!("{target} on {}", card.name),
        }
    }

    fn allocate_cache(&mut self, bytes: usize) -> Result<Arc<dyn CacheMemory>> {
        self.cache = None;
        let memory = CardMemory::new(bytes, &self.queue.stream.card, &self.compiler)?;
        Ok(self.cache.insert(Arc::new(memory)).clone())
    }

    fn begin(&mut self, batch: &Batch) {
        // The last batch is about to be overwritten.
        let finished = if self.queue.is_idle() { Ok(()) } else { self.finish() };
        let begun = finished.and_then(|()| self.step.load(batch));
        self.queue.note(begun);
        self.queue.expect_wait();
        if self.queue.timer.profiling == Profiling::Kernels {
            self.profiled_batch.copy_from(batch);
        }
    }

    fn write(&mut self, values: &[f32], rows: &mut Rows) -> Result<()> {
        self.finish()?;
        let given = values.len() / rows.width;
        let to = rows.resize(if given == self.step.tokens { self.step.rows } else { given });
        self.queue.stream.copy_in(&[(to, bytemuck::cast_slice(values))])
    }

    fn finish(&mut self) -> Result<()> {
        self.issue().and_then(|()| self.queue.wait())
    }

    fn capture(&mut self) -> Result<()> {
        let not_decode = || BackendError::Cuda("only a decode step can be a graph".into());
        self.queue.capture(self.step.bucket.ok_or_else(not_decode)?)?;
        self.queue.wait()
    }

    fn profile(&mut self, profiling: Profiling) -> Vec<Timing> {
        self.queue.timer.reset(profiling)
    }

    fn read(&mut self, rows: &Rows) -> Result<Vec<f32>> {
        self.finish()?;
        let len = if rows.len == self.step.rows { self.step.tokens } else { rows.len };
        self.queue.stream.download(rows.start(), len * rows.width)
    }

    fn read_topk_indices(&mut self, topk: &TopkIndices) -> Result<Vec<Vec<u32>>> {
        self.finish()?;
        let lists = self
            .queue
            .stream
            .download::<u32>(topk.memory.start, self.step.tokens * (topk.width + 1))?;
        let ids = |list: &[u32]| {
            list[1..]
                .iter()
                .copied()
                .take(if list[0] == NOWHERE { 0 } else { list[0] as usize })
                .collect()
        };
        Ok(lists.chunks(topk.width + 1).map(ids).collect())
    }

    fn sample(
        &mut self,
        logits: &Rows,
        draws: &[Draw],
    ) -> Result<Vec<std::result::Result<Sampled, NotFinite>>> {
        if draws.is_empty() {
            return self.finish().map(|()| Vec::new());
        }
        self.issue()?;
        let drawn = self.draw(logits, draws);
        self.queue.exchange.share(drawn)
    }
}
