//! Runs a model over a paged cache: checkpoints, models, pages, the scheduler and the sampler.
//!
//! The engine knows no network. Work goes in through [`Engine`] and comes out through channels,
//! and dropping the receiving end cancels it.

mod bench;
mod blueprint;
mod cache;
mod checkpoint;
mod cores;
mod dummy;
mod engine;
mod error;
mod fingerprint;
mod inspect;
mod invariance;
mod loader;
mod models;
mod options;
mod provision;
mod rank;
mod rehearsal;
mod request;
mod sampler;
mod scheduler;
mod step_loop;
mod target;
mod tp_group;
mod trace;

pub use baton_kernels::{
    CacheDtype, CacheMemory, Cards, Device, Filter, HostMemory, Replicas, Sampled,
};
pub use bench::{Bench, BenchError, KernelCost, Measurement};
pub use blueprint::{Blueprint, host_memory_bytes};
pub use cache::{
    AllocationRequest, BlockTable, Change, Checked, Copier, Damage, Disk, Exposed, Extent, Host,
    KvCache, Layout, Lookup, Name, PrefixMatch, Purpose, Quarantined, Reserved, Sealed, Store,
    Tiers, Usage, Verified, Wait, Writer,
};
pub use cores::Cores;
pub use engine::{Dependencies, Engine, History};
pub use error::{LoadError, RequestError};
pub use fingerprint::Fingerprint;
pub use inspect::{Holding, Inspection};
pub use invariance::Comparison;
pub use options::{Options, Speculation};
pub use provision::Provision;
pub use request::{Chunk, Constraint, Finish, Generation, Token, Updates};
pub use sampler::Sampling;
pub use target::Target;
pub use trace::{Observation, TraceError};
