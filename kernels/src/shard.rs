//! Which bytes of a cache one rank holds, and where.
//!
//! Everything outside a rank speaks of the whole cache. A stage of a pipeline holds only its
//! layers' stripe of each block, and packs those together:
//!
//! ```text
//!  whole    | a0 a1 a2 | b0 b1 b2 | c0 c1 c2 |
//!  stage 1  | a1 | b1 | c1 |
//! ```

use std::ops::Range;

use crate::Edit;

#[derive(Clone, Debug, Default)]
pub enum Shard {
    #[default]
    Whole,
    Stripes(Vec<Stripe>),
}

/// A rank's share of each block of one region.
#[derive(Clone, Debug)]
pub struct Stripe {
    /// The region in the whole cache.
    pub region: Range<usize>,
    pub block_bytes: usize,
    /// The bytes of each block that the rank has.
    pub within: Range<usize>,
    /// Where the rank keeps those of the first block.
    pub start: usize,
}

/// Some bytes of a range of the whole cache.
pub(crate) struct Piece {
    /// Which of the range's bytes they are.
    pub of_range: Range<usize>,
    /// Where the rank keeps them.
    pub bytes: Range<usize>,
}

impl Shard {
    pub(crate) fn pieces(&self, range: &Range<usize>) -> Vec<Piece> {
        match self {
            Self::Whole => vec![Piece { of_range: 0..range.len(), bytes: range.clone() }],
            Self::Stripes(stripes) => stripes.iter().flat_map(|own| own.pieces(range)).collect(),
        }
    }

    /// Where the rank keeps its pieces of `ranges`.
    pub fn locate(&self, ranges: &[Range<usize>]) -> Vec<Range<usize>> {
        ranges.iter().flat_map(|range| self.pieces(range)).map(|piece| piece.bytes).collect()
    }

    /// The rank's part of `edits`. A copy must be from one block to another of its region.
    pub fn translate(&self, edits: &[Edit]) -> Vec<Edit> {
        let own = |edit: &Edit| match edit.clone() {
            Edit::Fill { bytes, byte } => Vec::from_iter(
                self.locate(&[bytes]).into_iter().map(|bytes| Edit::Fill { bytes, byte }),
            ),
            Edit::Copy { from, to } => {
                let [targets, sources] = [to..to + from.len(), from].map(|own| self.locate(&[own]));
                sources
                    .into_iter()
                    .zip(targets)
                    .map(|(from, to)| Edit::Copy { from, to: to.start })
                    .collect()
            }
        };
        edits.iter().flat_map(own).collect()
    }

    /// The CRCs that some ranks have found of each of `ranges`, from theirs of the
    /// [located](Self::locate) pieces. Pieces are joined, so a block has one CRC however it is
    /// spread, and one more for each further copy. It is empty if a rank has given too few.
    pub fn join_checksums<'a>(
        ranges: &[Range<usize>],
        found: impl IntoIterator<Item = (&'a Self, Vec<u32>)>,
    ) -> Vec<Vec<u32>> {
        let mut copies = vec![Vec::new(); ranges.len()];
        let mut pieces = vec![Vec::new(); ranges.len()];
        for (shard, checksums) in found {
            let mut checksums = checksums.into_iter();
            for (at, range) in ranges.iter().enumerate() {
                for Piece { of_range, .. } in shard.pieces(range) {
                    let Some(checksum) = checksums.next() else { return Vec::new() };
                    match of_range.len() == range.len() {
                        true => copies[at].push(checksum),
                        false => pieces[at].push((of_range.start, of_range.len(), checksum)),
                    }
                }
            }
        }
        for (copies, mut pieces) in copies.iter_mut().zip(pieces).filter(|own| !own.1.is_empty()) {
            pieces.sort_unstable();
            let mut joined = crc32fast::Hasher::new();
            for (_, bytes, checksum) in pieces {
                joined.combine(&crc32fast::Hasher::new_with_initial_len(checksum, bytes as u64));
            }
            copies.push(joined.finalize());
        }
        copies
    }
}

impl Stripe {
    fn pieces(&self, range: &Range<usize>) -> impl Iterator<Item = Piece> {
        let [start, end] = [range.start, range.end]
            .map(|at| at.clamp(self.region.start, self.region.end) - self.region.start);
        let blocks = match self.within.is_empty() {
            true => 0..0,
            false => start / self.block_bytes..end.div_ceil(self.block_bytes),
        };
        blocks.filter_map(move |block| {
            let held = block * self.block_bytes + self.within.start;
            let common = Some(held.max(start)..end.min(held + self.within.len()))
                .filter(|own| !own.is_empty())?;
            let skipped = self.region.start + common.start - range.start;
            let kept_at = self.start + block * self.within.len() + common.start - held;
            Some(Piece {
                of_range: skipped..skipped + common.len(),
                bytes: kept_at..kept_at + common.len(),
            })
        })
    }
}
