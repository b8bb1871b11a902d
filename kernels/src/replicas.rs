//! A cache's memory as a whole: each rank's copy or share of it, and the way to and from the data
//! plane.

use std::{ops::Range, ptr::NonNull, sync::Arc};

use parking_lot::Mutex;

use crate::{CacheMemory, Edit, HostMemory, Shard, shard::Piece};

pub struct Replicas {
    ranks: Vec<(Shard, Arc<dyn CacheMemory>)>,
    data_plane: Route,
}

/// How pages get between the ranks and the data plane.
enum Route {
    /// The data plane, if there is one, reads and writes the only rank's memory.
    Direct,
    /// It has the first rank's memory, from which the others are written through this buffer.
    Relayed(Mutex<Arc<HostMemory>>),
    /// It has `memory`, in which the whole cache lies from `start` on.
    Staged { memory: Arc<HostMemory>, start: usize },
}

impl Replicas {
    pub fn single(memory: Arc<dyn CacheMemory>) -> Self {
        Self::new(vec![(Shard::Whole, memory)])
    }

    /// There must be a rank. With several, there is no way to a data plane yet.
    pub fn new(ranks: Vec<(Shard, Arc<dyn CacheMemory>)>) -> Self {
        assert!(!ranks.is_empty());
        Self { ranks, data_plane: Route::Direct }
    }

    /// For a data plane that has the first rank's memory. Each rank must have the whole cache, and
    /// `buffer` a byte.
    pub fn relayed(self, buffer: Arc<HostMemory>) -> Self {
        assert!(buffer.len() > 0);
        Self { data_plane: Route::Relayed(buffer.into()), ..self }
    }

    /// For a data plane that has `memory`, with space for the whole cache from `start` on.
    pub fn staged(self, memory: Arc<HostMemory>, start: usize) -> Self {
        Self { data_plane: Route::Staged { memory, start }, ..self }
    }

    /// Where the cache begins in the data plane's memory.
    pub fn data_plane_start(&self) -> usize {
        if let Route::Staged { start, .. } = self.data_plane { start } else { 0 }
    }

    /// The ranks that have one copy of the cache between them.
    fn one_copy(&self) -> &[(Shard, Arc<dyn CacheMemory>)] {
        if matches!(self.ranks[0].0, Shard::Whole) { &self.ranks[..1] } else { &self.ranks }
    }

    fn checksums_on(
        ranks: &[(Shard, Arc<dyn CacheMemory>)],
        ranges: &[Range<usize>],
    ) -> Vec<Vec<u32>> {
        let found =
            ranks.iter().map(|(shard, memory)| (shard, memory.checksums(&shard.locate(ranges))));
        Shard::join_checksums(ranges, found)
    }

    /// The CRCs of one copy.
    pub fn checksums(&self, ranges: &[Range<usize>]) -> Vec<u32> {
        Self::checksums_on(self.one_copy(), ranges)
            .iter()
            .filter_map(|own| own.first().copied())
            .collect()
    }

    /// Equals `expected` only if every copy's CRCs do. Otherwise it has some that were found
    /// instead.
    pub fn verify(&self, ranges: &[Range<usize>], expected: &[u32]) -> Vec<u32> {
        let worst = |(at, copies): (usize, &Vec<u32>)| {
            copies.iter().find(|&own| Some(own) != expected.get(at)).or(copies.first()).copied()
        };
        Self::checksums_on(&self.ranks, ranges).iter().enumerate().filter_map(worst).collect()
    }

    pub fn fill(&self, bytes: Range<usize>, byte: u8) {
        self.edit(Edit::Fill { bytes, byte });
    }

    pub fn copy_within(&self, from: Range<usize>, to: usize) {
        self.edit(Edit::Copy { from, to });
    }

    fn edit(&self, edit: Edit) {
        for (shard, memory) in &self.ranks {
            for edit in shard.translate(std::slice::from_ref(&edit)) {
                match edit {
                    Edit::Fill { bytes, byte } => memory.fill(bytes, byte),
                    Edit::Copy { from, to } => memory.copy_within(from, to),
                }
            }
        }
    }

    /// `range` must lie in one region.
    pub fn discard(&self, range: Range<usize>) {
        for (shard, memory) in &self.ranks {
            let pieces = shard.pieces(&range);
            if let Some((first, last)) = pieces.first().zip(pieces.last()) {
                memory.discard(first.bytes.start..last.bytes.end);
            }
        }
    }

