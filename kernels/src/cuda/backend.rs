//! The life cycle of a step on a GPU.

use std::{ops::Range, sync::Arc};

use super::{
    Bucket, Cuda,
    arguments::NOWHERE,
    gpu::Result,
    held::HeldState,
    memory::GpuMemory,
    rows::{Rows, TopkIndices, View},
};
use crate::{
    Backend, BackendError, Batch, CacheMemory, Device, Drafted, Draw, Edit, ModelPart, NotFinite,
    Profiling, Sampled, Timing, backend::stretches,
};

/// It is raised whenever a kernel's bits change.
const ORDER_OF_SUMS: u32 = 4;

impl Cuda {
    fn cache(&self) -> Result<&GpuMemory> {
        self.cache.as_deref().ok_or_else(|| BackendError::Cuda("there is no KV cache yet".into()))
    }
}

impl Backend for Cuda {
    const IS_ASYNCHRONOUS: bool = true;

    fn device(&self) -> Device {
        let gpu = &self.queue.stream.gpu;
        let compiler = &self.compiler.version;
        let operands = if self.queue.block_scaled { "block-scaled" } else { "bf16" };
        let target = format!("sm_{} {operands} nvrtc-{compiler}", gpu.architecture);
        Device {
            kind: "cuda",
            arithmetic: format!("cuda {target} sums-{ORDER_OF_SUMS}"),
            kernels: format!("{target} on {}", gpu.name),
        }
    }

    fn be_precise(&mut self) {
        self.queue.is_precise = !self.queue.block_scaled;
    }

    #[allow(unsafe_code)]
    unsafe fn allocate_cache(&mut self, bytes: usize) -> Result<Arc<dyn CacheMemory>> {
        self.new_cache(bytes)
    }

    fn edit(&mut self, edits: &[Edit]) -> Result<()> {
        let start = |edit| self.cache()?.start_edit(edit, &self.queue.stream);
        let started = edits.iter().try_for_each(start);
        self.queue.exchange.share(started)
    }

    fn expect_drafts(&mut self, logit_rows: usize) -> Result<()> {
        self.held = (logit_rows > 0).then(|| HeldState::new(&self.queue.stream, logit_rows));
        self.sampler.keep_tokens(logit_rows, &self.queue)
    }

    fn begin(&mut self, batch: &Batch) {
        // A third step would overwrite the inputs of the first.
        let made_way = if self.queue.can_begin() { Ok(()) } else { self.finish() };
        self.queue.begin_step();
        let bucket = self.bucket_of(batch);
        let loaded = made_way.and_then(|()| self.step.load(batch, bucket, &self.sampler));
        self.queue.note(loaded);
        self.queue.step = self.step.place;
        // A worker with drafts has one step in flight, whose tokens all come from the host.
        let may_take_sampled = bucket.is_some() && self.held.is_none();
        if !self.has_graph() && (may_take_sampled || batch.has_sampled_inputs()) {
            self.sampler.share_tokens(&mut self.queue);
        }
        if self.queue.timer.profiling == Profiling::Kernels {
            self.profiled_batch.copy_from(batch);
        }
    }

    fn has_graph(&self) -> bool {
        self.step.graph.is_some_and(|graph| self.queue.can_replay(graph))
    }

    fn launch(&mut self) -> Result<()> {
        if let Some(cache) = &self.cache {
            self.queue.note(cache.check());
        }
        match self.step.graph {
            Some(graph) if self.queue.can_replay(graph) => self.queue.replay(graph),
            graph => self.queue.issue(graph),
        }
    }

    fn draw(&mut self, logits: &Rows, draws: &[Draw]) -> Result<()> {
        let started = self.sampler.start(logits, draws, &mut self.queue);
        let committed = started.and_then(|()| self.commit_drafts());
        self.queue.exchange.share(committed)
    }

    fn end_step(&mut self) -> Result<()> {
        let marked = self.queue.mark_step();
        self.queue.exchange.share(marked)
    }

    fn wait_for_step(&mut self) -> Result<Vec<std::result::Result<Sampled, NotFinite>>> {
        self.queue.wait_for_step()?;
        Ok(self.sampler.take_outcomes())
    }

    fn drafted(&self, rows: usize) -> Vec<Drafted> {
        self.drafted.read(rows).into()
    }

    fn checksums(&mut self, ranges: &[Range<usize>]) -> Result<Vec<u32>> {
        let found = self.cache().and_then(|cache| cache.seal(ranges));
        self.queue.exchange.share(found)
    }

    fn weight_checksums(&mut self) -> Result<Vec<u32>> {
        let addresses = Vec::from_iter(self.queue.stream.weights().into_iter().flat_map(stretches));
        self.cache()?.checksums_at(&addresses)
    }

    fn write(&mut self, values: &[f32], rows: &mut Rows) -> Result<()> {
        self.finish()?;
        let given = values.len() / rows.width;
        let to = rows.resize(if given == self.step.tokens { self.step.rows } else { given });
        self.queue.stream.copy_in(&[(to.start, &to.encode(values))])
    }

    fn finish(&mut self) -> Result<()> {
        self.queue.finish()
    }

    fn capture(&mut self) -> Result<()> {
        let not_decode = || BackendError::Cuda("only a decode step can be a graph".into());
        self.queue.capture(self.step.graph.ok_or_else(not_decode)?)?;
        self.queue.wait()
    }

    fn profile(&mut self, profiling: Profiling) -> Vec<Timing> {
        self.queue.timer.reset(profiling)
    }

    fn read(&mut self, rows: &Rows) -> Result<Vec<f32>> {
        self.finish()?;
        let len = if rows.len == self.step.rows { self.step.tokens } else { rows.len };
        let rows = View { len, ..**rows };
        Ok(rows.decode(&self.queue.stream.download(rows.start, rows.bytes())?))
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
}

impl Cuda {
    /// Makes the cache. The host never reads it as a Rust value, so any thread may use the handle.
    pub fn new_cache(&mut self, bytes: usize) -> Result<Arc<dyn CacheMemory>> {
        self.cache = None;
        let memory = GpuMemory::new(bytes, &self.queue.stream.gpu, &self.compiler)?;
        Ok(self.cache.insert(Arc::new(memory)).clone())
    }

    /// A step is padded to a bucket if every row wants logits, as when a graph is captured, or if
    /// some row does, all need every layer and the bucket has a graph.
    fn bucket_of(&self, batch: &Batch) -> Option<Bucket> {
        let shape = batch.shape();
        // A block draft reads no page, so its work is the same at any context.
        let context = if batch.part == ModelPart::BlockDraft { 0 } else { shape.context };
        Bucket::of(shape.rows, context).filter(|&bucket| {
            let is_whole = shape.wants_logits && shape.tail_rows == shape.rows;
            shape.is_decode || is_whole && self.queue.has_graph((bucket, batch.part))
        })
    }
}
