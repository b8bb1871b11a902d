//! Runs a model over a paged KV cache: checkpoints, models, the scheduler and the executor.
//!
//! The engine knows no network. Requests go in through an [`Engine`]'s [`Intake`] and come out as
//! [`Updates`], and the rooms that they need come out as [`Transfers`].

mod bench;
mod blueprint;
mod cache;
mod checkpoint;
mod constraint;
mod cores;
mod delivery;
mod drafter;
mod dummy;
mod engine;
mod error;
mod executor;
mod fingerprint;
mod host_tables;
mod inspect;
mod intake;
mod invariance;
mod layouts;
mod loader;
mod models;
mod options;
mod places;
mod provision;
mod quantization;
mod rank;
mod rehearsal;
mod request;
mod sampler;
mod scheduler;
mod self_test;
mod step_loop;
mod survey;
mod target;
mod threads;
mod trace;
mod transfer;
mod updates;

pub use baton_kernels::{Drafted, Filter, Sampled};
pub use bench::{Bench, BenchError, KernelCost, Measurement};
pub use blueprint::{Blueprint, host_memory_bytes};
#[cfg(fuzzing)]
pub use cache::invariants;
pub use cache::{
    Change, Checked, Damage, Disk, Dispute, Exposed, Extent, Host, KvCache, Layout, Miss,
    Quarantined, Reserved, Reuse, Sealed, Tiers, Usage, Verified,
};
pub use constraint::{Constraint, TokenMask};
pub use cores::Cores;
pub use drafter::Speculation;
pub use engine::{Dependencies, Engine, Tasks, Transfers};
pub use error::{LoadError, RequestError};
pub use fingerprint::Fingerprint;
pub use inspect::{DrafterCost, Holding, Inspection};
pub use intake::{Bounds, Intake};
pub use invariance::Comparison;
pub use layouts::{CardCost, LayoutCost};
pub use options::Options;
pub use provision::Provision;
pub use request::{Chunk, Claim, Finish, Generation, Origin, ScoreKind, Scores, Scoring, Token};
pub use sampler::Sampling;
pub use scheduler::{Load, RoomFailure, RoomOrder};
pub use target::Target;
pub use trace::{Observation, Trace, TraceError};
pub use transfer::{RoomReport, Transfer};
pub use updates::Updates;

/// The parts that [`Engine::start`] joins with threads and a device, for a simulation to join with
/// tasks and a toy model.
pub mod parts {
    pub use crate::{
        cache::{
            AllocationRequest, BlockTable, Copier, Lookup, Name, PrefixMatch, Purpose, Store,
            Writer,
        },
        drafter::DraftBlock,
        executor::{Executor, StepOutput, StepPlan},
        scheduler::{Deadline, Policy},
        step_loop::{BackgroundWork, StepLoop, Turn},
    };
}
