//! Runs a model over a paged cache: checkpoints, models, pages, the scheduler and the sampler.
//!
//! The engine knows no network. Work goes in through [`Engine`] and comes out through channels,
//! and dropping the receiving end cancels it.

mod blueprint;
mod cache;
mod checkpoint;
mod cores;
mod engine;
mod error;
mod fingerprint;
mod inspect;
mod job;
mod loader;
mod models;
mod rank;
mod sampler;
mod scheduler;
mod step_loop;
mod target;
mod team;
mod trace;

pub use baton_kernels::{
    CacheDtype, CacheMemory, Cards, Device, Filter, HostMemory, Replicas, Sampled,
};
pub use blueprint::{Blueprint, Options, Speculation, host_memory_bytes};
pub use cache::{
    Change, Checked, Claim, Context, Copier, Damage, Disk, Exposed, Extent, Host, Layout, Name,
    Need, PagePool, Purpose, Quarantined, Reach, Reserved, Sealed, Store, Tiers, Usage, Verified,
    Wait, Writer,
};
pub use cores::Cores;
pub use engine::{Engine, History, Surroundings};
pub use error::{JobError, LoadError};
pub use fingerprint::Fingerprint;
pub use inspect::{Holding, Inspection};
pub use job::{Chunk, Constraint, Finish, Generation, Token, Updates};
pub use sampler::Sampling;
pub use target::Target;
pub use trace::{Observation, TraceError};
