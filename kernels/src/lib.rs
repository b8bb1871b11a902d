//! The arithmetic of Baton: the [`Backend`] trait that models are written against, and its
//! implementation for CPUs.
//!
//! Every operation is batch-invariant: the bits of one token's result depend on that token's own
//! sequence, never on its neighbours in the batch, the chunk it came in or the thread count.

mod backend;
mod batch;
mod cache;
mod cpu;
mod memory;
mod sampling;
mod weights;

pub use backend::{Backend, BackendError, Device, Pairing, Rope};
pub use batch::Batch;
pub use cache::{CacheDtype, Paged, RowFormat};
pub use cpu::Cpu;
pub use memory::{CacheMemory, HostMemory};
pub use sampling::{Adjustment, Draw, Filter, NotFinite, Sampled};
pub use weights::{Encoding, Weights};

/// Raised whenever an operation's bits change, so that old and new workers refuse to pair.
pub const NUMERICS_VERSION: u32 = 1;
