//! One worker's cache through all its tiers, on a device and stores that cannot be trusted.
//!
//! Requests are branches of one tree of conversations. Each page and each state is a known function
//! of the tokens before it, so whatever a request is given can be checked.

use std::{collections::BTreeMap, io, ops::Range, sync::Arc};

use baton_engine::{parts::*, *};
use baton_kernels::{CacheMemory, Edit, Replicas};
use baton_prefix::Key;
use parking_lot::Mutex;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::memory::Bytes;

const PAGE_TOKENS: usize = 4;
const ROOT: Key = Key([1; 32]);
/// An item is a header and two parts of 64 bytes, or one of 24.
const HOST_BYTES: u64 = 2500;
const DISK_BYTES: u64 = 6000;

/// What happened, and what should not have.
#[derive(Default, PartialEq, Debug)]
pub struct Tale {
    pub events: Vec<&'static str>,
    pub violations: Vec<&'static str>,
}

struct Fate {
    random: Mutex<ChaCha8Rng>,
    fault_rate: f64,
    /// A planted defect: the CRCs of index keys do not depend on them.
    skips_index_keys: bool,
    tale: Mutex<Tale>,
}

struct Device {
    fate: Arc<Fate>,
    bytes: Bytes,
    index_keys: Range<usize>,
    /// Copies of index keys that were said to be done, and were not.
    late: Mutex<Vec<(usize, Vec<u8>)>>,
}

