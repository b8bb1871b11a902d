//! Brings a cached prefix to the device and verifies all of it, before any of it can be read.

use super::{
    AllocationRequest, Extent, KvCache, Miss, Name, Reserved, Sealed, item::Item, kv_cache::Block,
    layout::Kind, tier::Tier,
};

pub(super) const DEVICE: &str = "device";

/// A request's pages, whose cached prefix has not been verified.
pub struct PrefixMatch {
    /// The prefix's pages, then its snapshot if it needs one.
    pub(super) found: Vec<(Name, Found)>,
    pub(super) reserved: Reserved,
}

pub(super) enum Found {
    OnDevice(Sealed),
    /// It is in a lower tier, and this is where it will go.
    Below(Block),
}

/// Something cached that was not as it had been sealed. It has been thrown away.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damage {
    pub tier: &'static str,
    /// The first part that differs, if the rest could be read.
    pub pool: Option<&'static str>,
    pub page: u32,
    pub reason: String,
}

impl PrefixMatch {
    /// Whether [`load`](Self::load) has nothing to do.
    pub fn is_cold(&self) -> bool {
        self.found.is_empty()
    }

    pub fn reads_tiers(&self) -> bool {
        self.found.iter().any(|(_, found)| matches!(found, Found::Below(_)))
    }

    /// Blocks until the whole prefix is on the device and verified. If any of it is damaged or has
    /// gone, the cache has forgotten that, and the request must allocate again.
    pub fn load(self) -> Option<Reserved> {
        let Self { found, mut reserved } = self;
        let cache = reserved.state.cache.clone();
        let allocation_number = reserved.allocation_number;
        // Going on past the first damage finds it all in one try.
        let mut prefix = Vec::new();
        let mut is_whole = true;
        for (name, found) in found {
            let brought = match found {
                Found::OnDevice(sealed) => Some((sealed, DEVICE)),
                Found::Below(block) => cache.load(name, block, allocation_number),
            };
            is_whole &= brought.is_some();
            prefix.extend(brought.map(|(sealed, tier)| (name, sealed, tier)));
        }

        // A snapshot is checked where it will be read: in the request's own state.
        let mut checks = Vec::new();
        for (name, sealed, tier) in &prefix {
            if name.kind == Kind::Snapshot {
                for (from, to) in sealed.block.ranges().zip(reserved.state.ranges()) {
                    cache.memory().copy_within(from, to.start);
                }
                checks.push((*name, &reserved.state, &*sealed.checksums));
            } else if *tier == DEVICE {
                checks.push((*name, &sealed.block, &sealed.checksums));
            }
        }
        if !cache.verify(&checks, None) || !is_whole {
            return None;
        }
        for (name, sealed, tier) in prefix {
            cache.offer(name, &sealed, allocation_number);
            if name.kind == Kind::Snapshot {
                reserved.resumed = Some(sealed);
            } else {
                let tokens = cache.layout().page_tokens();
                metrics::counter!("baton_cache_hit_tokens_total", "tier" => tier)
                    .increment(tokens as u64);
                reserved.reuse.add(tier, tokens);
                reserved.prefix.push(sealed);
            }
        }
        Some(reserved)
    }
}

impl KvCache {
    /// Fills `block` from the first tier that has it intact.
    fn load(
        &self,
        name: Name,
        block: Block,
        allocation_number: u64,
    ) -> Option<(Sealed, &'static str)> {
        let extents = Vec::from_iter(block.extents());
        let from = |tier: &Tier| {
            let stored = tier.read(&name)?.map_err(|error| error.to_string());
            let item = stored
                .as_deref()
                .map_err(String::clone)
                .and_then(|bytes| Item::parse(name, &extents, bytes));
            let item = item.map_err(|reason| self.discard(name, Some(tier), None, reason)).ok()?;
            self.memory().copy_in(&item.parts);
            self.verify(&[(name, &block, &item.checksums)], Some(tier))
                .then_some((item.checksums, tier.name))
        };
        let (checksums, tier) = self.0.tiers.all().find_map(from)?;
        let sealed = Sealed::with(block, &mut checksums.into_iter());
        sealed.publish(name, allocation_number);
        Some((sealed, tier))
    }

    /// Whether every rank has each block as it was sealed. What differs is thrown out of `tier`.
    fn verify(&self, checks: &[(Name, &Block, &[u32])], tier: Option<&Tier>) -> bool {
        let ranges = Extent::ranges(checks.iter().flat_map(|(_, block, _)| block.extents()));
        let expected = Vec::from_iter(checks.iter().flat_map(|check| check.2).copied());
        let found =
            if checks.is_empty() { Vec::new() } else { self.memory().verify(&ranges, &expected) };
        let mut rest = found.iter();
        for &(name, block, expected) in checks {
            let own = Vec::from_iter(rest.by_ref().take(expected.len()).copied());
            self.compare(name, tier, block, &own, expected);
        }
        found == expected
    }

    /// Throws the block out of `tier`, or else the device's cache, if a CRC is not as expected.
    pub(super) fn compare(
        &self,
        name: Name,
        tier: Option<&Tier>,
        block: &Block,
        found: &[u32],
        expected: &[u32],
    ) {
        let mut parts = block.extents().zip(found.iter().zip(expected));
        if let Some((part, (found, expected))) =
            parts.find(|(_, (found, expected))| found != expected)
        {
            let reason = format!("its CRC is {found:08x}, and was {expected:08x}");
            self.discard(name, tier, Some(self.layout().names()[part.pool as usize]), reason);
        }
    }

    fn discard(&self, name: Name, tier: Option<&Tier>, pool: Option<&'static str>, reason: String) {
        self.0.directory.explain(name, Miss::Damaged);
        match tier {
            Some(tier) => tier.remove(&name),
            None => self.0.bookkeeping.lock()[name.kind].forget(&name),
        }
        let tier = tier.map_or(DEVICE, |tier| tier.name);
        metrics::counter!("baton_cache_damage_total", "tier" => tier).increment(1);
        (self.0.on_damage)(Damage { tier, pool, page: name.ordinal, reason });
    }

    /// Has the disk start reading what `need` will want of it.
    pub(crate) fn prefetch(&self, need: &AllocationRequest) {
        let Some(disk) = &self.0.tiers.disk else { return };
        for name in need.keys.iter().enumerate().map(|(page, &key)| Name::page(key, page)) {
            let in_host = self.0.tiers.host.as_ref().is_some_and(|host| host.has(&name));
            if !in_host
                && !self.0.bookkeeping.lock()[Kind::Page].has(&name)
                && !disk.prefetch(&name)
            {
                return;
            }
        }
    }
}
