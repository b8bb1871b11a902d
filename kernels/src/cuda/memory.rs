//! A GPU's cache memory, and all that is done to it outside a step.
//!
//! Copies and CRCs go on lanes: streams that their callers wait for, and that no step does.
#![allow(unsafe_code)]

use std::{
    ops::Range,
    ptr::NonNull,
    sync::{Arc, OnceLock},
};

use cudarc::driver::result;
use parking_lot::Mutex;

use super::{
    arguments::Address,
    compiler::Compiler,
    exchange::Exchange,
    gpu::{Gpu, Result},
    kernel::Grid,
    module::Module,
    queue::Queue,
    stream::{Stream, out_of_memory},
    workspace::{Readback, Upload},
};
use crate::{BackendError, CacheMemory, Edit, Parallelism};

/// So many threads can copy or check at once.
const SHARED_LANES: usize = 3;
const CHECKSUMS_AT_ONCE: usize = 4096;

pub struct GpuMemory {
    pub start: Address,
    bytes: usize,
    gpu: Arc<Gpu>,
    /// The step loop's own, so that sealing a page never waits for a room.
    sealing_lane: Mutex<Lane>,
    shared_lanes: Vec<Mutex<Lane>>,
    failure: OnceLock<String>,
}

struct Lane {
    queue: Queue,
    ranges: Upload,
    checksums: Readback,
}

impl Lane {
    /// It allocates and loads all that it will ever need.
    fn new(gpu: Arc<Gpu>, compiler: Arc<Compiler>) -> Result<Self> {
        let mut queue =
            Queue::new(gpu, compiler, Exchange::looped_back(Parallelism::ONE_RANK), false)?;
        queue.kernels.get(Module::Checksum, "checksum", 0)?;
        let mut ranges = Upload::new(&queue.stream);
        let mut checksums = Readback::new(&queue.stream);
        ranges.reserve(CHECKSUMS_AT_ONCE * size_of::<[u64; 2]>())?;
        checksums.reserve(CHECKSUMS_AT_ONCE * size_of::<u32>())?;
        Ok(Self { queue, ranges, checksums })
    }

    fn find_checksums(&mut self, memory: Address, ranges: &[Range<usize>]) -> Result<Vec<u32>> {
        let mut checksums = Vec::with_capacity(ranges.len());
        for some in ranges.chunks(CHECKSUMS_AT_ONCE) {
            let ends = Vec::from_iter(some.iter().map(|own| [own.start as u64, own.end as u64]));
            let list = self.ranges.send(&[bytemuck::cast_slice(&ends)])?;
            let found = self.checksums.reserve(0)?;
            let grid = Grid::new([some.len(), 1, 1], 256);
            self.queue.launch(Module::Checksum, "checksum", grid, &[&memory, &list, &found]);
            self.queue.finish()?;
            checksums.extend(self.checksums.read::<u32>(some.len()));
        }
        Ok(checksums)
    }
}

impl GpuMemory {
    pub fn new(bytes: usize, gpu: &Arc<Gpu>, compiler: &Arc<Compiler>) -> Result<Self> {
        let lane = || Lane::new(gpu.clone(), compiler.clone()).map(Mutex::new);
        let sealing_lane = lane()?;
        let shared_lanes = (0..SHARED_LANES).map(|_| lane()).collect::<Result<_>>()?;
        // SAFETY: nothing reads the memory as a Rust value. UCX would take memory that is ordered
        // by a stream for managed memory, so this is the plain kind.
        let start = unsafe { result::malloc_sync(bytes.max(1)) };
        let start = Address(start.map_err(|error| out_of_memory(error, bytes))?);
        let gpu = gpu.clone();
        Ok(Self { start, bytes, gpu, sealing_lane, shared_lanes, failure: OnceLock::new() })
    }

