//! One rank's share of a model.

use std::ops::Range;

/// Whole blocks of this many channels keep their scales in every weight format.
const BLOCK: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Rank {
    pub index: usize,
    pub count: usize,
}

impl Rank {
    pub const ONLY: Self = Self { index: 0, count: 1 };

    /// Its stretch of `items`. The first ranks have the larger ones.
    pub fn share(self, items: usize) -> Range<usize> {
        let start = |index: usize| (index * items).div_ceil(self.count);
        start(self.index)..start(self.index + 1)
    }

    /// Its stretch of `channels`, in whole blocks if there are enough of them.
    pub fn channels(self, channels: usize) -> Range<usize> {
        if channels < self.count * BLOCK {
            return self.share(channels);
        }
        let blocks = self.share(channels.div_ceil(BLOCK));
        blocks.start * BLOCK..channels.min(blocks.end * BLOCK)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_everything_once_and_leave_no_rank_without_a_channel() {
        for count in 1..=9 {
            for channels in count..1400 {
                let mut next = 0;
                for own in (0..count).map(|index| Rank { index, count }.channels(channels)) {
                    assert!(own.start == next && own.end > next, "{channels} over {count}");
                    next = own.end;
                }
                assert_eq!(next, channels);
            }
        }
        assert_eq!(Rank { index: 1, count: 3 }.channels(2048), 768..1408);
    }
}
