//! The keys by which workers and routers name a prefix: a BLAKE3 chain over its pages.

use std::collections::BTreeMap;

/// The hash of a fingerprint, a cache salt and some whole pages of tokens. Disk caches depend on
/// its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub [u8; 32]);

impl Key {
    /// The key of no tokens at all.
    pub fn root(fingerprint: &BTreeMap<String, String>, salt: &str) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("baton prefix 1");
        let fields = fingerprint.iter().flat_map(|(field, value)| [field.as_str(), value]);
        for text in fields.chain([salt]) {
            hasher.update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
        }
        Self(hasher.finalize().into())
    }

    /// The key of this prefix and one more page.
    pub fn then(self, page: &[u32]) -> Self {
        Self(blake3::keyed_hash(&self.0, bytemuck::cast_slice(page)).into())
    }

    /// A key for each whole page of `tokens`, which follow this prefix.
    pub fn chain(mut self, tokens: &[u32], page_tokens: usize) -> Vec<Self> {
        let next = |page| {
            self = self.then(page);
            self
        };
        tokens.chunks_exact(page_tokens).map(next).collect()
    }

    /// The short hash by which a worker tells routers that it has this prefix's last page. A
    /// collision only misplaces a request.
    pub fn page_tag(self) -> u64 {
        u64::from_le_bytes(self.0.as_chunks().0[0])
    }

    /// As [`Self::page_tag`], for the snapshot of the model's state at this prefix's end.
    pub fn snapshot_tag(self) -> u64 {
        u64::from_le_bytes(self.0.as_chunks().0[1])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_depends_on_the_model_the_salt_and_every_token_before_it() {
        let keys = |value: &str, salt, tokens: &[u32]| {
            Key::root(&[("weights".into(), value.into())].into(), salt).chain(tokens, 2)
        };
        let plain = keys("a", "b", &[1, 2, 3, 4, 5]);
        assert_eq!(plain, keys("a", "b", &[1, 2, 3, 4]));
        assert_eq!(plain[0], keys("a", "b", &[1, 2, 3, 9])[0]);
        for other in [
            keys("ab", "", &[1, 2, 3, 4]),
            keys("a", "c", &[1, 2, 3, 4]),
            keys("a", "b", &[9, 2, 3, 4]),
        ] {
            assert_ne!(other[1], plain[1]);
        }
        assert_eq!(
            plain[1].page_tag(),
            10_337_697_025_606_794_974,
            "stored caches depend on this value"
        );
    }
}
