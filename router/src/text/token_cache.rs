//! The tokens of texts that were seen lately, so that a later turn tokenizes only what is new.

use std::{
    collections::HashMap,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// An entry that goes unused for a whole epoch is evicted. One epoch holds 80 prompts of 100,000
/// tokens.
const EPOCH_BYTES: usize = 32 << 20;
const EPOCH_TIME: Duration = Duration::from_secs(150);
const ENTRY_BYTES: usize = 128;

type Entries = HashMap<blake3::Hash, Arc<[u32]>>;

pub struct TokenCache(Mutex<Epochs>);

struct Epochs {
    young: Entries,
    old: Entries,
    bytes: usize,
    began: Instant,
}

impl Default for TokenCache {
    fn default() -> Self {
        let young = Entries::new();
        let old = Entries::new();
        Self(Mutex::new(Epochs { young, old, bytes: 0, began: Instant::now() }))
    }
}

impl TokenCache {
    /// Entries are shared only within one `salt`, so that timing reveals nothing of another
    /// client's text.
    pub fn get_or_encode<E>(
        &self,
        salt: &str,
        text: &str,
        encode: impl FnOnce() -> Result<Vec<u32>, E>,
    ) -> Result<Arc<[u32]>, E> {
        let key = blake3::keyed_hash(blake3::hash(salt.as_bytes()).as_bytes(), text.as_bytes());
        let mut epochs = self.0.lock();
        if let Some(ids) = epochs.young.get(&key) {
            return Ok(ids.clone());
        }
        let old = epochs.old.remove(&key);
        drop(epochs);
        let ids = old.map_or_else(|| encode().map(Arc::from), Ok)?;
        self.0.lock().keep(key, ids.clone());
        Ok(ids)
    }
}

impl Epochs {
    fn keep(&mut self, key: blake3::Hash, ids: Arc<[u32]>) {
        if self.bytes > EPOCH_BYTES || self.began.elapsed() > EPOCH_TIME {
            self.old = mem::take(&mut self.young);
            self.bytes = 0;
            self.began = Instant::now();
        }
        self.bytes += ENTRY_BYTES + size_of_val(&*ids);
        self.young.insert(key, ids);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_in_use_stays_within_its_salt_and_the_rest_goes() {
        let token_cache = TokenCache::default();
        let is_known = |salt, text: &str| token_cache.get_or_encode(salt, text, || Err(())).is_ok();
        let learn =
            |text: &str, count| token_cache.get_or_encode("", text, || Ok::<_, ()>(vec![0; count]));
        for text in &["used", "idle"] {
            drop(learn(text, 1));
        }
        for filler in 0..8 {
            learn(&filler.to_string(), EPOCH_BYTES / 8).unwrap();
            assert!(is_known("", "used"));
        }
        assert!(!is_known("", "idle") && !is_known("", "0") && !is_known("other", "used"));
    }
}
