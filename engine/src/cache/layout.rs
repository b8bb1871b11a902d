//! What a model caches, and where in memory each piece of it goes.

use std::{fmt, ops::Range};

use baton_kernels::{Paged, RowFormat, Shard, Slotted, Stripe};

use crate::LoadError;

const CACHE_LINE: usize = 64;

/// Something that a model keeps for every few tokens.
#[derive(Clone, Debug)]
pub struct PoolSpec {
    pub name: &'static str,
    /// Which of the pool's layers. They start at 0, unless this is one stage's share.
    pub layers: Range<usize>,
    pub tokens_per_entry: usize,
    pub heads: usize,
    pub row: RowFormat,
}

/// Something that a model keeps once for each request.
#[derive(Clone, Debug)]
pub struct StateSpec {
    pub name: &'static str,
    /// Which of its bytes, in the same way.
    pub bytes: Range<usize>,
}

/// All that later tokens depend on. Paging, checksums and transfer know nothing else of a model.
#[derive(Clone, Debug)]
pub struct CacheSpec {
    pub page_tokens: usize,
    pub pools: Vec<PoolSpec>,
    pub state: Vec<StateSpec>,
    /// If the upper layers write no pages: for so many tokens they must run before their state or
    /// the logits are exact.
    pub tail_tokens: Option<usize>,
}

impl CacheSpec {
    fn layer_bytes(&self, pool: &PoolSpec) -> usize {
        self.page_tokens / pool.tokens_per_entry * pool.heads * pool.row.bytes()
    }

    /// One page of every pool.
    pub fn page_bytes(&self) -> usize {
        self.pools.iter().map(|pool| pool.layers.len() * self.layer_bytes(pool)).sum()
    }

    pub fn state_bytes(&self) -> usize {
        self.state.iter().map(|state| state.bytes.len()).sum()
    }

    /// The bytes that it has of each page of each pool, and then of each piece of state.
    fn stripes(&self) -> impl Iterator<Item = Range<usize>> {
        let of_pool = |pool: &PoolSpec| {
            pool.layers.start * self.layer_bytes(pool)..pool.layers.end * self.layer_bytes(pool)
        };
        self.pools.iter().map(of_pool).chain(self.state.iter().map(|state| state.bytes.clone()))
    }
}

/// What the allocator hands out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Kind {
    Page,
    /// A running request's.
    State,
    /// A copy of a request's state at the end of a page.
    Snapshot,
}

/// All the pages of one pool, or every request's copy of one piece of state, side by side.
#[derive(Clone, Debug)]
struct Region {
    name: &'static str,
    kind: Kind,
    offset: usize,
    block_bytes: usize,
}

/// The unit of transfer and of checksums: one page of one pool, or one piece of state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    /// An index into [`Layout::names`].
    pub pool: u32,
    /// Which of its request's pages this is. State has 0, and a snapshot the pages before it.
    pub page: u32,
    pub bytes: Range<usize>,
}

impl Extent {
    pub fn ranges(extents: impl IntoIterator<Item = Self>) -> Vec<Range<usize>> {
        extents.into_iter().map(|extent| extent.bytes).collect()
    }
}

#[derive(Clone, Debug)]
pub struct Layout {
    spec: CacheSpec,
    regions: Vec<Region>,
    pages: u32,
    slots: u32,
    /// They lie after the slots, in the same regions.
    snapshots: u32,
    bytes: usize,
}

impl Layout {
    /// Space for `tokens` tokens, shared by at most `slots` requests.
    pub(crate) fn new(
        spec: CacheSpec,
        tokens: usize,
        slots: usize,
        snapshots: usize,
    ) -> Result<Self, LoadError> {
        Self::place(spec, tokens, slots, snapshots).ok_or(LoadError::CacheTooLarge(tokens))
    }

    fn place(spec: CacheSpec, tokens: usize, slots: usize, snapshots: usize) -> Option<Self> {
        let pages = u32::try_from(tokens.div_ceil(spec.page_tokens)).ok()?;
        let slots = u32::try_from(slots).ok()?;
        let snapshots = u32::try_from(snapshots).ok()?;
        let copies = slots.checked_add(snapshots)?;
        let pools = spec
            .pools
            .iter()
            .map(|p| (p.name, Kind::Page, p.layers.len() * spec.layer_bytes(p), pages));
        let state =
            spec.state.iter().map(|state| (state.name, Kind::State, state.bytes.len(), copies));
        let mut regions = Vec::new();
        let mut offset = 0usize;
        for (name, kind, block_bytes, count) in pools.chain(state) {
            regions.push(Region { name, kind, offset, block_bytes });
            let end = offset.checked_add(block_bytes.checked_mul(count as usize)?)?;
            offset = end.checked_next_multiple_of(CACHE_LINE)?;
        }
        Some(Self { spec, regions, pages, slots, snapshots, bytes: offset })
    }

