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
mod operands;
mod sampling;
mod weights;

pub use backend::{Allocator, Backend, BackendError, Device};
pub use batch::Batch;
pub use cache::{CacheDtype, Carry, Paged, RowFormat, Slotted, Window};
pub use cpu::Cpu;
pub use memory::{CacheMemory, HostMemory};
pub use operands::{Choice, Latent, Mixer, Pairing, Rope, Routing, Scoring, Unit};
pub use sampling::{Adjustment, Draw, Filter, NotFinite, Sampled};
pub use weights::{Encoding, ScaleEncoding, Scales, Weights};

/// Raised whenever an operation's bits change, so that old and new workers refuse to pair.
pub const NUMERICS_VERSION: u32 = 1;
