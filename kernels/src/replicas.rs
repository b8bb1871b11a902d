//! A worker's cache memory as a whole: a copy on each rank, and the way to and from the data plane.

use std::{ops::Range, ptr::NonNull, sync::Arc};

use parking_lot::Mutex;

use crate::{CacheMemory, HostMemory};

pub struct Replicas {
    ranks: Vec<Arc<dyn CacheMemory>>,
    data_plane: Route,
}

/// How pages get between the ranks and the data plane.
enum Route {
    /// The data plane reads and writes the only rank's memory.
    Direct,
    /// It has the first rank's memory, from which the others are written through this buffer.
    Relayed(Mutex<Arc<HostMemory>>),
    /// It has this memory, with the same offsets as the ranks'.
    Staged(Arc<HostMemory>),
}

impl Replicas {
    pub fn single(memory: Arc<dyn CacheMemory>) -> Self {
        Self { ranks: vec![memory], data_plane: Route::Direct }
    }

    /// For a data plane that has the first rank's memory. There must be a rank, and a byte of
    /// `buffer`.
    pub fn relayed(ranks: Vec<Arc<dyn CacheMemory>>, buffer: Arc<HostMemory>) -> Self {
        assert!(!ranks.is_empty() && buffer.len() > 0);
        let data_plane =
            if ranks.len() == 1 { Route::Direct } else { Route::Relayed(buffer.into()) };
        Self { ranks, data_plane }
    }

    /// For a data plane that has `staging`, which is as large as each rank's memory.
    pub fn staged(ranks: Vec<Arc<dyn CacheMemory>>, staging: Arc<HostMemory>) -> Self {
        assert!(!ranks.is_empty());
        Self { ranks, data_plane: Route::Staged(staging) }
    }

    /// The CRCs of what rank 0 has computed.
    pub fn checksums(&self, ranges: &[Range<usize>]) -> Vec<u32> {
        self.ranks[0].checksums(ranges)
    }

    /// Equals `expected` only if every rank's CRCs do. Otherwise it has some that were found
    /// instead.
    pub fn verify(&self, ranges: &[Range<usize>], expected: &[u32]) -> Vec<u32> {
        let mut found = self.checksums(ranges);
        for own in self.ranks[1..].iter().map(|rank| rank.checksums(ranges)) {
            found.truncate(own.len());
            for ((found, own), expected) in found.iter_mut().zip(own).zip(expected) {
                *found = if own == *expected { *found } else { own };
            }
        }
        found
    }

    pub fn fill(&self, range: Range<usize>, byte: u8) {
        for rank in &self.ranks {
            rank.fill(range.clone(), byte);
        }
    }

    pub fn discard(&self, range: Range<usize>) {
        for rank in &self.ranks {
            rank.discard(range.clone());
        }
    }

    pub fn copy_out(&self, copies: &mut [(usize, &mut [u8])]) {
        self.ranks[0].copy_out(copies);
    }

    pub fn copy_in(&self, copies: &[(usize, &[u8])]) {
        for rank in &self.ranks {
            rank.copy_in(copies);
        }
    }

    pub fn copy_within(&self, from: Range<usize>, to: usize) {
        for rank in &self.ranks {
            rank.copy_within(from.clone(), to);
        }
    }

    /// Puts the ranges, which must not overlap, where the data plane reads them.
    pub fn export(&self, ranges: &[Range<usize>]) {
        if let Route::Staged(staging) = &self.data_plane {
            staging.write_each(ranges, |copies| self.copy_out(copies));
        }
    }

    /// Gives every rank what the data plane has written to the ranges.
    pub fn import(&self, ranges: &[Range<usize>]) {
        match &self.data_plane {
            Route::Direct => self.ranks[0].acquire(),
            Route::Relayed(buffer) => {
                self.ranks[0].acquire();
                self.relay(ranges, &buffer.lock());
            }
            Route::Staged(staging) => {
                let _shared = staging.lock_for_reading();
                let copy = |range: &Range<usize>| (range.start, staging.read(range.clone()));
                self.copy_in(&Vec::from_iter(ranges.iter().map(copy)));
            }
        }
    }

