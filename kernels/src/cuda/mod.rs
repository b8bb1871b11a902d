//! The CUDA backend. Its kernels are in `cuda/`, beside `src/`.
//!
//! Small operations are [passes](passes) over rows, and products are [jobs](jobs). Both are
//! [held back](pending), so that neighbours share a launch.

mod allocator;
mod arguments;
mod attention;
mod backend;
mod block_draft;
mod bucket;
mod ceilings;
mod collectives;
#[cfg(test)]
mod compiled;
mod compiler;
mod engram;
mod event;
mod exchange;
mod experts;
mod family_ops;
mod gpu;
mod gpus;
mod graph;
mod group;
mod held;
mod hyper_connections;
mod indexer;
mod jobs;
mod kernel;
mod machine_code;
mod matrix;
mod memory;
mod module;
mod nccl;
mod ops;
mod packing;
mod passes;
mod pending;
mod pinned;
mod products;
mod queue;
mod record;
mod rows;
mod sample;
mod step;
mod stream;
mod survey;
#[cfg(test)]
mod tests;
mod timer;
mod workspace;

use std::{sync::Arc, thread};

use self::{
    arguments::Address,
    compiler::Compiler,
    exchange::{Exchange, Transfer},
    gpu::{Gpu, Result},
    group::GroupRank,
    held::HeldState,
    memory::GpuMemory,
    pinned::Pinned,
    queue::Queue,
    sample::Sampler,
    step::Step,
    workspace::Readback,
};
pub use self::{
    bucket::Bucket, gpu::count_gpus, gpus::Gpus, machine_code::compile_products, survey::Footprint,
};
use crate::{BackendError, Batch, HostMemory, Parallelism, Peak, Split};

/// The first gather is large enough for NCCL to set up what large ones use.
const FIRST_GATHER_BYTES: usize = 256 << 10;

pub struct Cuda {
    /// It comes first, so that it has been waited for when the rest is dropped.
    queue: Queue,
    compiler: Arc<Compiler>,
    step: Step,
    sampler: Sampler,
    /// If steps may have drafts.
    held: Option<HeldState>,
    drafted: Readback,
    cache: Option<Arc<GpuMemory>>,
    staging: Option<Pinned>,
    packing_threads: usize,
    /// The step's batch, while kernels are being timed.
    profiled_batch: Batch,
}

impl Cuda {
    /// A backend on each GPU. They work together, and have already exchanged some bytes.
    pub fn ranks(gpus: &Gpus, split: Split) -> Result<Vec<Self>> {
        let opened = gpus.open()?;
        let compiler = Arc::new(Compiler::new(opened[0].architecture, gpus.kernel_cache.clone())?);
        compiler.check_driver(gpu::driver_version()?)?;
        if let [gpu] = &opened[..] {
            let alone = Exchange::looped_back(Parallelism::ONE_RANK);
            return Ok(vec![Self::new(gpu.clone(), compiler, alone, gpus)?]);
        }
        let ordinals = opened.iter().map(|gpu| gpu.ordinal).collect();
        let group = GroupRank::among(ordinals, gpus.gather_deadline)?;
        let rank = |(gpu, own)| Self::new(gpu, compiler.clone(), Exchange::among(own, split), gpus);
        let mut ranks = opened.into_iter().zip(group).map(rank).collect::<Result<Vec<_>>>()?;
        Self::on_each(&mut ranks, |_, cuda| cuda.first_gather())?;
        Ok(ranks)
    }

    fn new(gpu: Arc<Gpu>, compiler: Arc<Compiler>, with: Exchange, gpus: &Gpus) -> Result<Self> {
        let queue = Queue::new(gpu, compiler.clone(), with, gpus.block_scaled)?;
        let cores = thread::available_parallelism().map_or(1, usize::from);
        Ok(Self {
            compiler,
            step: Step::new(&queue.stream),
            sampler: Sampler::new(&queue.stream),
            held: None,
            drafted: Readback::new(&queue.stream),
            queue,
            cache: None,
            staging: None,
            packing_threads: cores.div_ceil(gpus.ordinals.len()),
            profiled_batch: Batch::default(),
        })
    }

    /// Runs `work` on every rank at once. If it fails on one, the others' gathers end too.
    pub(crate) fn on_each(
        ranks: &mut [Self],
        work: impl Fn(usize, &mut Self) -> Result<()> + Sync,
    ) -> Result<()> {
        let run = |rank: usize, cuda: &mut Self| {
            let result = work(rank, cuda);
            cuda.queue.exchange.share(result)
        };
        thread::scope(|scope| {
            let start = |(rank, cuda)| scope.spawn(move || run(rank, cuda));
            let threads = Vec::from_iter(ranks.iter_mut().enumerate().map(start));
            threads
                .into_iter()
                .try_for_each(|own| own.join().unwrap_or(Err(BackendError::RankLost)))
        })
    }

    /// NCCL connects the GPUs and takes its memory only now, and here a bad link first shows.
    fn first_gather(&mut self) -> Result<()> {
        let ranks = self.queue.exchange.ranks();
        let bytes = FIRST_GATHER_BYTES;
        let [from, to] = self.queue.scratch([ranks * bytes; 2]);
        self.queue.transfer(Transfer::Gather { from, to, bytes });
        self.queue.transfer(Transfer::Scatter { from, to, bytes });
        self.meet()?;
        self.queue.finish()
    }

    /// Makes a lone rank do the work of the first of `all`, with copies of its own part of each sum in
    /// place of theirs. Its results are then good only for timing.
    pub fn loop_back(&mut self, all: Parallelism) {
        self.queue.exchange = Exchange::looped_back(all);
    }

    /// Lets every GPU copy to and from `memory` directly, for as long as this backend lives.
    pub fn pin(&mut self, memory: Arc<HostMemory>) -> Result<()> {
        self.staging = Some(Pinned::new(memory, self.queue.stream.gpu.clone())?);
        Ok(())
    }

    /// Keeps the tokens of up to `draws` draws on every rank, so that the next step can take them
    /// as inputs. It must come before any graph is captured.
    pub fn keep_sampled_tokens(&mut self, draws: usize) -> Result<()> {
        self.sampler.keep_tokens(draws, &self.queue)
    }

    pub fn free_bytes(&self) -> Result<usize> {
        self.queue.stream.wait()?;
        self.queue.stream.gpu.free_bytes()
    }

    pub fn peak(&self) -> Option<Peak> {
        self.queue.stream.gpu.peak()
    }

    /// Waits for all ranks, so that none is allocating while another's transfer waits for it.
    pub(crate) fn meet(&mut self) -> Result<()> {
        self.queue.flush();
        self.queue.exchange.with_peers(GroupRank::meet)
    }

    pub(crate) fn layout(&self) -> Split {
        self.queue.exchange.split
    }

    pub(crate) fn is_precise(&self) -> bool {
        self.queue.is_precise
    }

    pub(crate) fn is_block_scaled(&self) -> bool {
        self.queue.block_scaled
    }

    /// Cuts work as for a GPU of that size, or of its own. No bit depends on it.
    pub(crate) fn pretend_multiprocessors(&mut self, count: Option<usize>) {
        self.queue.flush();
        self.queue.multiprocessors = count.unwrap_or(self.queue.stream.gpu.multiprocessors);
    }

    fn cache_start(&self) -> Address {
        self.cache.as_ref().map(|cache| cache.start).unwrap_or_default()
    }
}
