//! A card's cache memory. All that is done to it outside a step goes through a stream of its own.
#![allow(unsafe_code)]

use std::{
    ops::Range,
    ptr::NonNull,
    sync::{Arc, OnceLock},
};

use cudarc::driver::{result, sys};
use parking_lot::Mutex;

use super::{
    arguments::Address,
    card::{Card, Result},
    kernel::Grid,
    module::Module,
    queue::Queue,
    stream::{Stream, out_of_memory},
};
use crate::{BackendError, CacheMemory, HostMemory};

pub struct CardMemory {
    pub start: Address,
    bytes: usize,
    pub copies: Arc<Stream>,
    checks: Mutex<Queue>,
    failure: OnceLock<String>,
}

/// Keeps host memory where the cards can copy to and from it directly.
pub struct Pinned {
    memory: Arc<HostMemory>,
    card: Arc<Card>,
}

impl CardMemory {
    pub fn new(bytes: usize, checks: Queue) -> Result<Self> {
        let copies = checks.stream.clone();
        copies.bind()?;
        // SAFETY: nothing reads the memory as a Rust value. UCX would take memory that is ordered
        // by a stream for managed memory, so this is the plain kind.
        let start = unsafe { result::malloc_sync(bytes.max(1)) };
        let start = Address(start.map_err(|error| out_of_memory(error, bytes))?);
        Ok(Self { start, bytes, copies, checks: checks.into(), failure: OnceLock::new() })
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

    fn find_checksums(&self, ranges: &[Range<usize>]) -> Result<Vec<u32>> {
        self.check()?;
        let stretch = |range: &Range<usize>| {
            self.locate(range.start, range.len());
            [range.start as u64, range.end as u64]
        };
        let (stretches, queue) =
            (Vec::from_iter(ranges.iter().map(stretch)), &mut *self.checks.lock());
        let [list, found] = queue.scratch([size_of_val(&stretches[..]), 4 * ranges.len()]);
        queue.issue(None)?;
        self.copies.copy_in(&[(list, bytemuck::cast_slice(&stretches))])?;
        queue.launch(
            Module::Checksum,
            "checksum",
            Grid::new([ranges.len(), 1, 1], 256),
            &[&self.start, &list, &found],
        );
        queue.issue(None)?;
        self.copies.download(found, ranges.len())
    }
}

impl CacheMemory for CardMemory {
    fn checksums(&self, ranges: &[Range<usize>]) -> Vec<u32> {
        self.note(self.find_checksums(ranges))
    }

    fn fill(&self, range: Range<usize>, byte: u8) {
        self.note(self.copies.fill(self.locate(range.start, range.len()), range.len(), byte));
    }

    /// A card's memory stays its pool's.
    fn discard(&self, _: Range<usize>) {}

    fn copy_out(&self, copies: &mut [(usize, &mut [u8])]) {
        let copies =
            copies.iter_mut().map(|(offset, to)| (self.locate(*offset, to.len()), &mut **to));
        self.note(self.copies.copy_out(copies));
    }

    fn copy_in(&self, copies: &[(usize, &[u8])]) {
        let copies = copies.iter().map(|&(offset, from)| (self.locate(offset, from.len()), from));
        self.note(self.copies.copy_in(&Vec::from_iter(copies)));
    }

    fn copy_within(&self, from: Range<usize>, to: usize) {
        let [source, target] = [from.start, to].map(|offset| self.locate(offset, from.len()));
        self.note(self.copies.copy(source, target, from.len()));
    }

    fn acquire(&self) {
        self.note(self.copies.card.flush_remote_writes());
    }

    fn device_address(&self) -> Option<NonNull<u8>> {
        NonNull::new(std::ptr::without_provenance_mut(self.start.0 as usize))
    }
}

impl Drop for CardMemory {
    fn drop(&mut self) {
        if self.copies.wait().is_ok() {
            // SAFETY: it is freed once, and the driver waits for the kernels that use it.
            let _ = unsafe { result::free_sync(self.start.0) };
        }
    }
}

impl Pinned {
    pub(super) fn new(memory: Arc<HostMemory>, card: Arc<Card>) -> Result<Self> {
        card.bind()?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: the memory is live and is this long, and this keeps it until it is unregistered.
        unsafe { sys::cuMemHostRegister_v2(memory.start().cast(), memory.len(), flags) }
            .result()?;
        Ok(Self { memory, card })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.card.bind().is_ok() {
            // SAFETY: it was registered, and every copy has been waited for.
            let _ = unsafe { sys::cuMemHostUnregister(self.memory.start().cast()) };
        }
    }
}
