//! A real page pool over bytes that know whose they are.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use baton_engine::{
    AllocationRequest, CacheMemory, Exposed, Extent, KvCache, Layout, Lookup, Purpose, Quarantined,
    Replicas, Reserved, Tiers, Verified,
};
use baton_transfer::room::{Landing, Part};
use baton_worker::Incoming;
use parking_lot::Mutex;

use crate::world::{Defect, World};

const INDEX_K: u32 = 1;

pub struct Memory {
    pub world: Arc<World>,
    pub pool: KvCache,
    bytes: Arc<Bytes>,
    /// The request that was last given each byte.
    owners: Mutex<Vec<Option<u32>>>,
    /// By request.
    stages: Mutex<Vec<Stage>>,
    abandoned: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Gone,
    Reserved,
    Exposed,
    Quarantined,
    Verified,
}

pub struct Bytes(pub Mutex<Vec<u8>>);

/// A request's hold on its bytes. It must go no later than its pages do.
pub struct Claim {
    memory: Arc<Memory>,
    request: u32,
}

impl Memory {
    pub fn new(world: &Arc<World>, pages: u8) -> Arc<Self> {
        let layout = Layout::tiny(pages, 4).unwrap();
        let (bytes, owners) =
            (Arc::new(Bytes(vec![0; layout.bytes()].into())), vec![None; layout.bytes()]);
        let (pool, stages) = (
            KvCache::new(layout, Replicas::single(bytes.clone()), 0xFF, Tiers::default(), drop).0,
            vec![Stage::Gone; 64].into(),
        );
        Arc::new(Self {
            world: world.clone(),
            pool,
            bytes,
            owners: owners.into(),
            stages,
            abandoned: false.into(),
        })
    }

