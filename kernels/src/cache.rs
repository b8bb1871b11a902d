//! How cached rows are encoded, and where they lie in cache memory.

use std::{fmt, ops::Range};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheDtype {
    F32,
    Bf16,
    /// E4M3 values with one power-of-two scale for every 64.
    Fp8,
}

impl fmt::Display for CacheDtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
        })
    }
}

/// The encoding of one cached row.
///
/// An fp8 row is its E4M3 values, its bf16 tail, its E8M0 scales, then zeros to a multiple of four.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowFormat {
    pub dtype: CacheDtype,
    pub width: usize,
    /// How many last channels an fp8 row keeps in bf16, because fp8 harms rotary channels most.
    pub bf16_tail: usize,
}

impl RowFormat {
    pub(crate) const FP8_GROUP: usize = 64;

    pub fn bytes(&self) -> usize {
        match self.dtype {
            CacheDtype::F32 => 4 * self.width,
            CacheDtype::Bf16 => 2 * self.width,
            CacheDtype::Fp8 => {
                let packed = self.width - self.bf16_tail;
                (packed + 2 * self.bf16_tail + packed.div_ceil(Self::FP8_GROUP)).next_multiple_of(4)
            }
        }
    }
}

/// One layer of one pool. Within a page, each head's entries are contiguous.
#[derive(Clone, Copy, Debug)]
pub struct Paged {
    /// Where this layer begins in page 0.
    pub offset: usize,
    pub page_bytes: usize,
    pub entries_per_page: usize,
    pub tokens_per_entry: usize,
    pub heads: usize,
    pub row: RowFormat,
}

impl Paged {
    /// A view of only these KV heads.
    pub fn narrowed(self, heads: Range<usize>) -> Self {
        let offset = self.offset + heads.start * self.entries_per_page * self.row.bytes();
        Self { offset, heads: heads.len(), ..self }
    }

    /// The bytes of one head of a sequence's `entry`.
    #[inline(always)]
    pub(crate) fn locate(&self, pages: &[u32], head: usize, entry: usize) -> Range<usize> {
        let page = pages[entry / self.entries_per_page] as usize;
        let row = head * self.entries_per_page + entry % self.entries_per_page;
        let start = self.offset + page * self.page_bytes + row * self.row.bytes();
        start..start + self.row.bytes()
    }

    /// The bytes of one head of `entries`, a page at a time.
    #[inline(always)]
    pub(crate) fn runs(
        &self,
        pages: &[u32],
        head: usize,
        mut entries: Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let left_in_page = self.entries_per_page - entries.start % self.entries_per_page;
            let count = Some(entries.len().min(left_in_page)).filter(|&count| count > 0)?;
            let start = self.locate(pages, head, entries.start).start;
            entries.start += count;
            Some(start..start + count * self.row.bytes())
        })
    }
}

/// One layer's share of a piece of per-request state.
#[derive(Clone, Copy, Debug)]
pub struct Slotted {
    /// Where this layer begins in slot 0.
    pub offset: usize,
    pub slot_bytes: usize,
}

impl Slotted {
    #[inline(always)]
    pub(crate) fn locate(&self, slot: u32, skipped: usize, bytes: usize) -> Range<usize> {
        let start = self.offset + slot as usize * self.slot_bytes + skipped;
        start..start + bytes
    }
}

/// A sliding window: the rows of a sequence's latest `tokens`, in a ring in its state.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub place: Slotted,
    pub tokens: usize,
    pub row: RowFormat,
}

impl Window {
    #[inline(always)]
    pub(crate) fn ring(&self) -> Ring {
        Ring { place: self.place, tokens: self.tokens, row_bytes: self.row.bytes() }
    }

    #[inline(always)]
    pub(crate) fn locate(&self, slot: u32, position: usize) -> Range<usize> {
        self.ring().locate(slot, position)
    }
}

/// Any piece of state, as a step writes it: each token replaces the oldest of `tokens` rows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ring {
    pub place: Slotted,
    pub tokens: usize,
    pub row_bytes: usize,
}

impl Ring {
    #[inline(always)]
    pub fn locate(&self, slot: u32, position: usize) -> Range<usize> {
        self.place.locate(slot, position % self.tokens * self.row_bytes, self.row_bytes)
    }
}

/// A compressor's state for a group of tokens that is not complete yet. It is a running softmax for
/// each channel: the largest gate, the sum of the weights and the weighted sum of the values.
#[derive(Clone, Copy, Debug)]
pub struct Carry {
    pub place: Slotted,
    pub group_tokens: usize,
    /// Rows are twice as wide as an entry, and their first halves go to the next group's entry.
    pub overlaps: bool,
}

impl Carry {
    pub fn bytes(entry_width: usize, overlaps: bool) -> usize {
        (1 + usize::from(overlaps)) * 3 * entry_width * size_of::<f32>()
    }

    pub(crate) fn ring(&self, entry_width: usize) -> Ring {
        Ring { place: self.place, tokens: 1, row_bytes: Self::bytes(entry_width, self.overlaps) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_rows_have_the_sizes_that_gpu_engines_use() {
        let fp8 = |width, bf16_tail| RowFormat { dtype: CacheDtype::Fp8, width, bf16_tail }.bytes();
        assert_eq!(fp8(512, 64), 584);
        assert_eq!(fp8(128, 0), 132);
    }

    #[test]
    fn offsets_pass_two_to_the_thirty_second() {
        let paged = Paged {
            offset: 0,
            page_bytes: 1 << 16,
            entries_per_page: 16,
            tokens_per_entry: 1,
            heads: 1,
            row: RowFormat { dtype: CacheDtype::F32, width: 8, bf16_tail: 0 },
        };
        assert_eq!(paged.locate(&[0, 1 << 16], 0, 17).start, (1 << 32) + 32);
    }
}
