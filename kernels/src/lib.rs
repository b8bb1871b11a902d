//! The arithmetic of Baton: the [operations](Ops) that models are written against, and a
//! [`Backend`] that runs them for CPUs and one for CUDA GPUs.
//!
//! Every operation is batch-invariant: the bits of one token's result depend on that token's own
//! sequence, never on its neighbours in the batch, the chunk it came in or the thread count.

mod allocator;
mod backend;
mod batch;
mod cache;
mod cpu;
mod cuda;
mod memory;
mod noise;
mod operands;
mod ops;
mod profile;
mod replicas;
mod sampling;
mod selftest;
mod shard;
mod split;
mod weights;

pub use allocator::Allocator;
pub use backend::{Backend, BackendError, Device};
pub use batch::{Batch, BatchRow, Input, ModelPart};
pub use cache::{CacheDtype, Carry, Paged, RowFormat, Slotted, Window};
pub use cpu::Cpu;
pub use cuda::{Bucket, Cuda, Footprint, Gpus, compile_products, count_gpus};
pub use memory::{CacheMemory, Edit, HostMemory};
pub use operands::{
    Candidates, DraftSlot, ExpertChoice, Experts, HyperConnection, MOST_BLOCK_ENTRIES, MlaInputs,
    Pairing, Pooling, Rope, Routing, Scoring, SlotInputs,
};
pub use ops::{
    BlockDraftOps, Collectives, CompressorOps, ENGRAM_BLOCK, EngramOps, HyperConnectionOps,
    IndexerOps, MlaOps, MoeOps, MtpOps, Ops, TailOps, WindowOps, output_share,
};
pub use profile::{Ceilings, Peak, Profiling, Timing, Work};
pub use replicas::Replicas;
pub use sampling::{Adjustment, Drafted, Draw, Filter, NotFinite, Sampled};
pub use selftest::{Effort, Finding, SelfTest, Shapes};
pub use shard::{Shard, Stripe};
pub use split::{Parallelism, Split};
pub use weights::{Encoding, ScaleEncoding, Scales, Weights};

/// Raised whenever an operation's bits change, so that old and new workers refuse to pair.
pub const NUMERICS_VERSION: u32 = 2;