    /// Waits for pages, as the scheduler would.
    pub async fn reserve(
        self: &Arc<Self>,
        request: u32,
        tokens: usize,
    ) -> Option<(Reserved, Claim)> {
        let need = AllocationRequest {
            root: baton_prefix::Key([request as u8; 32]),
            keys: [].into(),
            tokens,
            purpose: Purpose::Compute,
        };
        for _ in 0..60 {
            if let Some(reserved) =
                self.pool.allocate(&need, 0, Lookup::Nothing).ok().and_then(|claim| claim.load())
            {
                let mut owners = self.owners.lock();
                for Extent { bytes, .. } in reserved.extents() {
                    let held = |owner: &Option<u32>| {
                        owner.is_some_and(|owner| self.stage(owner) != Stage::Gone)
                    };
                    self.world
                        .require(!owners[bytes.clone()].iter().any(held), "a page has two owners");
                    owners[bytes].fill(Some(request));
                }
                let claim = Claim { memory: self.clone(), request };
                claim.enter(Stage::Reserved);
                return Some((reserved, claim));
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        None
    }

    /// Its process has died, so what a peer still writes into it harms nobody.
    pub fn abandon(&self) {
        self.abandoned.store(true, Relaxed);
    }

    pub fn len(&self) -> usize {
        self.owners.lock().len()
    }

    pub fn is_all_free(&self) -> bool {
        let usage = self.pool.usage();
        usage.free + usage.cached == usage.total && usage.quarantined == 0
    }

    pub fn compute(&self, request: u32, extent: &Extent) {
        self.bytes.0.lock()[extent.bytes.clone()].copy_from_slice(&contents(request, extent));
    }

    pub fn holds_what_was_computed(&self, request: u32, extents: &[Extent]) -> bool {
        extents
            .iter()
            .all(|part| self.bytes.0.lock()[part.bytes.clone()] == contents(request, part))
    }

    /// What the link reads.
    pub fn read(&self, request: u32, range: Range<usize>) -> Vec<u8> {
        self.world
            .require(self.is_of(request, range.clone()), "a put read another request's pages");
        self.bytes.0.lock()[range].into()
    }

    /// What the link writes.
    pub fn land(&self, request: u32, at: usize, bytes: &[u8]) {
        if self.abandoned.load(Relaxed) {
            return;
        }
        let range = at..at + bytes.len();
        self.world.require(
            self.is_of(request, range.clone()),
            "a write landed on another request's pages",
        );
        match self.stage(request) {
            Stage::Exposed => {}
            Stage::Quarantined => {
                self.world.tell("a late write landed in quarantine", Some(request))
            }
            Stage::Verified => {
                self.world.require(false, "a write landed after its room's pages were verified")
            }
            Stage::Reserved | Stage::Gone => {
                self.world.require(false, "a write landed on unexposed pages")
            }
        }
        self.bytes.0.lock()[range].copy_from_slice(bytes);
    }

    fn is_of(&self, request: u32, range: Range<usize>) -> bool {
        self.owners.lock()[range].iter().all(|&owner| owner == Some(request))
    }

    fn stage(&self, request: u32) -> Stage {
        self.stages.lock()[request as usize]
    }
}

fn contents(request: u32, Extent { pool, page, bytes }: &Extent) -> Vec<u8> {
    let seed = u64::from(request) << 40 | u64::from(*pool) << 32 | u64::from(*page) << 16;
    (0..bytes.len() as u64)
        .map(|at| ((seed | at).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8)
        .collect()
}

impl CacheMemory for Bytes {
    fn checksums(&self, ranges: &[Range<usize>]) -> Vec<u32> {
        ranges.iter().map(|range| crc32fast::hash(&self.0.lock()[range.clone()])).collect()
    }

    fn fill(&self, range: Range<usize>, byte: u8) {
        self.0.lock()[range].fill(byte);
    }

    fn copy_out(&self, copies: &mut [(usize, &mut [u8])]) {
        copies
            .iter_mut()
            .for_each(|(at, to)| to.copy_from_slice(&self.0.lock()[*at..][..to.len()]));
    }

    fn copy_in(&self, copies: &[(usize, &[u8])]) {
        copies
            .iter()
            .for_each(|&(at, from)| self.0.lock()[at..][..from.len()].copy_from_slice(from));
    }

    fn copy_within(&self, from: Range<usize>, to: usize) {
        self.0.lock().copy_within(from, to);
    }

    fn discard(&self, range: Range<usize>) {
        self.fill(range, 0);
    }
}

impl Claim {
    fn enter(&self, stage: Stage) {
        self.memory.stages.lock()[self.request as usize] = stage;
    }

    fn has(&self, defect: Defect) -> bool {
        self.memory.world.defect == Some(defect)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.enter(Stage::Gone);
    }
}

/// The decode worker's own [`Incoming`], with each change of stage noted.
pub struct Watched(pub Incoming, pub Claim);

impl Landing for Watched {
    type Exposed = (Exposed, Vec<Part>, Claim);
    type Verified = (Verified, Claim);
    type Quarantined = Option<(Quarantined, Claim)>;

    fn parts(&self) -> Vec<Part> {
        self.0.parts()
    }

    fn expose(self) -> Self::Exposed {
        let parts = self.parts();
        self.1.enter(Stage::Exposed);
        (self.0.expose(), parts, self.1)
    }

    fn check(
        (pages, parts, claim): Self::Exposed,
        expected: &[u32],
    ) -> (Vec<u32>, Result<Self::Verified, Self::Exposed>) {
        let mut expected = expected.to_vec();
        for (part, expected) in parts.iter().zip(&mut expected) {
            if part.pool == INDEX_K && claim.has(Defect::IndexKeysUnchecked) {
                *expected = claim.memory.bytes.checksums(std::slice::from_ref(&part.bytes))[0];
            }
        }
        match Incoming::check(pages, &expected) {
            (found, Ok(verified)) => {
                claim.enter(Stage::Verified);
                (found, Ok((verified, claim)))
            }
            (found, Err(exposed)) => (found, Err((exposed, parts, claim))),
        }
    }

    fn quarantine((pages, _, claim): Self::Exposed) -> Self::Quarantined {
        claim.enter(Stage::Quarantined);
        if !claim.has(Defect::QuarantineEndsOnTimer) {
            return Some((Incoming::quarantine(pages), claim));
        }
        tokio::spawn(async {
            tokio::time::sleep(Duration::from_secs(5)).await;
            Self::release(Some((Incoming::quarantine(pages), claim)));
        });
        None
    }

    fn release(pages: Self::Quarantined) {
        pages.into_iter().for_each(|(pages, _)| Incoming::release(pages));
    }
}
