//! A real KV cache, over bytes that know which room may write them.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use baton_engine::{Exposed, Extent, KvCache, Layout, Quarantined, Reserved, Tiers, Verified};
use baton_kernels::{CacheMemory, Replicas};
use baton_transfer::room::{Part, ReceiveBuffer};
use baton_worker::Incoming;
use parking_lot::Mutex;

use crate::world::{Defect, World};

const INDEX_K: u32 = 1;

pub struct Memory {
    pub world: Arc<World>,
    pub cache: KvCache,
    pub bytes: Arc<Bytes>,
    pub pages: usize,
    /// By number. A room whose pages were given back has no entry.
    rooms: Mutex<BTreeMap<u64, Room>>,
    abandoned: AtomicBool,
}

struct Room {
    stage: Stage,
    /// Empty once they are verified, and so the request's.
    ranges: Vec<Range<usize>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Reserved,
    Exposed,
    Quarantined,
    Verified,
}

pub struct Bytes(pub Mutex<Vec<u8>>);

/// A room's entry in [`Memory`]. It must go no later than the room's pages do.
pub struct Lease {
    memory: Arc<Memory>,
    room: u64,
}

impl Memory {
    pub fn new(world: &Arc<World>, pages: usize, slots: usize) -> Arc<Self> {
        let layout = Layout::tiny(pages as u16, slots as u8).unwrap();
        let bytes = Arc::new(Bytes(vec![0; layout.bytes()].into()));
        let replicas = Replicas::single(bytes.clone());
        let (cache, ..) = KvCache::new(layout, replicas, 0xFF, Tiers::default(), drop);
        let rooms = Mutex::default();
        Arc::new(Self { world: world.clone(), cache, bytes, pages, rooms, abandoned: false.into() })
    }

    pub fn watch(self: &Arc<Self>, room: u64, pages: Reserved) -> Watched {
        let ranges = Extent::ranges(pages.extents());
        let is_free = ranges.iter().all(|range| !self.is_in_a_room(range));
        self.world.require(is_free, "a page has two owners");
        self.rooms.lock().insert(room, Room { stage: Stage::Reserved, ranges });
        Watched(Incoming(pages), Lease { memory: self.clone(), room })
    }

    /// Its process has died, so what a peer still writes into it harms nobody.
    pub fn abandon(&self) {
        self.abandoned.store(true, Relaxed);
    }

    pub fn len(&self) -> usize {
        self.cache.layout().bytes()
    }

    pub fn is_all_free(&self) -> bool {
        self.cache.available() == self.cache.capacity() && self.cache.usage().quarantined == 0
    }

    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        self.bytes.0.lock()[range].into()
    }

    pub fn words<const N: usize>(&self, start: usize) -> [u64; N] {
        let bytes = self.bytes.0.lock();
        let (words, _) = bytes[start..].as_chunks();
        std::array::from_fn(|at| u64::from_le_bytes(words[at]))
    }

    /// What a step writes.
    pub fn write(&self, at: usize, bytes: &[u8]) {
        let is_in_a_room = self.is_in_a_room(&(at..at + bytes.len()));
        self.world.require(!is_in_a_room, "a step wrote a room's pages");
        self.bytes.copy_in(&[(at, bytes)]);
    }

    /// What the data plane writes.
    pub fn land(&self, room: u64, at: usize, bytes: &[u8]) {
        if self.abandoned.load(Relaxed) {
            return;
        }
        let violation = match self.rooms.lock().get(&room).map(|room| room.stage) {
            Some(Stage::Exposed) => None,
            Some(Stage::Quarantined) => {
                self.world.tell("a late write landed in quarantine", None);
                None
            }
            Some(Stage::Verified) => Some("a write landed after its room's pages were verified"),
            Some(Stage::Reserved) => Some("a write landed on unexposed pages"),
            None => Some("a write landed on pages that had been given back"),
        };
        if let Some(violation) = violation {
            self.world.require(false, violation);
        }
        self.bytes.copy_in(&[(at, bytes)]);
    }

    fn is_in_a_room(&self, range: &Range<usize>) -> bool {
        let overlaps = |other: &Range<usize>| other.start < range.end && range.start < other.end;
        self.rooms.lock().values().any(|room| room.ranges.iter().any(overlaps))
    }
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

impl Lease {
    fn enter(&self, stage: Stage) {
        self.memory.rooms.lock().entry(self.room).and_modify(|room| room.stage = stage);
    }

    fn has(&self, defect: Defect) -> bool {
        self.memory.world.defect == Some(defect)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut rooms = self.memory.rooms.lock();
        match rooms.get_mut(&self.room) {
            Some(Room { stage: Stage::Verified, ranges }) => ranges.clear(),
            _ => drop(rooms.remove(&self.room)),
        }
    }
}

/// The decode worker's own [`Incoming`], with each change of stage noted.
pub struct Watched(Incoming, Lease);

impl ReceiveBuffer for Watched {
    type Exposed = (Exposed, Vec<Part>, Lease);
    type Verified = Verified;
    type Quarantined = Option<(Quarantined, Lease)>;

    fn parts(&self) -> Vec<Part> {
        self.0.parts()
    }

    fn expose(self) -> Self::Exposed {
        let parts = self.parts();
        self.1.enter(Stage::Exposed);
        (self.0.expose(), parts, self.1)
    }

    fn check(
        (pages, parts, lease): Self::Exposed,
        expected: &[u32],
    ) -> (Vec<u32>, Result<Self::Verified, Self::Exposed>) {
        let mut expected = expected.to_vec();
        for (part, expected) in parts.iter().zip(&mut expected) {
            if part.pool == INDEX_K && lease.has(Defect::IndexKeysUnchecked) {
                *expected = lease.memory.bytes.checksums(std::slice::from_ref(&part.bytes))[0];
            }
        }
        match Incoming::check(pages, &expected) {
            (found, Ok(verified)) => {
                lease.enter(Stage::Verified);
                (found, Ok(verified))
            }
            (found, Err(exposed)) => (found, Err((exposed, parts, lease))),
        }
    }

    fn quarantine((pages, _, lease): Self::Exposed) -> Self::Quarantined {
        lease.enter(Stage::Quarantined);
        if !lease.has(Defect::QuarantineEndsOnTimer) {
            return Some((Incoming::quarantine(pages), lease));
        }
        tokio::spawn(async {
            tokio::time::sleep(Duration::from_secs(5)).await;
            Self::release(Some((Incoming::quarantine(pages), lease)));
        });
        None
    }

    fn release(pages: Self::Quarantined) {
        if let Some((pages, _)) = pages {
            Incoming::release(pages);
        }
    }
}