    /// Gives `stream` the edit, and does not wait.
    pub fn start_edit(&self, edit: &Edit, stream: &Stream) -> Result<()> {
        match edit {
            Edit::Fill { bytes, byte } => {
                stream.fill(self.locate(bytes.start, bytes.len()), bytes.len(), *byte)
            }
            Edit::Copy { from, to } => {
                let [source, target] = [from.start, *to].map(|at| self.locate(at, from.len()));
                stream.copy(source, target, from.len())
            }
        }
    }

    pub fn seal(&self, ranges: &[Range<usize>]) -> Result<Vec<u32>> {
        self.checksums_on(&mut self.sealing_lane.lock(), ranges)
    }

    /// The CRCs of memory outside the cache, whose `addresses` must ascend.
    pub fn checksums_at(&self, addresses: &[Range<usize>]) -> Result<Vec<u32>> {
        let base = addresses.first().map_or(0, |first| first.start);
        let ranges = Vec::from_iter(addresses.iter().map(|own| own.start - base..own.end - base));
        self.sealing_lane.lock().find_checksums(Address(base as u64), &ranges)
    }

    fn checksums_on(&self, lane: &mut Lane, ranges: &[Range<usize>]) -> Result<Vec<u32>> {
        assert!(ranges.iter().all(|range| range.end <= self.bytes), "range outside cache memory");
        lane.find_checksums(self.start, ranges)
    }

    /// Fails if anything that was done to the memory has.
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(BackendError::Cuda(failure.clone())))
    }

    fn note<T: Default>(&self, result: Result<T>) -> T {
        result.map_err(|error| self.failure.set(error.to_string())).unwrap_or_default()
    }

    fn locate(&self, offset: usize, bytes: usize) -> Address {
        assert!(offset + bytes <= self.bytes, "range outside cache memory");
        self.start + offset
    }

    fn edit(&self, edit: &Edit) {
        self.on_a_lane(|Lane { queue, .. }| self.start_edit(edit, &queue.stream).and(queue.wait()));
    }

    fn on_a_lane<T: Default>(&self, work: impl FnOnce(&mut Lane) -> Result<T>) -> T {
        let free = self.shared_lanes.iter().find_map(Mutex::try_lock);
        let mut lane = free.unwrap_or_else(|| self.shared_lanes[SHARED_LANES - 1].lock());
        self.note(self.check().and_then(|()| work(&mut lane)))
    }
}

impl CacheMemory for GpuMemory {
    fn checksums(&self, ranges: &[Range<usize>]) -> Vec<u32> {
        self.on_a_lane(|lane| self.checksums_on(lane, ranges))
    }

    fn fill(&self, bytes: Range<usize>, byte: u8) {
        self.edit(&Edit::Fill { bytes, byte });
    }

    /// Unlike the host's, a GPU's memory is not given back while it is unused.
    fn discard(&self, _: Range<usize>) {}

    fn copy_out(&self, copies: &mut [(usize, &mut [u8])]) {
        let copies =
            copies.iter_mut().map(|(offset, to)| (self.locate(*offset, to.len()), &mut **to));
        self.on_a_lane(|lane| lane.queue.stream.copy_out(copies));
    }

    fn copy_in(&self, copies: &[(usize, &[u8])]) {
        let copies = copies.iter().map(|&(offset, from)| (self.locate(offset, from.len()), from));
        self.on_a_lane(|lane| lane.queue.stream.copy_in(&Vec::from_iter(copies)));
    }

    fn copy_within(&self, from: Range<usize>, to: usize) {
        self.edit(&Edit::Copy { from, to });
    }

    fn acquire(&self) {
        self.note(self.gpu.flush_remote_writes());
    }

    fn device_address(&self) -> Option<NonNull<u8>> {
        NonNull::new(std::ptr::without_provenance_mut(self.start.0 as usize))
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        if self.gpu.bind().is_ok() {
            // SAFETY: it is freed once, and the driver waits for the kernels that use it.
            let _ = unsafe { result::free_sync(self.start.0) };
        }
    }
}
