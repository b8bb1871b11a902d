//! What a prefill worker and a decode worker have in common: an engine whose KV cache is on a data
//! plane, and a gRPC server that reports on both.

mod check;
mod devices;
mod diagnosis;
mod drain;
mod error;
mod gpudirect;
mod journal;
mod links;
mod mapping;
mod options;
mod pages;
mod peers;
mod rooms;
mod serve;
mod start;
mod status;
mod tiers;
pub mod wire;

use std::{
    sync::{OnceLock, Weak},
    time::Duration,
};

use baton_engine::Engine;
use baton_proto::{Credentials, Role};
use baton_service::{Metrics, ModelFolder, Sourced};
use baton_transfer::{DataPlane, room::LocalPeer};
pub use devices::{split, usable_gpus};
pub use error::{WorkerError, status_of};
pub use gpudirect::reason_to_stage;
pub use mapping::memory_of;
pub use options::{cache_dtype, options, speculation};
pub use pages::{Incoming, sealed_chunk_of};
pub use rooms::{Network, receive};
pub use serve::run;
use tokio::runtime::{Handle, RuntimeFlavor};

/// How long the cache may take to be written through, or to be emptied.
const FLUSH_PATIENCE: Duration = Duration::from_secs(20);

pub struct Worker {
    settings: Sourced,
    pub model: ModelFolder,
    pub engine: Engine,
    /// `None` in a cluster without prefill workers.
    pub data_plane: Option<DataPlane>,
    /// Whether pages pass through host memory on their way to and from a GPU.
    staged: bool,
    pub local: LocalPeer,
    credentials: Credentials,
    pub drain: drain::Drain,
    doctor: diagnosis::Doctor,
    role: Role,
    ucx_version: Option<String>,
    /// A decode worker's, once it serves rooms.
    peers: OnceLock<Weak<peers::Peers>>,
    links: links::Links,
    metrics: Metrics,
}

impl Worker {
    /// Why the engine is doing no work, if that is so.
    pub fn fault(&self) -> Option<String> {
        let limit = Duration::from_secs(self.settings.scheduler.stall_seconds.into());
        match self.engine.silence() {
            None => Some(self.doctor.fault().unwrap_or("its step loop has died").into()),
            Some(silence) => (silence > limit)
                .then(|| format!("its step loop has stalled for {} s", silence.as_secs())),
        }
    }
}

/// Runs work that blocks without holding up the runtime's other tasks.
fn blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}
