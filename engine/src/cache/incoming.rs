//! Pages that a peer writes.

use super::{Extent, Reserved};

/// Pages whose addresses a peer has been given. Dropping them quarantines them for good.
pub struct Exposed(Option<Reserved>);

/// Pages that hold exactly what their sender sealed.
pub struct Verified {
    pub(super) pages: Reserved,
    pub(super) checksums: Vec<u32>,
}

/// Pages of an abandoned room, which a late write may still reach. Dropping them frees nothing.
pub struct Quarantined(Option<Reserved>);

/// The result of comparing exposed pages with a manifest.
pub struct Checked {
    /// The CRC of each part as it lies in this cache.
    pub checksums: Vec<u32>,
    pub pages: Result<Verified, Exposed>,
}

impl Reserved {
    pub fn expose(self) -> Exposed {
        Exposed(Some(self))
    }
}

impl Verified {
    /// The tokens whose pages this worker had, and was not sent.
    pub fn skipped_tokens(&self) -> usize {
        self.pages.reuse.tokens()
    }
}

impl Exposed {
    /// Compares every part, on every rank, with `expected`, which is in the order of
    /// [`Reserved::extents`].
    ///
    /// The writer must have flushed, and must not write again unless it is asked to.
    pub fn check(mut self, expected: &[u32]) -> Checked {
        let measure = |pages: &Reserved| {
            let memory = pages.state.cache.memory();
            let ranges = Extent::ranges(pages.extents());
            memory.import(&ranges);
            memory.verify(&ranges, expected)
        };
        let checksums = self.0.as_ref().map(measure).unwrap_or_default();
        let intact = self.0.take_if(|_| checksums == expected);
        let pages = intact.map(|pages| Verified { pages, checksums: expected.into() }).ok_or(self);
        Checked { checksums, pages }
    }

    pub fn quarantine(mut self) -> Quarantined {
        Quarantined::new(self.0.take())
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        Quarantined::new(self.0.take());
    }
}

impl Quarantined {
    fn new(mut pages: Option<Reserved>) -> Self {
        if let Some(pages) = &mut pages {
            // The peer was never told where the prefix is, and nobody should wait for the rest.
            (pages.prefix, pages.pending) = (Vec::new(), None);
            pages.state.cache.count_quarantined(pages.pages() as isize);
        }
        Self(pages)
    }

    /// Frees the pages. The writer must have confirmed a drain, or have been fenced.
    pub fn release(mut self) {
        if let Some(pages) = self.0.take() {
            pages.state.cache.count_quarantined(-(pages.pages() as isize));
        }
    }
}

impl Drop for Quarantined {
    fn drop(&mut self) {
        std::mem::forget(self.0.take());
    }
}

#[cfg(test)]
mod tests {
    use crate::{KvCache, Usage};

    #[test]
    fn damage_to_any_one_part_withholds_all_the_pages() {
        let (cache, memory) = KvCache::tiny(4, 1);
        let reserved = cache.reserve(7).unwrap();
        let parts: Vec<_> = reserved.extents().into_iter().map(|extent| extent.bytes).collect();
        let expected = memory.checksums(&parts);
        assert_eq!(parts.len(), 5);

        let mut exposed = reserved.expose();
        for part in &parts {
            memory.fill(part.end - 1..part.end, 1);
            exposed = exposed.check(&expected).pages.err().unwrap();
            memory.fill(part.clone(), 0);
        }
        exposed = exposed.check(&expected[..4]).pages.err().unwrap();
        assert!(exposed.check(&expected).pages.is_ok());
        assert_eq!(cache.usage().free, 4);
    }

    #[test]
    fn exposed_pages_come_back_only_when_they_are_released() {
        let (cache, _) = KvCache::tiny(4, 3);
        drop(cache.reserve(4).unwrap().expose());
        let held = cache.reserve(8).unwrap().expose().quarantine();
        assert_eq!(
            cache.usage(),
            Usage { total: 4, free: 1, cached: 0, in_use: 0, quarantined: 3 }
        );
        held.release();
        assert_eq!(
            cache.usage(),
            Usage { total: 4, free: 3, cached: 0, in_use: 0, quarantined: 1 }
        );
    }
}