    /// As many blocks as this has, of another `spec`.
    pub(crate) fn with_spec(&self, spec: CacheSpec) -> Result<Self, LoadError> {
        Self::new(spec, self.tokens(), self.slots as usize, self.snapshots as usize)
    }

    /// What this holds of `whole`, which has as many blocks.
    pub(crate) fn shard_of(&self, whole: &Self) -> Shard {
        if self.spec.stripes().eq(whole.spec.stripes()) {
            return Shard::Whole;
        }
        let stripe = |((own, all), within): ((&Region, &Region), _)| {
            let blocks =
                if all.kind == Kind::Page { self.pages } else { self.slots + self.snapshots };
            let region = all.offset..all.offset + blocks as usize * all.block_bytes;
            Stripe { region, block_bytes: all.block_bytes, within, start: own.offset }
        };
        Shard::Stripes(
            self.regions.iter().zip(&whole.regions).zip(self.spec.stripes()).map(stripe).collect(),
        )
    }

    /// The pools, then the pieces of state.
    pub fn names(&self) -> Vec<&'static str> {
        self.regions.iter().map(|region| region.name).collect()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn tokens(&self) -> usize {
        self.pages as usize * self.page_tokens()
    }

    pub fn page_tokens(&self) -> usize {
        self.spec.page_tokens
    }

    /// Whether a prefix can be resumed only where there is a snapshot.
    pub fn has_state(&self) -> bool {
        !self.spec.state.is_empty()
    }

    pub(crate) fn tail_tokens(&self) -> Option<usize> {
        self.spec.tail_tokens
    }

    pub fn pages_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.page_tokens())
    }

    pub(super) fn count(&self, kind: Kind) -> u32 {
        match kind {
            Kind::Page => self.pages,
            Kind::State => self.slots,
            Kind::Snapshot => self.snapshots,
        }
    }

    /// The bytes of the blocks `ids` in each region of their kind, with the region's number.
    pub(super) fn ranges(
        &self,
        kind: Kind,
        ids: Range<u32>,
    ) -> impl Iterator<Item = (u32, Range<usize>)> {
        let (kind, skipped) =
            if kind == Kind::Snapshot { (Kind::State, self.slots) } else { (kind, 0) };
        let regions = (0..).zip(&self.regions).filter(move |(_, region)| region.kind == kind);
        regions.filter(|(_, region)| region.block_bytes > 0).map(move |(number, region)| {
            let at = |id: u32| region.offset + (skipped + id) as usize * region.block_bytes;
            (number, at(ids.start)..at(ids.end))
        })
    }

    /// The bytes of the pages `ids` in each pool, with the pool's number.
    pub(crate) fn page_ranges(&self, ids: Range<u32>) -> impl Iterator<Item = (u32, Range<usize>)> {
        self.ranges(Kind::Page, ids)
    }

    pub(crate) fn row(&self, pool: usize) -> RowFormat {
        self.spec.pools[pool].row
    }

    /// Where the kernels find what lies `skipped` bytes into the state declared at `state`.
    pub(crate) fn slotted(&self, state: usize, skipped: usize) -> Slotted {
        let region = &self.regions[self.spec.pools.len() + state];
        Slotted {
            offset: region.offset + skipped - self.spec.state[state].bytes.start,
            slot_bytes: region.block_bytes,
        }
    }

    /// Where the kernels find one layer of the pool declared at `pool`.
    pub(crate) fn paged(&self, pool: usize, layer: usize) -> Paged {
        let spec = &self.spec.pools[pool];
        let region = &self.regions[pool];
        assert!(spec.layers.contains(&layer));
        Paged {
            offset: region.offset + (layer - spec.layers.start) * self.spec.layer_bytes(spec),
            page_bytes: region.block_bytes,
            entries_per_page: self.page_tokens() / spec.tokens_per_entry,
            tokens_per_entry: spec.tokens_per_entry,
            heads: spec.heads,
            row: spec.row,
        }
    }
}

/// What two workers must agree on; the size of the KV cache is no part of it.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} tokens", self.page_tokens())?;
        self.regions
            .iter()
            .try_for_each(|region| write!(f, ", {} {} B", region.name, region.block_bytes))
    }
}

impl Layout {
    /// Four tokens to a page, with two pools and a piece of state, for tests that have no model.
    #[doc(hidden)]
    pub fn tiny(pages: u16, slots: u8) -> Option<Self> {
        let row = RowFormat { dtype: baton_kernels::CacheDtype::F32, width: 2, bf16_tail: 0 };
        let pool = |name| PoolSpec { name, layers: 0..2, tokens_per_entry: 1, heads: 1, row };
        let state = vec![StateSpec { name: "window", bytes: 0..24 }];
        let spec = CacheSpec {
            page_tokens: 4,
            pools: vec![pool("kv"), pool("index_k")],
            state,
            tail_tokens: None,
        };
        Self::place(spec, 4 * usize::from(pages), slots.into(), slots.into())
    }
}
