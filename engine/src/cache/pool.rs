//! Hands out pages and state slots, each to one owner, and takes them back when it drops them.

use std::{collections::BTreeSet, sync::Arc};

use baton_kernels::Replicas;
use parking_lot::Mutex;

use super::layout::{Extent, Kind, Layout};

/// Free pages of each region stay resident up to this size, so that light traffic takes no faults.
const WARM_BYTES: usize = 16 << 20;

/// How many pages are in each condition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub total: usize,
    pub free: usize,
    pub in_use: usize,
    pub quarantined: usize,
}

/// Ids are taken lowest first, which keeps a request's pages adjacent and the rest untouched.
#[derive(Default)]
struct FreeList {
    returned: BTreeSet<u32>,
    /// Every id from here on is free, and none of them is in `returned`.
    unused_from: u32,
    /// No id from here on has been handed out since memory was last trimmed.
    untouched_from: u32,
}

impl FreeList {
    fn taken(&self) -> usize {
        self.unused_from as usize - self.returned.len()
    }

    fn take(&mut self) -> u32 {
        self.returned.pop_first().unwrap_or_else(|| {
            self.unused_from += 1;
            self.untouched_from = self.untouched_from.max(self.unused_from);
            self.unused_from - 1
        })
    }

    fn give_back(&mut self, id: u32) {
        self.returned.insert(id);
        while self.unused_from > 0 && self.returned.remove(&(self.unused_from - 1)) {
            self.unused_from -= 1;
        }
    }
}

#[derive(Default)]
struct Books {
    /// Indexed by [`Kind`].
    free: [FreeList; 2],
    quarantined_pages: usize,
}

struct Shared {
    layout: Layout,
    memory: Replicas,
    blank_byte: u8,
    books: Mutex<Books>,
}

#[derive(Clone)]
pub struct PagePool(Arc<Shared>);

/// The one owner of a page, in every pool, or of a request's state.
pub(super) struct Block {
    pub pool: PagePool,
    pub kind: Kind,
    pub id: u32,
    /// Which of its request's pages this is; 0 for state.
    pub ordinal: u32,
}

/// The pages and state for `tokens` tokens, which nobody has written or been told of.
pub struct Reserved {
    pub(super) tokens: usize,
    pub(super) pages: Vec<Block>,
    pub(super) state: Block,
}

impl PagePool {
    pub fn new(layout: Layout, memory: Replicas, blank_byte: u8) -> Self {
        Self(Arc::new(Shared { layout, memory, blank_byte, books: Mutex::default() }))
    }

    pub fn layout(&self) -> &Layout {
        &self.0.layout
    }

    pub fn usage(&self) -> Usage {
        let (books, total) = (self.0.books.lock(), self.layout().count(Kind::Page) as usize);
        let (taken, quarantined) =
            (books.free[Kind::Page as usize].taken(), books.quarantined_pages);
        Usage { total, free: total - taken, in_use: taken - quarantined, quarantined }
    }

    /// Takes everything for `tokens` tokens if `spare_pages` would still be free, or else nothing.
    pub fn reserve(&self, tokens: usize, spare_pages: usize) -> Option<Reserved> {
        let pages = self.layout().pages_for(tokens);
        let books = &mut *self.0.books.lock();
        if self.free(books, Kind::Page) < pages + spare_pages || self.free(books, Kind::State) == 0
        {
            return None;
        }
        let pages = (0..pages as u32).map(|page| self.take(books, Kind::Page, page)).collect();
        Some(Reserved { tokens, pages, state: self.take(books, Kind::State, 0) })
    }

    pub(super) fn take_page(&self, ordinal: u32) -> Option<Block> {
        let books = &mut *self.0.books.lock();
        (self.free(books, Kind::Page) > 0).then(|| self.take(books, Kind::Page, ordinal))
    }

    /// Gives the memory of unused pages back to the system.
    pub(crate) fn trim(&self) {
        // The lock keeps the pages unused until they have been discarded.
        let mut books = self.0.books.lock();
        for (kind, list) in [Kind::Page, Kind::State].into_iter().zip(&mut books.free) {
            let unused = self.layout().ranges(kind, list.unused_from..list.untouched_from);
            for ((_, unused), (_, region)) in unused.zip(self.layout().ranges(kind, 0..0)) {
                let start = unused.start.max(region.start + WARM_BYTES);
                if start < unused.end {
                    self.0.memory.discard(start..unused.end);
                }
            }
            list.untouched_from = list.unused_from;
        }
    }

    pub fn memory(&self) -> &Replicas {
        &self.0.memory
    }

    pub(super) fn count_quarantined(&self, change: isize) {
        let count = &mut self.0.books.lock().quarantined_pages;
        *count = count.strict_add_signed(change);
    }

    fn free(&self, books: &Books, kind: Kind) -> usize {
        self.layout().count(kind) as usize - books.free[kind as usize].taken()
    }

    fn take(&self, books: &mut Books, kind: Kind, ordinal: u32) -> Block {
        Block { pool: self.clone(), kind, id: books.free[kind as usize].take(), ordinal }
    }
}

impl Block {
    pub fn extents(&self) -> impl Iterator<Item = Extent> {
        let ranges = self.pool.layout().ranges(self.kind, self.id..self.id + 1);
        ranges.map(|(pool, bytes)| Extent { pool, page: self.ordinal, bytes })
    }

    /// Wipes what an earlier request left, so that it cannot travel in this one's unused rows.
    pub fn blank(&self) {
        let shared = &self.pool.0;
        self.extents().for_each(|extent| shared.memory.fill(extent.bytes, shared.blank_byte));
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.pool.0.books.lock().free[self.kind as usize].give_back(self.id);
    }
}

impl Reserved {
    /// Every part, page by page and then the state: the order of a manifest.
    pub fn extents(&self) -> Vec<Extent> {
        self.pages.iter().chain([&self.state]).flat_map(Block::extents).collect()
    }

    pub fn pages(&self) -> usize {
        self.pages.len()
    }
}

#[cfg(test)]
impl PagePool {
    pub(crate) fn tiny(pages: usize, slots: usize) -> (Self, Arc<dyn baton_kernels::CacheMemory>) {
        let layout = Layout::tiny(pages as u8, slots as u8).unwrap();
        let memory = Arc::new(baton_kernels::HostMemory::private(layout.bytes()).unwrap());
        (Self::new(layout, Replicas::single(memory.clone()), 0), memory)
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn no_byte_has_two_owners_and_every_page_comes_back() {
        let (pool, _) = PagePool::tiny(20, 6);
        let (mut random, mut held) = (rand_chacha::ChaCha8Rng::seed_from_u64(1), Vec::new());
        for _ in 0..2000 {
            match pool.reserve(random.random_range(0..30), 0) {
                Some(reserved) => held.push(reserved),
                None => drop(held.swap_remove(random.random_range(0..held.len()))),
            }
            let mut bytes: Vec<_> =
                held.iter().flat_map(Reserved::extents).map(|e| e.bytes).collect();
            bytes.sort_by_key(|range| range.start);
            assert!(bytes.windows(2).all(|pair| pair[0].end <= pair[1].start));
            assert!(bytes.iter().all(|range| range.end <= pool.layout().bytes()));
            assert_eq!(pool.usage().in_use, held.iter().map(Reserved::pages).sum::<usize>());
        }
        held.clear();
        assert_eq!(pool.usage(), Usage { total: 20, free: 20, in_use: 0, quarantined: 0 });
    }
}
