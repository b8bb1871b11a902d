//! The tiers below the device: bounded stores of whole pages and snapshots, with their CRCs.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;

use super::{Name, allocator::LruKey, directory::Directory, kv_cache::Shared};

pub(super) const HOST: &str = "host";
pub(super) const DISK: &str = "disk";

/// Keeps bytes under names. It need not keep them right, since everything read is verified.
pub trait Store: Send + Sync {
    fn read(&self, name: &Name) -> io::Result<Arc<Vec<u8>>>;
    fn write(&self, name: &Name, bytes: Arc<Vec<u8>>) -> io::Result<()>;
    fn remove(&self, name: &Name);

    /// What it holds from before, with the sizes.
    fn list(&self) -> Vec<(Name, u64)> {
        Vec::new()
    }

    /// It will soon be read.
    fn prefetch(&self, _: &Name) {}
}

#[derive(Default)]
pub struct Host(Mutex<HashMap<Name, Arc<Vec<u8>>>>);

#[derive(Default)]
pub struct Tiers {
    pub(super) host: Option<Tier>,
    pub(super) disk: Option<Tier>,
    pub(super) directory: Arc<Directory>,
    /// How many allocations there have been above them. Their numbers are the clock of the LRU order.
    pub(super) allocations: AtomicU64,
    /// The caches above them, one for each data-parallel rank.
    pub(super) caches: Mutex<Vec<Weak<Shared>>>,
}

pub(super) struct Tier {
    pub name: &'static str,
    store: Box<dyn Store>,
    capacity: u64,
    /// What allocations up to this number still have on its way is not kept.
    distrusted: AtomicU64,
    index: Mutex<Index>,
    directory: Arc<Directory>,
}

#[derive(Default)]
struct Index {
    entries: HashMap<Name, (LruKey, u64)>,
    order: BTreeSet<(LruKey, Name)>,
    bytes: u64,
}

impl Tiers {
    pub fn with_host(self, store: impl Store + 'static, bytes: u64) -> Self {
        Self { host: Some(Tier::new(HOST, Box::new(store), bytes, &self.directory)), ..self }
    }

    pub fn with_disk(self, store: impl Store + 'static, bytes: u64) -> Self {
        Self { disk: Some(Tier::new(DISK, Box::new(store), bytes, &self.directory)), ..self }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Tier> {
        self.host.iter().chain(&self.disk)
    }

    /// No page of an allocation made so far enters any tier from now on.
    pub(super) fn distrust_backlog(&self) {
        self.all().for_each(|tier| tier.distrusted.store(self.allocations.load(SeqCst), SeqCst));
    }
}

impl Tier {
    fn new(
        name: &'static str,
        store: Box<dyn Store>,
        capacity: u64,
        directory: &Arc<Directory>,
    ) -> Self {
        let tier = Self {
            name,
            store,
            capacity,
            distrusted: 0.into(),
            index: Mutex::default(),
            directory: directory.clone(),
        };
        for (name, bytes) in tier.store.list() {
            tier.enter(name, 0, bytes);
        }
        tier.make_room(0, (u64::MAX, Reverse(0)));
        tier
    }

    pub fn has(&self, name: &Name) -> bool {
        self.index.lock().entries.contains_key(name)
    }

    /// Counts it as used by that allocation, and says whether it is here.
    pub fn touch(&self, name: Name, allocation_number: u64) -> bool {
        let Index { entries, order, .. } = &mut *self.index.lock();
        let Some((lru_key, _)) = entries.get_mut(&name) else { return false };
        order.remove(&(*lru_key, name));
        lru_key.0 = lru_key.0.max(allocation_number);
        order.insert((*lru_key, name));
        true
    }

    /// `None` if it is not here. A file that someone has deleted is a miss, and no damage.
    pub fn read(&self, name: &Name) -> Option<io::Result<Arc<Vec<u8>>>> {
        match self.has(name).then(|| self.store.read(name))? {
            Err(error) if error.kind() == io::ErrorKind::NotFound || !self.has(name) => {
                self.remove(name);
                None
            }
            read => Some(read),
        }
    }

    pub fn prefetch(&self, name: &Name) -> bool {
        self.has(name).then(|| self.store.prefetch(name)).is_some()
    }

    /// Only one thread may write to a tier.
    pub fn write(&self, name: Name, allocation_number: u64, bytes: Arc<Vec<u8>>) {
        let size = bytes.len() as u64;
        let is_distrusted = || allocation_number <= self.distrusted.load(SeqCst);
        if is_distrusted()
            || self.touch(name, allocation_number)
            || size > self.capacity
            || !self.make_room(size, (allocation_number, Reverse(name.ordinal)))
        {
            return;
        }
        match self.store.write(&name, bytes) {
            Ok(()) => self.enter(name, allocation_number, size),
            Err(error) => self.count_unwritten(&error.to_string()),
        }
        // A slow write may have outlasted a dispute.
        if is_distrusted() {
            self.remove(&name);
        }
    }

    pub fn count_unwritten(&self, why: &str) {
        metrics::counter!("baton_cache_unwritten_total", "tier" => self.name).increment(1);
        tracing::debug!(tier = self.name, why, "a page was not kept");
    }

    pub fn remove(&self, name: &Name) {
        let mut index = self.index.lock();
        let Some((lru_key, bytes)) = index.entries.remove(name) else { return };
        index.order.remove(&(lru_key, *name));
        index.bytes -= bytes;
        self.directory.remove(*name);
        self.measure(&index);
        drop(index);
        self.store.remove(name);
    }

    pub fn clear(&self) {
        let names = Vec::from_iter(self.index.lock().order.iter().map(|(_, name)| *name));
        for name in &names {
            self.remove(name);
        }
    }

    /// Evicts what was used before `newcomer` until `bytes` fit, and says whether they do.
    fn make_room(&self, bytes: u64, newcomer: LruKey) -> bool {
        loop {
            let index = self.index.lock();
            let fits = index.bytes + bytes <= self.capacity;
            let first = index.order.first().copied();
            drop(index);
            match first.filter(|(lru_key, _)| !fits && *lru_key < newcomer) {
                Some((_, name)) => self.remove(&name),
                None => return fits,
            }
        }
    }

    fn enter(&self, name: Name, allocation_number: u64, bytes: u64) {
        let mut index = self.index.lock();
        let lru_key = (allocation_number, Reverse(name.ordinal));
        index.entries.insert(name, (lru_key, bytes));
        index.order.insert((lru_key, name));
        index.bytes += bytes;
        self.directory.add(name);
        self.measure(&index);
    }

    fn measure(&self, index: &Index) {
        metrics::gauge!("baton_cache_bytes", "tier" => self.name).set(index.bytes as f64);
    }
}

impl Store for Host {
    fn read(&self, name: &Name) -> io::Result<Arc<Vec<u8>>> {
        self.0.lock().get(name).cloned().ok_or(io::ErrorKind::NotFound.into())
    }

    fn write(&self, name: &Name, bytes: Arc<Vec<u8>>) -> io::Result<()> {
        self.0.lock().insert(*name, bytes);
        Ok(())
    }

    fn remove(&self, name: &Name) {
        self.0.lock().remove(name);
    }
}
