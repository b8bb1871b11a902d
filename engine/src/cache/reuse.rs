//! How much of a prompt came from the cache, from where, and why no more did.

use super::tier::{DISK, HOST};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reuse {
    pub device_tokens: usize,
    pub host_tokens: usize,
    pub disk_tokens: usize,
    /// The tokens whose pages were cached, whether or not they could be used.
    pub matched_tokens: usize,
    /// `None` if all of the prompt's whole pages were used.
    pub miss: Option<Miss>,
}

/// Why the first page that a request did not reuse had to be computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// The worker does not remember these tokens after this prefix and under this salt.
    Unseen,
    /// The page was cached, but no snapshot of the state at or after its end was.
    NoSnapshot,
    Evicted,
    Flushed,
    /// It failed its CRC, or a comparison with a peer's.
    Damaged,
    /// Some tiers were left out, as loading from them had failed or was too slow.
    Unloaded,
}

impl Reuse {
    pub fn tokens(&self) -> usize {
        self.device_tokens + self.host_tokens + self.disk_tokens
    }

    pub(super) fn add(&mut self, tier: &str, tokens: usize) {
        match tier {
            HOST => self.host_tokens += tokens,
            DISK => self.disk_tokens += tokens,
            _ => self.device_tokens += tokens,
        }
    }
}

impl Miss {
    pub const ALL: [Self; 6] = [
        Self::Unseen,
        Self::NoSnapshot,
        Self::Evicted,
        Self::Flushed,
        Self::Damaged,
        Self::Unloaded,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Unseen => "unseen",
            Self::NoSnapshot => "no_snapshot",
            Self::Evicted => "evicted",
            Self::Flushed => "flushed",
            Self::Damaged => "damaged",
            Self::Unloaded => "unloaded",
        }
    }
}
