//! The memory that holds the cache.
#![allow(unsafe_code)]

use std::{any::Any, ops::Range, ptr::NonNull, slice, thread};

use memmap2::{MmapMut, MmapOptions};
use rustix::mm::{Advice, madvise};

use crate::BackendError;

/// A reply waits for the check of its room, so a large one is shared out in pieces of this size.
const CHECKSUM_BYTES_PER_THREAD: usize = 4 << 20;

/// What may be done to cache memory outside a step, from any thread.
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

    /// Makes what a network card has written visible to the device.
    fn acquire(&self) {}

    /// Where a network card may find the memory, if that is on a device.
    fn device_address(&self) -> Option<NonNull<u8>> {
        None
    }
}

/// A stretch of host memory that other threads and processes may also reach.
///
/// Nothing here keeps two users off the same bytes: the page pool does, by giving each page one
/// writer at a time and no reader until it is done.
pub struct HostMemory {
    start: NonNull<u8>,
    len: usize,
    pinned: bool,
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
        Self { start, len: map.len(), pinned: false, _owner: Box::new(map) }
    }

    /// Wraps memory that someone else mapped. `pinned` says that a device has registered its
    /// physical pages, which must then never be discarded.
    ///
    /// # Safety
    ///
    /// `start` must be valid for reads and writes of `len` bytes for as long as `owner` lives.
    pub unsafe fn from_raw(
        start: NonNull<u8>,
        len: usize,
        pinned: bool,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Self {
        Self { start, len, pinned, _owner: owner }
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

    /// As [`write`](Self::write), for several ranges, which must not overlap.
    pub(crate) fn write_each(
        &self,
        ranges: &[Range<usize>],
        write: impl FnOnce(&mut [(usize, &mut [u8])]),
    ) {
        let slice = |range: &Range<usize>| {
            // SAFETY: the range is in bounds and named once, and the caller is its one writer.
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

impl CacheMemory for HostMemory {
    fn checksums(&self, ranges: &[Range<usize>]) -> Vec<u32> {
        let of = |ranges: &[Range<usize>]| -> Vec<u32> {
            ranges.iter().map(|range| crc32fast::hash(self.read(range.clone()))).collect()
        };
        let shares = ranges.iter().map(Range::len).sum::<usize>() / CHECKSUM_BYTES_PER_THREAD;
        if shares < 2 {
            return of(ranges);
        }
        let threads = thread::available_parallelism().map_or(1, usize::from).min(shares);
        let mut shares = ranges.chunks(ranges.len().div_ceil(threads));
        let own = shares.next().unwrap_or_default();
        thread::scope(|scope| {
            let help =
                |share| (share, thread::Builder::new().spawn_scoped(scope, move || of(share)));
            let helpers: Vec<_> = shares.map(help).collect();
            let mut checksums = of(own);
            for (share, helper) in helpers {
                let helped = helper.ok().and_then(|helper| helper.join().ok());
                checksums.extend(helped.unwrap_or_else(|| of(share)));
            }
            checksums
        })
    }

    fn fill(&self, range: Range<usize>, byte: u8) {
        self.write(range, |bytes| bytes.fill(byte));
    }

    fn copy_out(&self, copies: &mut [(usize, &mut [u8])]) {
        for (offset, to) in copies {
            to.copy_from_slice(self.read(*offset..*offset + to.len()));
        }
    }

    fn copy_in(&self, copies: &[(usize, &[u8])]) {
        for &(offset, from) in copies {
            self.write(offset..offset + from.len(), |to| to.copy_from_slice(from));
        }
    }

    fn copy_within(&self, from: Range<usize>, to: usize) {
        assert!(to.abs_diff(from.start) >= from.len());
        self.copy_in(&[(to, self.read(from))]);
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
        (0..).zip(&ranges).for_each(|(byte, range)| memory.fill(range.clone(), byte));
        let one_by_one = ranges.chunks(1).flat_map(|range| memory.checksums(range));
        assert_eq!(memory.checksums(&ranges), Vec::from_iter(one_by_one));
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
