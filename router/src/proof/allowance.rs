//! Bounds a queue by the memory of what waits in it.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Clone)]
pub struct Allowance(Arc<Semaphore>);

/// Its bytes go back when it is dropped.
pub type Grant = OwnedSemaphorePermit;

impl Allowance {
    pub fn of(bytes: usize) -> Self {
        Self(Semaphore::new(bytes).into())
    }

    pub fn take(&self, bytes: usize) -> Option<Grant> {
        self.0.clone().try_acquire_many_owned(bytes.try_into().ok()?).ok()
    }
}
