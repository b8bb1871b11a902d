//! The arithmetic of Baton: the [`Backend`] trait that models are written against, and its
//! implementations for CPUs and for CUDA cards.
//!
//! Every operation is batch-invariant: the bits of one token's result depend on that token's own
//! sequence, never on its neighbours in the batch, the chunk it came in or the thread count.

mod backend;
mod batch;
mod cache;
mod cpu;
mod cuda;
mod memory;
mod noise;
mod operands;
mod profile;
mod replicas;
mod sampling;
mod selftest;
mod weights;

pub use backend::{Allocator, Backend, BackendError, Device};
pub use batch::Batch;
pub use cache::{CacheDtype, Carry, Paged, RowFormat, Slotted, Window};
pub use cpu::Cpu;
pub use cuda::{Bucket, Cards, Cuda, Footprint, compile_products, count_cards};
pub use memory::{CacheMemory, HostMemory};
pub use operands::{Choice, Experts, Latent, Mixer, Pairing, Rope, Routing, Scoring};
pub use profile::{Ceilings, Profiling, Timing, Work};
pub use replicas::Replicas;
pub use sampling::{Adjustment, Draw, Filter, NotFinite, Sampled};
pub use selftest::{Effort, Finding, Peak, SelfTest, Shapes};
pub use weights::{Encoding, ScaleEncoding, Scales, Weights};

/// Raised whenever an operation's bits change, so that old and new workers refuse to pair.
pub const NUMERICS_VERSION: u32 = 2;
