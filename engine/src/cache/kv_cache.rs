//! Hands out pages, state and snapshots, and takes each back when its last holder drops it.

use std::{
    iter::Sum,
    ops::{Index, IndexMut, Range},
    sync::{Arc, mpsc::SyncSender},
};

use baton_kernels::{Edit, Replicas};
use parking_lot::Mutex;
use tokio::sync::broadcast;

use super::{
    Change, Copier, Damage, Miss, Sealed, Tiers, Writer,
    allocator::BlockAllocator,
    directory::Directory,
    layout::{Extent, Kind, Layout},
    pending::PendingPrefixes,
    writer::{self, Task},
};

/// Free pages of each region stay resident up to this size, so that light traffic takes no faults.
const WARM_BYTES: usize = 16 << 20;
const KINDS: [Kind; 3] = [Kind::Page, Kind::State, Kind::Snapshot];

/// How many pages are in each condition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub total: usize,
    pub free: usize,
    /// Kept for later requests, and evicted when a page is needed.
    pub cached: usize,
    pub in_use: usize,
    pub quarantined: usize,
}

/// A number of blocks of each kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Blocks {
    pub pages: usize,
    /// Each holds the state of one running request.
    pub slots: usize,
    pub snapshots: usize,
}

/// No [`Block`] may be dropped while this is locked.
pub(super) struct Bookkeeping {
    allocators: [BlockAllocator; 3],
    pub pending: PendingPrefixes,
    quarantined_pages: usize,
}

pub(super) struct Shared {
    layout: Layout,
    memory: Replicas,
    blank_byte: u8,
    pub directory: Arc<Directory>,
    pub bookkeeping: Mutex<Bookkeeping>,
    pub tiers: Arc<Tiers>,
    pub offers: SyncSender<Task<Sealed>>,
    pub on_damage: Arc<dyn Fn(Damage) + Send + Sync>,
}

#[derive(Clone)]
pub struct KvCache(pub(super) Arc<Shared>);

/// One holder of a page, in every pool, or of a request's state or a snapshot of it.
pub(super) struct Block {
    pub cache: KvCache,
    pub kind: Kind,
    pub id: u32,
    /// As in [`Extent::page`].
    pub ordinal: u32,
}

impl KvCache {
    /// The copier and the writer fill the lower tiers, and must be run if there are any.
    pub fn new(
        layout: Layout,
        memory: Replicas,
        blank_byte: u8,
        tiers: Tiers,
        on_damage: impl Fn(Damage) + Send + Sync + 'static,
    ) -> (Self, Copier, Writer) {
        let tiers = Arc::new(tiers);
        let (offers, copier, writer) = writer::stages(&layout, &tiers);
        (
            Self::empty(layout, memory, blank_byte, tiers, offers, Arc::new(on_damage)),
            copier,
            writer,
        )
    }

    /// Another data-parallel rank's cache, above the same lower tiers.
    pub(crate) fn sibling(&self, memory: Replicas) -> Self {
        let Shared { layout, blank_byte, tiers, offers, on_damage, .. } = &*self.0;
        Self::empty(
            layout.clone(),
            memory,
            *blank_byte,
            tiers.clone(),
            offers.clone(),
            on_damage.clone(),
        )
    }

    fn empty(
        layout: Layout,
        memory: Replicas,
        blank_byte: u8,
        tiers: Arc<Tiers>,
        offers: SyncSender<Task<Sealed>>,
        on_damage: Arc<dyn Fn(Damage) + Send + Sync>,
    ) -> Self {
        let directory = tiers.directory.clone();
        let allocators =
            KINDS.map(|kind| BlockAllocator::new(layout.count(kind), directory.clone()));
        let bookkeeping =
            Bookkeeping { allocators, pending: PendingPrefixes::default(), quarantined_pages: 0 }
                .into();
        let shared = Arc::new(Shared {
            layout,
            memory,
            blank_byte,
            directory,
            bookkeeping,
            tiers,
            offers,
            on_damage,
        });
        shared.tiers.caches.lock().push(Arc::downgrade(&shared));
        Self(shared)
    }

    pub fn layout(&self) -> &Layout {
        &self.0.layout
    }

    pub fn memory(&self) -> &Replicas {
        &self.0.memory
    }

    pub fn usage(&self) -> Usage {
        let total = self.capacity().pages;
        let bookkeeping = self.0.bookkeeping.lock();
        let free = bookkeeping[Kind::Page].free();
        let cached = bookkeeping[Kind::Page].idle();
        let quarantined = bookkeeping.quarantined_pages;
        Usage { total, free, cached, in_use: total - free - cached - quarantined, quarantined }
    }

    pub fn capacity(&self) -> Blocks {
        Blocks::count(|kind| self.layout().count(kind) as usize)
    }

    /// The blocks that are free, or that hold only cached prefixes which nobody is using.
    pub fn available(&self) -> Blocks {
        let bookkeeping = self.0.bookkeeping.lock();
        Blocks::count(|kind| bookkeeping[kind].available())
    }

    /// The tags of what is cached in any tier, and the changes to them from now on.
    pub fn follow(&self) -> (Vec<u64>, broadcast::Receiver<Change>) {
        self.0.directory.follow()
    }

