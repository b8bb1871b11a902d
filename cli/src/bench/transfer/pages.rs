//! The pages of one timed room.

use std::{ops::Range, sync::Arc};

use baton_kernels::{CacheMemory, HostMemory};
use baton_transfer::room::{Part, ReceiveBuffer, SealedChunk};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

/// Pages are sealed and sent in stretches of this size, as a prefill's chunks are.
const CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Pages {
    pub memory: Arc<HostMemory>,
    pub ranges: Vec<Range<usize>>,
    /// Whether checksums are computed and compared.
    pub verifies: bool,
}

impl Pages {
    /// Consecutive pages for a sender. A receiver's are shuffled and apart, so that none merge.
    pub fn new(
        memory: &Arc<HostMemory>,
        sends: bool,
        [page, total]: [usize; 2],
        verifies: bool,
    ) -> Self {
        let stride = if sends { page } else { 2 * page };
        let mut ranges: Vec<_> =
            (0..total / page).map(|at| at * stride..at * stride + page).collect();
        if !sends {
            ranges.shuffle(&mut StdRng::seed_from_u64(0));
        }
        Self { memory: memory.clone(), ranges, verifies }
    }

    /// Makes each page differ from the others and from what it was in the room before.
    pub fn fill(&self, room: u64) {
        for (page, range) in self.ranges.iter().enumerate() {
            self.memory.fill(range.clone(), room as u8);
            for (at, byte) in (range.start..).zip(page.to_le_bytes()) {
                self.memory.fill(at..at + 1, byte);
            }
        }
    }

    /// Whether the pages hold what [`Self::fill`] put into the sender's.
    pub fn hold_contents_of(&self, room: u64) -> bool {
        let expected = self.ranges.iter().enumerate().map(|(page, range)| {
            let mut bytes = vec![room as u8; range.len()];
            bytes[..size_of::<usize>()].copy_from_slice(&page.to_le_bytes());
            crc32fast::hash(&bytes)
        });
        self.memory.checksums(&self.ranges).into_iter().eq(expected)
    }

    /// Each is sealed only when it is asked for, while the one before it is being sent.
    pub fn chunks(&self) -> impl Iterator<Item = SealedChunk> {
        let mut parts = self.parts().into_iter();
        let count = CHUNK_BYTES.div_ceil(self.ranges[0].len());
        self.ranges.chunks(count).map(move |ranges| SealedChunk {
            parts: parts.by_ref().take(ranges.len()).zip(self.checksums(ranges)).collect(),
            hold: self.memory.clone(),
            reused_tokens: 0,
            note: Vec::new(),
        })
    }

    fn checksums(&self, ranges: &[Range<usize>]) -> Vec<u32> {
        if self.verifies { self.memory.checksums(ranges) } else { vec![0; ranges.len()] }
    }
}

/// A room that fails ends the benchmark, so its pages are never used again.
impl ReceiveBuffer for Pages {
    type Exposed = Self;
    type Verified = Self;
    type Quarantined = ();

    fn parts(&self) -> Vec<Part> {
        (0..)
            .zip(&self.ranges)
            .map(|(page, bytes)| Part { pool: 0, page, bytes: bytes.clone() })
            .collect()
    }

    fn expose(self) -> Self {
        self
    }

    fn check(pages: Self, expected: &[u32]) -> (Vec<u32>, Result<Self, Self>) {
        let found = pages.checksums(&pages.ranges);
        let checked = if found == expected { Ok(pages) } else { Err(pages) };
        (found, checked)
    }

    fn quarantine(_: Self) {}

    fn release((): ()) {}
}
