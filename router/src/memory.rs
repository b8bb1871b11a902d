//! Bounds the memory that all requests hold: their bodies, their prompts and their whole replies.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::error::ApiError;

const BUDGET_BYTES: usize = 768 << 20;
/// A request may always hold this much, so a small one is never refused for the sake of others.
const FREE_BYTES: usize = 64 << 10;
/// Requests that hold more than this leave the last quarter of the budget to ordinary ones.
const ORDINARY_BYTES: usize = 4 << 20;

#[derive(Clone, Default)]
pub struct MemoryBudget(Arc<AtomicUsize>);

/// One request's part of the budget, which goes back when this is dropped.
pub struct Share {
    budget: MemoryBudget,
    bytes: usize,
}

impl MemoryBudget {
    pub fn share(&self) -> Share {
        Share { budget: self.clone(), bytes: 0 }
    }
}

impl Share {
    pub fn resize(&mut self, bytes: usize) -> Result<(), ApiError> {
        let limit = if bytes > ORDINARY_BYTES { BUDGET_BYTES / 4 * 3 } else { BUDGET_BYTES };
        let bytes = bytes.saturating_sub(FREE_BYTES);
        if bytes != self.bytes {
            let resized = |all: usize| {
                Some(all - self.bytes + bytes).filter(|&all| all <= limit || bytes < self.bytes)
            };
            let refused = |_| ApiError::Overloaded("too many large requests are in memory".into());
            self.budget.0.fetch_update(Relaxed, Relaxed, resized).map_err(refused)?;
            self.bytes = bytes;
        }
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_requests_leave_memory_to_ordinary_ones_and_those_to_small_ones() {
        let budget = MemoryBudget::default();
        let fill = |bytes| {
            let take = || {
                Some(budget.share()).and_then(|mut share| share.resize(bytes).ok().map(|()| share))
            };
            Vec::from_iter(std::iter::from_fn(take))
        };
        let large = fill(32 << 20);
        let ordinary = fill(1 << 20);
        assert_eq!([large.len(), ordinary.len()], [18, 206]);
        assert!(budget.share().resize(FREE_BYTES).is_ok());
        drop((large, ordinary));
        assert_eq!(fill(32 << 20).len(), 18);
    }
}