    /// Empties the device's cache. Running requests keep what they hold.
    pub(crate) fn forget_all(&self) {
        self.0.directory.explain_all(Miss::Flushed);
        self.0.bookkeeping.lock().allocators.iter_mut().for_each(BlockAllocator::forget_all);
    }

    pub(super) fn take(&self, kind: Kind, ordinal: usize) -> Option<Block> {
        let bookkeeping = &mut *self.0.bookkeeping.lock();
        (bookkeeping[kind].available() > 0).then(|| self.take_from(bookkeeping, kind, ordinal))
    }

    pub(super) fn take_from(
        &self,
        bookkeeping: &mut Bookkeeping,
        kind: Kind,
        ordinal: usize,
    ) -> Block {
        Block { cache: self.clone(), kind, id: bookkeeping[kind].take(), ordinal: ordinal as u32 }
    }

    /// Gives the memory of unused pages back to the system.
    pub(crate) fn trim(&self) {
        // The lock keeps the pages unused until they have been discarded.
        let mut bookkeeping = self.0.bookkeeping.lock();
        for kind in KINDS {
            let unused = self.layout().ranges(kind, bookkeeping[kind].trim());
            for ((_, unused), (_, region)) in unused.zip(self.layout().ranges(kind, 0..0)) {
                let start = unused.start.max(region.start + WARM_BYTES);
                if start < unused.end {
                    self.0.memory.discard(start..unused.end);
                }
            }
        }
    }

    pub(super) fn count_quarantined(&self, change: isize) {
        let count = &mut self.0.bookkeeping.lock().quarantined_pages;
        *count = count.strict_add_signed(change);
    }
}

impl Blocks {
    fn count(of_kind: impl Fn(Kind) -> usize) -> Self {
        let [pages, slots, snapshots] = KINDS.map(of_kind);
        Self { pages, slots, snapshots }
    }

    pub(crate) fn fits_in(self, limit: Self) -> bool {
        self.pages <= limit.pages && self.slots <= limit.slots && self.snapshots <= limit.snapshots
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, more| Self {
            total: sum.total + more.total,
            free: sum.free + more.free,
            cached: sum.cached + more.cached,
            in_use: sum.in_use + more.in_use,
            quarantined: sum.quarantined + more.quarantined,
        })
    }
}

impl Sum for Blocks {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, more| Self {
            pages: sum.pages + more.pages,
            slots: sum.slots + more.slots,
            snapshots: sum.snapshots + more.snapshots,
        })
    }
}

impl Index<Kind> for Bookkeeping {
    type Output = BlockAllocator;

    fn index(&self, kind: Kind) -> &BlockAllocator {
        &self.allocators[kind as usize]
    }
}

impl IndexMut<Kind> for Bookkeeping {
    fn index_mut(&mut self, kind: Kind) -> &mut BlockAllocator {
        &mut self.allocators[kind as usize]
    }
}

impl Block {
    pub fn extents(&self) -> impl Iterator<Item = Extent> {
        let ranges = self.cache.layout().ranges(self.kind, self.id..self.id + 1);
        ranges.map(|(pool, bytes)| Extent { pool, page: self.ordinal, bytes })
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.extents().map(|extent| extent.bytes)
    }

    /// The edits that wipe it.
    pub fn blanking(&self) -> impl Iterator<Item = Edit> {
        self.ranges().map(|bytes| Edit::Fill { bytes, byte: self.cache.0.blank_byte })
    }

    /// The edits that make `other` a copy of it.
    pub fn copying_to(&self, other: &Self) -> impl Iterator<Item = Edit> {
        self.ranges().zip(other.ranges()).map(|(from, to)| Edit::Copy { from, to: to.start })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.cache.0.bookkeeping.lock()[self.kind].give_back(self.id);
    }
}

#[cfg(test)]
impl KvCache {
    pub(crate) fn tiny(pages: usize, slots: usize) -> (Self, Arc<dyn baton_kernels::CacheMemory>) {
        let layout = Layout::tiny(pages as u16, slots as u8).unwrap();
        let memory = Arc::new(baton_kernels::HostMemory::private(layout.bytes()).unwrap());
        (Self::new(layout, Replicas::single(memory.clone()), 0, Tiers::default(), drop).0, memory)
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::Reserved;

    #[test]
    fn no_byte_has_two_owners_and_every_page_comes_back() {
        let (cache, _) = KvCache::tiny(20, 6);
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let mut held = Vec::new();
        for _ in 0..2000 {
            match cache.reserve(random.random_range(0..30)) {
                Some(reserved) => held.push(reserved),
                None => drop(held.swap_remove(random.random_range(0..held.len()))),
            }
            let mut bytes = Extent::ranges(held.iter().flat_map(Reserved::extents));
            bytes.sort_by_key(|range| range.start);
            assert!(bytes.windows(2).all(|pair| pair[0].end <= pair[1].start));
            assert!(bytes.iter().all(|range| range.end <= cache.layout().bytes()));
            assert_eq!(cache.usage().in_use, held.iter().map(Reserved::pages).sum::<usize>());
        }
        held.clear();
        assert_eq!(cache.usage(), Usage { total: 20, free: 20, ..Usage::default() });
    }
}