#[derive(Clone)]
struct FlakyStore(Arc<Fate>, &'static str, Arc<Mutex<BTreeMap<Name, Vec<u8>>>>);

enum Stage {
    Waiting,
    Matched(Box<PrefixMatch>),
    Running(Box<BlockTable>, Extent),
}

struct Request {
    tokens: Vec<u32>,
    need: AllocationRequest,
    stage: Stage,
}

struct Node {
    cache: KvCache,
    device: Arc<Device>,
    copier: Copier,
    writer: Writer,
    requests: Vec<Request>,
}

impl Fate {
    fn below(&self, limit: usize) -> usize {
        self.random.lock().random_range(0..limit)
    }

    fn strikes(&self) -> bool {
        self.random.lock().random_bool(self.fault_rate)
    }

    fn flip_a_bit(&self, bytes: &mut [u8]) {
        bytes[self.below(bytes.len())] ^= 1 << self.below(8);
    }

    fn tell(&self, event: &'static str) {
        self.tale.lock().events.push(event);
    }

    fn require(&self, holds: bool, violation: &'static str) {
        self.tale.lock().violations.extend((!holds).then_some(violation));
    }
}

fn contents(tokens: &[u32], part: &Extent) -> Vec<u8> {
    ROOT.then(tokens).then(&[part.pool]).0.into_iter().cycle().take(part.bytes.len()).collect()
}

pub fn simulate(seed: u64, skips_index_keys: bool) -> Tale {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let fault_rate = if random.random() { random.random_range(0.0..0.2) } else { 0.0 };
    let fate = Arc::new(Fate {
        random: random.into(),
        fault_rate,
        skips_index_keys,
        tale: Mutex::default(),
    });
    let disk = FlakyStore(fate.clone(), "a page came from disk", Arc::default());
    let mut node = Node::start(&disk);
    for _ in 0..250 {
        match fate.below(100) {
            0 => node = Node::start(&disk),
            1..20 if node.requests.len() < 4 => node.requests.push(Request::new(&fate)),
            20..35 => while node.copier.turn(false) && fate.below(8) > 0 {},
            35..45 => while node.writer.turn(false) && fate.below(8) > 0 {},
            45..55 => node.device.misbehave(),
            _ if node.requests.is_empty() => {}
            _ => {
                let request = node.requests.swap_remove(fate.below(node.requests.len()));
                let request = node.advance(request).filter(|_| fate.below(40) > 0);
                node.requests.extend(request);
            }
        }
        fate.require(
            disk.2.lock().values().map(Vec::len).sum::<usize>() as u64 <= DISK_BYTES,
            "the disk tier outgrew its bound",
        );
    }
    node.requests.clear();
    while node.copier.turn(false) {}
    fate.require(node.cache.usage().in_use == 0, "pages have leaked");
    node.cache.clear(std::time::Duration::ZERO);
    while node.copier.turn(false) || node.writer.turn(false) {}
    fate.require(
        node.cache.usage().cached == 0 && node.cache.follow().0.is_empty(),
        "an emptied cache lists pages",
    );
    std::mem::take(&mut *fate.tale.lock())
}

impl Request {
    fn new(fate: &Fate) -> Self {
        let page = |_| [fate.below(5) as u32 / 3; PAGE_TOKENS];
        let tokens = Vec::from_iter((0..6).flat_map(page).take(1 + fate.below(23)));
        // What follows the prompt stands for a reply.
        let prompt = &tokens[..tokens.len() - fate.below(tokens.len().min(6))];
        let receives = fate.below(3) == 0;
        let purpose = if receives { Purpose::Receive } else { Purpose::Compute };
        let need = AllocationRequest {
            root: ROOT,
            keys: ROOT.chain(prompt, PAGE_TOKENS).into(),
            tokens: prompt.len(),
            purpose,
            is_background: false,
        };
        Self { tokens, need, stage: Stage::Waiting }
    }
}

impl Node {
    /// All but the disk is new, as after a crash.
    fn start(disk: &FlakyStore) -> Self {
        let fate = disk.0.clone();
        let layout = Layout::tiny(12, 3).unwrap();
        let bytes = Bytes(vec![0; layout.bytes()].into());
        let device = Arc::new(Device {
            fate: fate.clone(),
            bytes,
            index_keys: 12 * 64..24 * 64,
            late: Mutex::default(),
        });
        let host = FlakyStore(fate.clone(), "a page came from host memory", Arc::default());
        let tiers =
            Tiers::default().with_host(host, HOST_BYTES).with_disk(disk.clone(), DISK_BYTES);
        let on_damage = move |Damage { tier, .. }| {
            fate.require(
                fate.fault_rate > 0.0 || fate.skips_index_keys,
                "damage was found in a calm world",
            );
            fate.tell(
                ["device", "host", "disk"]
                    .into_iter()
                    .zip(DAMAGE)
                    .find(|known| known.0 == tier)
                    .unwrap()
                    .1,
            );
        };
        let (cache, copier, writer) =
            KvCache::new(layout, Replicas::single(device.clone()), 0xFF, tiers, on_damage);
        Self { cache, device, copier, writer, requests: Vec::new() }
    }

    fn advance(&self, request: Request) -> Option<Request> {
        let Request { tokens, need, stage } = request;
        let stage = match stage {
            Stage::Waiting => self
                .cache
                .allocate(&need, 0, Lookup::AllTiers)
                .map_or(Stage::Waiting, |prefix| Stage::Matched(prefix.into())),
            Stage::Matched(prefix) => {
                prefix.load().map_or(Stage::Waiting, |pages| self.begin(pages, &tokens, &need))
            }
            Stage::Running(mut table, _) if table.computed() == tokens.len() => {
                table.publish_last_snapshot();
                return None;
            }
            Stage::Running(mut table, state) => {
                let fed = (PAGE_TOKENS - table.computed() % PAGE_TOKENS)
                    .min(tokens.len() - table.computed());
                table.grow(fed).then_some(())?;
                let known = &tokens[..table.computed() + fed];
                let id = table.page_ids()[table.sealed().len()];
                let part = |pool: u32| Extent {
                    pool,
                    page: 0,
                    bytes: 64 * (12 * pool + id) as usize..64 * (12 * pool + id + 1) as usize,
                };
                let mut plan = StepPlan::default();
                let step = table.schedule(fed, &mut plan);
                for edit in plan.before {
                    self.edit(edit);
                }
                for part in &[part(0), part(1), state.clone()] {
                    self.write(known, part);
                }
                for edit in plan.after {
                    self.edit(edit);
                }
                table.commit(step, known, &self.device.checksums(&plan.seal));
                Stage::Running(table, state)
            }
        };
        Some(Request { tokens, need, stage })
    }

    fn begin(&self, pages: Reserved, tokens: &[u32], need: &AllocationRequest) -> Stage {
        let fate = &self.device.fate;
        let parts = pages.extents();
        let cached = pages.cached_pages();
        let state = parts[parts.len() - 1].clone();
        let through = |part: &Extent| match (part.pool, part.page as usize) {
            (2, 0) => &tokens[..need.tokens],
            (2, pages) => &tokens[..pages * PAGE_TOKENS],
            (_, page) => &tokens[..need.tokens.min((page + 1) * PAGE_TOKENS)],
        };
        let table = if need.purpose == Purpose::Compute {
            BlockTable::from(pages)
        } else {
            for part in &parts {
                self.write(through(part), part);
            }
            let sealed = self.device.checksums(&Extent::ranges(parts));
            pages.expose().check(&sealed).pages.ok().unwrap().into()
        };
        let holds = |known: &[u32], part: &Extent| {
            self.device.bytes.0.lock()[part.bytes.clone()] == contents(known, part)
        };
        let prefix = Vec::from_iter(table.sealed().iter().flat_map(Sealed::parts));
        fate.require(prefix.iter().all(|(part, _)| holds(through(part), part)), WRONG_PAGES);
        fate.require(
            table.computed() == 0 || holds(&tokens[..table.computed()], &state),
            "a request was given the wrong state",
        );
        if cached > 0 {
            fate.tell(if need.purpose == Purpose::Compute {
                "a snapshot was resumed"
            } else {
                "a room carried a delta"
            });
        }
        Stage::Running(table.into(), state)
    }

    fn edit(&self, edit: Edit) {
        match edit {
            Edit::Fill { bytes, byte } => self.device.fill(bytes, byte),
            Edit::Copy { from, to } => self.device.copy_within(from, to),
        }
    }

    fn write(&self, tokens: &[u32], part: &Extent) {
        self.device.bytes.copy_in(&[(part.bytes.start, &contents(tokens, part))]);
    }
}

pub const WRONG_PAGES: &str = "a request was given the wrong pages";
pub const DAMAGE: [&str; 3] =
    ["the device was damaged", "host memory was damaged", "the disk was damaged"];

impl Device {
    fn misbehave(&self) {
        if self.fate.strikes() {
            self.fate.flip_a_bit(&mut self.bytes.0.lock());
        }
        for (at, bytes) in self.late.lock().drain(..) {
            self.bytes.copy_in(&[(at, &bytes)]);
        }
    }
}

impl CacheMemory for Device {
    fn checksums(&self, ranges: &[Range<usize>]) -> Vec<u32> {
        let is_skipped = |range: &Range<usize>| {
            self.fate.skips_index_keys && self.index_keys.contains(&range.start)
        };
        ranges
            .iter()
            .zip(self.bytes.checksums(ranges))
            .map(|(range, crc)| if is_skipped(range) { 0 } else { crc })
            .collect()
    }

    fn copy_in(&self, copies: &[(usize, &[u8])]) {
        for &(at, bytes) in copies {
            if self.index_keys.contains(&at) && self.fate.strikes() {
                self.fate.tell("index keys were late");
                self.late.lock().push((at, bytes.into()));
            } else {
                self.bytes.copy_in(&[(at, bytes)]);
            }
        }
    }

    fn fill(&self, range: Range<usize>, byte: u8) {
        self.bytes.fill(range, byte);
    }

    fn discard(&self, range: Range<usize>) {
        self.bytes.discard(range);
    }

    fn copy_out(&self, copies: &mut [(usize, &mut [u8])]) {
        self.bytes.copy_out(copies);
    }

    fn copy_within(&self, from: Range<usize>, to: usize) {
        self.bytes.copy_within(from, to);
    }
}

impl Store for FlakyStore {
    /// It may flip a bit, lose the item, or give another that is sound in itself.
    fn read(&self, name: &Name) -> io::Result<Arc<Vec<u8>>> {
        let Self(fate, event, items) = self;
        let items = items.lock();
        let mut bytes = items.get(name).ok_or(io::ErrorKind::NotFound)?.clone();
        match fate.strikes().then(|| fate.below(3)) {
            Some(0) => fate.flip_a_bit(&mut bytes),
            Some(1) => return Err(io::ErrorKind::InvalidData.into()),
            Some(_) => bytes = items.values().nth(fate.below(items.len())).unwrap().clone(),
            None => fate.tell(event),
        }
        Ok(bytes.into())
    }

    /// It may refuse, or tear the item and not say so.
    fn write(&self, name: &Name, bytes: Arc<Vec<u8>>) -> io::Result<()> {
        let kept = match self.0.strikes().then(|| self.0.below(2)) {
            Some(0) => return Err(io::ErrorKind::StorageFull.into()),
            Some(_) => 1 + self.0.below(bytes.len() - 1),
            None => bytes.len(),
        };
        self.2.lock().insert(*name, bytes[..kept].into());
        Ok(())
    }

    fn remove(&self, name: &Name) {
        self.2.lock().remove(name);
    }

    fn list(&self) -> Vec<(Name, u64)> {
        self.2.lock().iter().map(|(name, bytes)| (*name, bytes.len() as u64)).collect()
    }
}
