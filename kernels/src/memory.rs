//! The memory that holds the cache.
#![allow(unsafe_code)]

use std::{any::Any, ops::Range, ptr::NonNull, slice};

use memmap2::{MmapMut, MmapOptions};
use parking_lot::{RwLock, RwLockReadGuard};
use rayon::prelude::*;
use rustix::mm::{Advice, madvise};

use crate::BackendError;

/// A reply waits for the check of its room, so from this size on all cores share it.
const PARALLEL_CHECKSUM_BYTES: usize = 8 << 20;

/// A change to cache memory that is ordered with the steps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    Fill {
        bytes: Range<usize>,
        byte: u8,
    },
    /// The source and the target must not overlap.
    Copy {
        from: Range<usize>,
        to: usize,
    },
}

/// What may be done to cache memory outside a step, from any thread. Each call has taken effect
/// when it returns.
///
/// Callers name only bytes of pages that they hold. A range outside the memory panics.
pub trait CacheMemory: Send + Sync {
    /// The CRC-32 (IEEE) of each range. A device that has failed gives none, and ends the next step
    /// with its reason.
    fn checksums(&self, ranges: &[Range<usize>]) -> Vec<u32>;

    fn fill(&self, range: Range<usize>, byte: u8);

    /// Lets the system take back the memory behind `range`, whose contents become unspecified.
    fn discard(&self, range: Range<usize>);

    /// Fills each slice with the bytes from its offset on.
    fn copy_out(&self, copies: &mut [(usize, &mut [u8])]);

    fn copy_in(&self, copies: &[(usize, &[u8])]);

    /// Copies `from` to the offset `to`. The two must not overlap.
    fn copy_within(&self, from: Range<usize>, to: usize);

    /// Makes what a NIC has written visible to the device.
    fn acquire(&self) {}

    /// Where a NIC may find the memory, if that is on a device.
    fn device_address(&self) -> Option<NonNull<u8>> {
        None
    }
}

/// A stretch of host memory that other threads and processes may also reach.
///
/// Its [`CacheMemory`] methods exclude each other wherever one writes. Steps and peers take no
/// lock: whoever gives them the memory vouches, in an `unsafe` call, that each page has one writer
/// at a time and no reader until that is done.
pub struct HostMemory {
    start: NonNull<u8>,
    len: usize,
    pinned: bool,
    access: RwLock<()>,
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: the memory is plain bytes with no thread affinity, and its owner is `Send + Sync`.
unsafe impl Send for HostMemory {}
// SAFETY: as above; the type's own documentation says what keeps accesses apart.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// Zeroed memory of this process alone, which becomes resident as it is touched.
    pub fn private(len: usize) -> Result<Self, BackendError> {
        anonymous(len).map(Self::of)
    }

    /// As [`private`](Self::private). Where the system has no huge pages it is only slower to read.
    pub(crate) fn in_huge_pages(len: usize) -> Result<Self, BackendError> {
        anonymous(len).inspect(|map| drop(map.advise(memmap2::Advice::HugePage))).map(Self::of)
    }

    fn of(mut map: MmapMut) -> Self {
        let start = NonNull::from(&mut map[..]).cast();
        Self {
            start,
            len: map.len(),
            pinned: false,
            access: RwLock::default(),
            _owner: Box::new(map),
        }
    }

    /// Wraps memory that someone else mapped. `pinned` says that a device has registered its
    /// physical pages, which must then never be discarded.
    ///
    /// # Safety
    ///
    /// `start` must be valid for reads and writes of `len` bytes for as long as `owner` lives, and
    /// whoever else reaches the memory must keep off the bytes that this is using.
    pub unsafe fn from_raw(
        start: NonNull<u8>,
        len: usize,
        pinned: bool,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Self {
        Self { start, len, pinned, access: RwLock::default(), _owner: owner }
    }

    #[inline(always)]
    fn pointer(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len, "range outside cache memory");
        self.start.as_ptr().wrapping_add(range.start)
    }

    #[inline(always)]
    pub(crate) fn read(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the range is in bounds, and the caller holds its page, so nobody writes it.
        unsafe { slice::from_raw_parts(self.pointer(&range), range.len()) }
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Keeps out the writes of other threads, but for those of steps and peers.
    pub(crate) fn lock_for_reading(&self) -> RwLockReadGuard<'_, ()> {
        self.access.read()
    }

    /// For a step's own edits, which take no lock.
    pub(crate) fn apply(&self, edit: &Edit) {
        match edit.clone() {
            Edit::Fill { bytes, byte } => self.write(bytes, |bytes| bytes.fill(byte)),
            Edit::Copy { from, to } => {
                assert!(to.abs_diff(from.start) >= from.len());
                self.write(to..to + from.len(), |to| to.copy_from_slice(self.read(from)));
            }
        }
    }

    /// Lends `write` each of the ranges, which must not overlap, with its offset.
    pub(crate) fn write_each(
        &self,
        ranges: &[Range<usize>],
        write: impl FnOnce(&mut [(usize, &mut [u8])]),
    ) {
        let mut sorted = Vec::from_iter(ranges);
        sorted.sort_unstable_by_key(|range| (range.start, range.end));
        assert!(sorted.is_sorted_by(|range, next| range.end <= next.start), "ranges overlap");
        let _alone = self.access.write();
        let slice = |range: &Range<usize>| {
            // SAFETY: the range is in bounds and named once, and the lock keeps other threads out.
            (range.start, unsafe { slice::from_raw_parts_mut(self.pointer(range), range.len()) })
        };
        write(&mut Vec::from_iter(ranges.iter().map(slice)));
    }