    /// Each copy must be of one block at most.
    pub fn copy_out(&self, copies: &mut [(usize, &mut [u8])]) {
        for (shard, memory) in self.one_copy() {
            let own = copies.iter_mut().filter_map(|(offset, to)| {
                let Piece { of_range, bytes } =
                    shard.pieces(&(*offset..*offset + to.len())).pop()?;
                Some((bytes.start, &mut to[of_range]))
            });
            memory.copy_out(&mut Vec::from_iter(own));
        }
    }

    pub fn copy_in(&self, copies: &[(usize, &[u8])]) {
        for (shard, memory) in &self.ranks {
            let own = copies.iter().flat_map(|&(offset, from)| {
                let pieces = shard.pieces(&(offset..offset + from.len()));
                pieces.into_iter().map(move |piece| (piece.bytes.start, &from[piece.of_range]))
            });
            memory.copy_in(&Vec::from_iter(own));
        }
    }

    /// Puts the ranges, which must not overlap, where the data plane reads them.
    pub fn export(&self, ranges: &[Range<usize>]) {
        if let Route::Staged { memory, start } = &self.data_plane {
            let places =
                Vec::from_iter(ranges.iter().map(|own| start + own.start..start + own.end));
            memory.write_each(&places, |copies| {
                copies.iter_mut().for_each(|(offset, _)| *offset -= start);
                self.copy_out(copies);
            });
        }
    }

    /// Gives every rank what the data plane has written to the ranges.
    pub fn import(&self, ranges: &[Range<usize>]) {
        match &self.data_plane {
            Route::Direct => self.ranks[0].1.acquire(),
            Route::Relayed(buffer) => {
                self.ranks[0].1.acquire();
                self.relay(ranges, &buffer.lock());
            }
            Route::Staged { memory, start } => {
                let _shared = memory.lock_for_reading();
                let copy = |own: &Range<usize>| {
                    (own.start, memory.read(start + own.start..start + own.end))
                };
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
            for (_, rank) in &self.ranks[1..] {
                rank.copy_in(&copies);
            }
        }
    }

    /// Where a NIC may find rank 0's memory, if that is on a device.
    pub fn device_address(&self) -> Option<NonNull<u8>> {
        self.ranks[0].1.device_address()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copies(ranks: [Arc<impl CacheMemory + 'static>; 2]) -> Replicas {
        Replicas::new(ranks.map(|memory| (Shard::Whole, memory as Arc<dyn CacheMemory>)).into())
    }

    #[test]
    fn stages_keep_their_stripes_and_a_block_has_the_crc_of_its_whole() {
        let [staging, first, second] =
            [20, 4, 8].map(|bytes| Arc::new(HostMemory::private(bytes).unwrap()));
        let stage = |within, memory: &Arc<HostMemory>| {
            let stripe = crate::Stripe { region: 2..14, block_bytes: 6, within, start: 0 };
            (Shard::Stripes(vec![stripe]), memory.clone() as Arc<dyn CacheMemory>)
        };
        let stages = Replicas::new(vec![stage(0..2, &first), stage(2..6, &second)])
            .staged(staging.clone(), 5);
        let blocks = [2..8, 8..14];
        staging.copy_in(&[(7, b"abcdefABCDEF")]);
        stages.import(&blocks);
        assert_eq!([first.read(0..4), second.read(0..8)], [&b"abAB"[..], b"cdefCDEF"]);
        let expected = [b"abcdef", b"ABCDEF"].map(|block| crc32fast::hash(block));
        assert_eq!(stages.verify(&blocks, &expected), expected);

        stages.copy_within(8..14, 2);
        assert_eq!(stages.verify(&blocks, &expected), [expected[1]; 2]);
        stages.fill(9..11, b'-');
        stages.export(&blocks);
        assert_eq!(staging.read(7..19), b"ABCDEFA--DEF");
    }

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
        copies([first.clone(), second.clone()]).relayed(buffer).import(&ranges);
        assert_eq!(first.0.read(0..2000), second.0.read(0..2000));
        assert_eq!([*first.1.lock(), *second.1.lock()], [2, 2]);
    }

    #[test]
    fn what_the_data_plane_wrote_reaches_every_rank_and_damage_on_any_is_found() {
        for staged in [false, true] {
            let [data_plane, first, second] =
                [(); 3].map(|()| Arc::new(HostMemory::private(8).unwrap()));
            let replicas = match staged {
                true => copies([first, second.clone()]).staged(data_plane.clone(), 0),
                false => {
                    let buffer = Arc::new(HostMemory::private(3).unwrap());
                    copies([data_plane.clone(), second.clone()]).relayed(buffer)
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
