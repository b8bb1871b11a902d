//! The CPU backend: f32 activations, packed weights, and the widest vectors the processor has.

mod allocator;
mod arena;
mod backend;
mod block;
mod block_draft;
mod codec;
mod compress;
mod engram;
mod exchange;
mod experts;
mod family_ops;
mod formats;
mod gqa;
mod held;
mod hyper_connections;
mod indexer;
mod math;
mod matmul;
mod matrix;
mod mla;
mod ops;
mod pointwise;
mod rows;
mod sample;
mod scratch;
mod simd;
mod stopwatch;
#[cfg(test)]
mod tests;
mod threads;
mod topk;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::{ops::Range, sync::Arc, time::Instant};

use self::{
    arena::{Arena, Vector},
    exchange::Exchange,
    held::HeldState,
    rows::Rows,
    scratch::Scratch,
    simd::Isa,
    stopwatch::Stopwatch,
    threads::Threads,
    topk::TopkIndices,
};
use crate::{
    BackendError, Batch, CacheMemory, Ceilings, Drafted, HostMemory, NotFinite, Sampled, Split,
};

pub struct Cpu {
    isa: Isa,
    threads: Threads,
    weights: Arena,
    batch: Batch,
    memory: Arc<HostMemory>,
    staging: Scratch,
    runs: Vec<Range<usize>>,
    exchange: Exchange,
    stopwatch: Stopwatch,
    /// The tokens of the step that has ended, until they are asked for.
    drawn: Vec<Result<Sampled, NotFinite>>,
    drafted: Vec<Drafted>,
    held: HeldState,
}

impl Cpu {
    pub fn new(threads: usize) -> Result<Self, BackendError> {
        Ok(Self {
            isa: Isa::available().next().unwrap_or(Isa::Portable),
            threads: Threads::new(threads)?,
            weights: Arena::default(),
            batch: Batch::default(),
            memory: Arc::new(HostMemory::private(0)?),
            staging: Scratch::default(),
            runs: Vec::new(),
            exchange: Exchange::default(),
            stopwatch: Stopwatch::default(),
            drawn: Vec::new(),
            drafted: Vec::new(),
            held: HeldState::default(),
        })
    }

    /// Backends that work together, and share `threads` between them.
    pub fn ranks(count: usize, split: Split, threads: usize) -> Result<Vec<Self>, BackendError> {
        let rank = |exchange| Ok(Self { exchange, ..Self::new((threads / count).max(1))? });
        Exchange::among(count, split).into_iter().map(rank).collect()
    }

    /// Uses none of the processor's own vectors.
    pub(crate) fn portable(threads: usize) -> Result<Self, BackendError> {
        Ok(Self { isa: Isa::Portable, ..Self::new(threads)? })
    }

    /// Leaves half of the threads idle while another process wants their cores.
    pub fn share_cores(&mut self, are_wanted: impl Fn() -> bool + Send + 'static) {
        self.threads.share_cores(Box::new(are_wanted));
    }

    /// Times a copy on all threads, and takes the best of a few.
    pub fn ceilings(&mut self) -> Ceilings {
        const BYTES: usize = 512 << 20;
        const SHARE: usize = 1 << 20;
        let from = vec![1u8; BYTES];
        let mut to = vec![1u8; BYTES];
        let copy = |_| {
            let start = Instant::now();
            self.threads.for_chunks(&mut to, SHARE, 1, |nth, to, _| {
                to.copy_from_slice(&from[nth * SHARE..][..SHARE]);
            });
            2.0 * BYTES as f64 / start.elapsed().as_secs_f64()
        };
        Ceilings {
            bytes_per_second: (0..5).map(copy).fold(0.0, f64::max),
            flop_per_second: None,
            launch_seconds: None,
            dependent_launch_seconds: None,
        }
    }

    /// Takes `memory` as the cache.
    ///
    /// # Safety
    ///
    /// As for [`Backend::allocate_cache`](crate::Backend::allocate_cache).
    #[allow(unsafe_code)]
    pub unsafe fn adopt(&mut self, memory: HostMemory) -> Arc<dyn CacheMemory> {
        self.share(memory)
    }

    fn share(&mut self, memory: HostMemory) -> Arc<dyn CacheMemory> {
        self.memory = Arc::new(memory);
        self.memory.clone()
    }
}