    #[inline(always)]
    pub(crate) fn write(&self, range: Range<usize>, write: impl FnOnce(&mut [u8])) {
        // SAFETY: the range is in bounds, and the caller is its page's one writer.
        write(unsafe { slice::from_raw_parts_mut(self.pointer(&range), range.len()) });
    }
}

impl HostMemory {
    /// For a step's own pages, so it takes no lock.
    pub(crate) fn checksums_unlocked(&self, ranges: &[Range<usize>]) -> Vec<u32> {
        let of = |range: &Range<usize>| crc32fast::hash(self.read(range.clone()));
        if ranges.iter().map(Range::len).sum::<usize>() < PARALLEL_CHECKSUM_BYTES {
            return ranges.iter().map(of).collect();
        }
        ranges.par_iter().map(of).collect()
    }
}

impl CacheMemory for HostMemory {
    fn checksums(&self, ranges: &[Range<usize>]) -> Vec<u32> {
        let _shared = self.access.read();
        self.checksums_unlocked(ranges)
    }

    fn fill(&self, bytes: Range<usize>, byte: u8) {
        let _alone = self.access.write();
        self.apply(&Edit::Fill { bytes, byte });
    }

    fn copy_out(&self, copies: &mut [(usize, &mut [u8])]) {
        let _shared = self.access.read();
        for (offset, to) in copies {
            to.copy_from_slice(self.read(*offset..*offset + to.len()));
        }
    }

    fn copy_in(&self, copies: &[(usize, &[u8])]) {
        let _alone = self.access.write();
        for &(offset, from) in copies {
            self.write(offset..offset + from.len(), |to| to.copy_from_slice(from));
        }
    }

    fn copy_within(&self, from: Range<usize>, to: usize) {
        let _alone = self.access.write();
        self.apply(&Edit::Copy { from, to });
    }

    fn discard(&self, range: Range<usize>) {
        let system_page = rustix::param::page_size();
        let pointer = self.pointer(&range);
        let skip = pointer.align_offset(system_page);
        let len = range.len().saturating_sub(skip) / system_page * system_page;
        if self.pinned || len == 0 {
            return;
        }
        let start = pointer.wrapping_add(skip).cast();
        let _alone = self.access.write();
        // Shared mappings take the first advice and private ones the second. If neither is taken
        // the memory merely stays resident.
        let _ = [Advice::LinuxRemove, Advice::LinuxDontNeed].into_iter().find(|&advice| {
            // SAFETY: these are whole system pages inside a range whose contents nobody needs.
            unsafe { madvise(start, len, advice) }.is_ok()
        });
    }
}

/// Zeroed, page-aligned memory that costs nothing until it is touched.
pub(crate) fn anonymous(bytes: usize) -> Result<MmapMut, BackendError> {
    let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
    map.map_err(|source| BackendError::OutOfMemory { bytes, source })
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn the_checksum_is_crc_32() {
        let memory = HostMemory::private(16).unwrap();
        memory.write(3..12, |bytes| bytes.copy_from_slice(b"123456789"));
        assert_eq!(memory.checksums(&[3..12, 0..0]), [0xCBF4_3926, 0]);
    }

    #[test]
    fn checksums_that_threads_share_come_back_in_order() {
        let memory = HostMemory::private(17 << 20).unwrap();
        let ranges: Vec<_> = (0..17).map(|at| at << 20..(at + 1) << 20).collect();
        for (byte, range) in (0..).zip(&ranges) {
            memory.fill(range.clone(), byte);
        }
        let one_by_one = ranges.chunks(1).flat_map(|range| memory.checksums(range));
        assert_eq!(memory.checksums(&ranges), Vec::from_iter(one_by_one));
    }

    #[test]
    fn a_reader_never_sees_half_of_another_thread_s_write() {
        const BYTES: usize = 1 << 20;
        let memory = HostMemory::private(BYTES).unwrap();
        thread::scope(|scope| {
            for byte in [1, 2] {
                let memory = &memory;
                scope.spawn(move || (0..200).for_each(|_| memory.fill(0..BYTES, byte)));
            }
            let mut seen = vec![0; BYTES];
            for _ in 0..200 {
                memory.copy_out(&mut [(0, &mut seen)]);
                assert!(seen.iter().all(|&byte| byte == seen[0]));
            }
        });
    }

    #[test]
    fn discarding_spares_the_bytes_around_the_range() {
        let page = rustix::param::page_size();
        let memory = HostMemory::private(4 * page).unwrap();
        memory.fill(0..4 * page, 7);
        memory.discard(page - 1..3 * page - 1);
        assert!(memory.read(page..2 * page).iter().all(|&byte| byte == 0));
        assert_eq!(
            [memory.read(0..page)[page - 2], memory.read(0..3 * page)[3 * page - 1]],
            [7; 2]
        );
    }
}