    /// Copies a bufferful at a time, since a GPU is waited for once for each call.
    fn relay(&self, ranges: &[Range<usize>], buffer: &HostMemory) {
        let cut = |range: &Range<usize>| {
            let end = range.end;
            range.clone().step_by(buffer.len()).map(move |at| at..end.min(at + buffer.len()))
        };
        let mut pieces = ranges.iter().flat_map(cut).peekable();
        while pieces.peek().is_some() {
            let mut offsets = Vec::new();
            let mut places = Vec::new();
            let mut used = 0;
            while let Some(piece) = pieces.next_if(|piece| used + piece.len() <= buffer.len()) {
                offsets.push(piece.start);
                places.push(used..used + piece.len());
                used += piece.len();
            }
            buffer.write_each(&places, |copies| {
                for (copy, &offset) in copies.iter_mut().zip(&offsets) {
                    copy.0 = offset;
                }
                self.copy_out(copies);
            });
            let _shared = buffer.lock_for_reading();
            let held = places.into_iter().map(|place| buffer.read(place));
            let copies = Vec::from_iter(offsets.into_iter().zip(held));
            for rank in &self.ranks[1..] {
                rank.copy_in(&copies);
            }
        }
    }

    /// Where a NIC may find rank 0's memory, if that is on a device.
    pub fn device_address(&self) -> Option<NonNull<u8>> {
        self.ranks[0].device_address()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts the calls that a GPU would be waited for in.
    struct Waits(HostMemory, Mutex<usize>);

    impl CacheMemory for Waits {
        fn checksums(&self, ranges: &[Range<usize>]) -> Vec<u32> {
            self.0.checksums(ranges)
        }

        fn fill(&self, range: Range<usize>, byte: u8) {
            self.0.fill(range, byte);
        }

        fn discard(&self, _: Range<usize>) {}

        fn copy_out(&self, copies: &mut [(usize, &mut [u8])]) {
            *self.1.lock() += 1;
            self.0.copy_out(copies);
        }

        fn copy_in(&self, copies: &[(usize, &[u8])]) {
            *self.1.lock() += 1;
            self.0.copy_in(copies);
        }

        fn copy_within(&self, from: Range<usize>, to: usize) {
            self.0.copy_within(from, to);
        }
    }

    #[test]
    fn a_room_reaches_the_other_ranks_with_one_wait_for_each_bufferful() {
        let [first, second] =
            [(); 2].map(|()| Arc::new(Waits(HostMemory::private(2000).unwrap(), 0.into())));
        let ranges = Vec::from_iter((0..100).map(|page| 20 * page..20 * page + 10));
        for (byte, range) in (1..).zip(&ranges) {
            first.fill(range.clone(), byte);
        }
        let buffer = Arc::new(HostMemory::private(500).unwrap());
        Replicas::relayed(vec![first.clone(), second.clone()], buffer).import(&ranges);
        assert_eq!(first.0.read(0..2000), second.0.read(0..2000));
        assert_eq!([*first.1.lock(), *second.1.lock()], [2, 2]);
    }

    #[test]
    fn what_the_data_plane_wrote_reaches_every_rank_and_damage_on_any_is_found() {
        for staged in [false, true] {
            let [data_plane, first, second] =
                [(); 3].map(|()| Arc::new(HostMemory::private(8).unwrap()));
            let replicas = match staged {
                true => Replicas::staged(vec![first, second.clone()], data_plane.clone()),
                false => {
                    let buffer = Arc::new(HostMemory::private(3).unwrap());
                    Replicas::relayed(vec![data_plane.clone(), second.clone()], buffer)
                }
            };
            let ranges = [0..4, 4..8];
            data_plane.copy_in(&[(0, b"abcdefgh")]);
            let expected = data_plane.checksums(&ranges);
            assert_ne!(replicas.verify(&ranges, &expected), expected);
            replicas.import(&ranges);
            assert_eq!(replicas.verify(&ranges, &expected), expected);

            second.fill(5..6, 0);
            let found = replicas.verify(&ranges, &expected);
            assert!(found[0] == expected[0] && found[1] != expected[1]);
            replicas.fill(0..1, b'z');
            replicas.export(&ranges);
            assert_eq!(data_plane.read(0..8), b"zbcdefgh");
        }
    }
}
