//! A worker's cache memory as a whole: a copy on each rank, and the way to and from the link.

use std::{ops::Range, ptr::NonNull, sync::Arc};

use crate::{CacheMemory, HostMemory};

pub struct Replicas {
    ranks: Vec<Arc<dyn CacheMemory>>,
    /// What the link reads and writes, at the same offsets. Without it, that is rank 0's memory.
    staging: Option<Arc<HostMemory>>,
}

impl Replicas {
    /// There must be at least one rank.
    pub fn new(ranks: Vec<Arc<dyn CacheMemory>>, staging: Option<Arc<HostMemory>>) -> Self {
        assert!(!ranks.is_empty());
        Self { ranks, staging }
    }

    pub fn single(memory: Arc<dyn CacheMemory>) -> Self {
        Self::new(vec![memory], None)
    }

    /// The CRCs of what rank 0 has computed.
    pub fn checksums(&self, ranges: &[Range<usize>]) -> Vec<u32> {
        self.ranks[0].checksums(ranges)
    }

    /// Equals `expected` only if every rank's CRCs do. Otherwise it has some that were found instead.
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
        self.ranks.iter().for_each(|rank| rank.fill(range.clone(), byte));
    }

    pub fn discard(&self, range: Range<usize>) {
        self.ranks.iter().for_each(|rank| rank.discard(range.clone()));
    }

    pub fn copy_out(&self, copies: &mut [(usize, &mut [u8])]) {
        self.ranks[0].copy_out(copies);
    }

    pub fn copy_in(&self, copies: &[(usize, &[u8])]) {
        self.ranks.iter().for_each(|rank| rank.copy_in(copies));
    }

    pub fn copy_within(&self, from: Range<usize>, to: usize) {
        self.ranks.iter().for_each(|rank| rank.copy_within(from.clone(), to));
    }

    /// Puts the ranges, which must not overlap, where the link reads them.
    pub fn export(&self, ranges: &[Range<usize>]) {
        if let Some(staging) = &self.staging {
            staging.write_each(ranges, |copies| self.copy_out(copies));
        }
    }

    /// Gives every rank what the link has written to the ranges.
    pub fn import(&self, ranges: &[Range<usize>]) {
        if let Some(staging) = &self.staging {
            let copy = |range: &Range<usize>| (range.start, staging.read(range.clone()));
            return self.copy_in(&Vec::from_iter(ranges.iter().map(copy)));
        }
        self.ranks[0].acquire();
        let mut bytes = Vec::new();
        for range in ranges.iter().filter(|_| self.ranks.len() > 1) {
            bytes.resize(range.len(), 0);
            self.copy_out(&mut [(range.start, &mut bytes)]);
            self.ranks[1..].iter().for_each(|rank| rank.copy_in(&[(range.start, &bytes)]));
        }
    }

    /// Where a network card may find rank 0's memory, if that is on a device.
    pub fn device_address(&self) -> Option<NonNull<u8>> {
        self.ranks[0].device_address()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_link_wrote_reaches_every_rank_and_damage_on_any_is_found() {
        for staged in [false, true] {
            let [link, first, second] = [(); 3].map(|()| Arc::new(HostMemory::private(8).unwrap()));
            let first = if staged { first } else { link.clone() };
            let replicas = Replicas::new(vec![first, second.clone()], staged.then(|| link.clone()));
            let ranges = [0..4, 4..8];
            link.copy_in(&[(0, b"abcdefgh")]);
            let expected = link.checksums(&ranges);
            assert_ne!(replicas.verify(&ranges, &expected), expected);
            replicas.import(&ranges);
            assert_eq!(replicas.verify(&ranges, &expected), expected);

            second.fill(5..6, 0);
            let found = replicas.verify(&ranges, &expected);
            assert!(found[0] == expected[0] && found[1] != expected[1]);
            replicas.fill(0..1, b'z');
            replicas.export(&ranges);
            assert_eq!(link.read(0..8), b"zbcdefgh");
        }
    }
}
