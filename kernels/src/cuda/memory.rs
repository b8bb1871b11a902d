//! A card's cache memory, and all that is done to it outside a step.
//!
//! Fills and copies within the card go on one stream, which the next step follows. Copies to and
//! from the host and CRCs go on other streams, which their callers wait for and no step does.
#![allow(unsafe_code)]

use std::{
    ops::Range,
    ptr::NonNull,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use cudarc::driver::result;
use parking_lot::Mutex;

use super::{
    arguments::Address,
    card::{Card, Result},
    compiler::Compiler,
    exchange::Exchange,
    kernel::Grid,
    module::Module,
    queue::Queue,
    stream::{Stream, out_of_memory},
    workspace::Mailbox,
};
use crate::{BackendError, CacheMemory};

/// So many threads can copy or check at once, so that sealing a page need not wait for a room.
const LANES: usize = 4;
const CHECKSUMS_AT_ONCE: usize = 4096;

pub struct CardMemory {
    pub start: Address,
    bytes: usize,
    edits: Arc<Stream>,
    /// Whether `edits` has been given anything since a step last followed it.
    is_edited: AtomicBool,
    lanes: Vec<Mutex<Lane>>,
    failure: OnceLock<String>,
}

struct Lane {
    queue: Queue,
    ranges: Mailbox,
    checksums: Mailbox,
}

impl Lane {
    /// It allocates and loads all that it will ever need.
    fn new(card: Arc<Card>, compiler: Arc<Compiler>) -> Result<Self> {
        let mut queue = Queue::new(card, compiler, Exchange::LoopedBack { ranks: 1 })?;
        queue.kernels.get(Module::Checksum, "checksum", 0)?;
        let [mut ranges, mut checksums] = [(); 2].map(|()| Mailbox::new(&queue.stream));
        ranges.reserve(CHECKSUMS_AT_ONCE * size_of::<[u64; 2]>())?;
        checksums.reserve(CHECKSUMS_AT_ONCE * size_of::<u32>())?;
        Ok(Self { queue, ranges, checksums })
    }

    fn find_checksums(&mut self, memory: Address, ranges: &[[u64; 2]]) -> Result<&[u32]> {
        let list = self.ranges.send(&[bytemuck::cast_slice(ranges)])?;
        let found = self.checksums.reserve(0)?;
        let grid = Grid::new([ranges.len(), 1, 1], 256);
        self.queue.launch(Module::Checksum, "checksum", grid, &[&memory, &list, &found]);
        self.queue.issue(None)?;
        self.checksums.fetch(4 * ranges.len())?;
        self.queue.wait()?;
        Ok(self.checksums.fetched(ranges.len()))
    }
}

impl CardMemory {
    pub fn new(bytes: usize, card: &Arc<Card>, compiler: &Arc<Compiler>) -> Result<Self> {
        let lane = |_| Lane::new(card.clone(), compiler.clone()).map(Mutex::new);
        let lanes = (0..LANES).map(lane).collect::<Result<_>>()?;
        let edits = Stream::new(card.clone())?;
        // SAFETY: nothing reads the memory as a Rust value. UCX would take memory that is ordered
        // by a stream for managed memory, so this is the plain kind.
        let start = unsafe { result::malloc_sync(bytes.max(1)) };
        let start = Address(start.map_err(|error| out_of_memory(error, bytes))?);
        Ok(Self { start, bytes, edits, is_edited: false.into(), lanes, failure: OnceLock::new() })
    }

    /// Puts what `steps` is given from now on after the edits so far. It fails if anything that
    /// was done to the memory has.
    pub fn precede(&self, steps: &Stream) -> Result<()> {
        self.check()?;
        if self.is_edited.swap(false, Ordering::AcqRel) {
            steps.follow(&self.edits)
        } else {
            Ok(())
        }
    }

    fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(BackendError::Cuda(failure.clone())))
    }

    fn note<T: Default>(&self, result: Result<T>) -> T {
        result.map_err(|error| self.failure.set(error.to_string())).unwrap_or_default()
    }

    fn locate(&self, offset: usize, bytes: usize) -> Address {
        assert!(offset + bytes <= self.bytes, "range outside cache memory");
        self.start + offset
    }

    fn edit(&self, started: Result<()>) {
        self.note(started);
        self.is_edited.store(true, Ordering::Release);
    }

    /// Runs `work` on a lane that comes after the edits so far.
    fn on_a_lane<T: Default>(&self, work: impl FnOnce(&mut Lane) -> Result<T>) -> T {
        let free = self.lanes.iter().find_map(Mutex::try_lock);
        let mut lane = free.unwrap_or_else(|| self.lanes[LANES - 1].lock());
        let followed = self.check().and_then(|()| lane.queue.stream.follow(&self.edits));
        self.note(followed.and_then(|()| work(&mut lane)))
    }
}

impl CacheMemory for CardMemory {
    fn checksums(&self, ranges: &[Range<usize>]) -> Vec<u32> {
        let ends = |range: &Range<usize>| {
            self.locate(range.start, range.len());
            [range.start as u64, range.end as u64]
        };
        let ranges = Vec::from_iter(ranges.iter().map(ends));
        self.on_a_lane(|lane| {
            let mut checksums = Vec::with_capacity(ranges.len());
            for some in ranges.chunks(CHECKSUMS_AT_ONCE) {
                checksums.extend(lane.find_checksums(self.start, some)?);
            }
            Ok(checksums)
        })
    }

    fn fill(&self, range: Range<usize>, byte: u8) {
        self.edit(self.edits.fill(self.locate(range.start, range.len()), range.len(), byte));
    }

    /// A card's memory stays its pool's.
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
        let [source, target] = [from.start, to].map(|offset| self.locate(offset, from.len()));
        self.edit(self.edits.copy(source, target, from.len()));
    }

    fn acquire(&self) {
        self.note(self.edits.card.flush_remote_writes());
    }

    fn device_address(&self) -> Option<NonNull<u8>> {
        NonNull::new(std::ptr::without_provenance_mut(self.start.0 as usize))
    }
}

impl Drop for CardMemory {
    fn drop(&mut self) {
        if self.edits.wait().is_ok() {
            // SAFETY: it is freed once, and the driver waits for the kernels that use it.
            let _ = unsafe { result::free_sync(self.start.0) };
        }
    }
}
