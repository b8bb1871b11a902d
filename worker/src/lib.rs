//! What a prefill worker and a decode worker have in common: an engine whose KV cache is on a data
//! plane, and a gRPC server that reports on both.

mod check;
mod devices;
mod diagnosis;
mod drain;
mod gpudirect;
mod incoming;
mod journal;
mod links;
mod mapping;
mod peers;
mod rooms;
mod serve;
mod start;
mod status;
mod tiers;
pub mod wire;

use std::{
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use baton_engine::{Chunk, Engine, Extent, RequestError, Sealed};
use baton_proto::{Credentials, Dispute, Message, Role, RoomNote};
use baton_service::{Metrics, ModelFolder, Sourced};
use baton_transfer::{
    DataPlane,
    room::{LocalPeer, Part, SealedChunk},
};
pub use devices::{split, target, usable_gpus};
pub use gpudirect::reason_to_stage;
pub use incoming::Incoming;
pub use mapping::memory_of;
pub use rooms::{Network, receive};
pub use serve::run;
pub use start::{StartError, cache_dtype, options, speculation};
use tonic::Status;

/// How long the cache may take to be written through, or to be emptied.
const FLUSH_PATIENCE: Duration = Duration::from_secs(20);

pub struct Worker {
    pub settings: Sourced,
    pub model: ModelFolder,
    pub engine: Engine,
    /// `None` in a cluster without prefill workers.
    pub data_plane: Option<DataPlane>,
    /// Whether pages pass through host memory on their way to and from a GPU.
    staged: bool,
    pub local: LocalPeer,
    pub credentials: Credentials,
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

/// It may wait long for a GPU or a disk.
pub fn sealed_chunk_of(Chunk { sealed, reuse, dispute, .. }: Chunk) -> SealedChunk {
    let disputed_page = dispute.as_ref().map(|dispute| dispute.page as u32);
    if let Some(dispute) = dispute {
        tracing::error!(page = dispute.page, "decode has a page with another CRC");
        dispute.forget();
    }
    let note = RoomNote { reuse: Some(wire::reuse(reuse)), disputed_page }.encode_to_vec();
    Sealed::export(&sealed);
    let start = sealed.first().map_or(0, Sealed::data_plane_start);
    let parts = sealed.iter().flat_map(Sealed::parts);
    let parts = parts.map(|(extent, checksum)| (part_of(extent, start), checksum)).collect();
    SealedChunk { parts, hold: Arc::new(sealed), reused_tokens: reuse.tokens() as u64, note }
}

/// The extent's cache lies from `start` on in the data plane's memory.
fn part_of(Extent { pool, page, bytes }: Extent, start: usize) -> Part {
    Part { pool, page, bytes: start + bytes.start..start + bytes.end }
}

pub fn status_of(error: RequestError) -> Status {
    let message = error.to_string();
    match error {
        RequestError::Invalid(_) => Status::invalid_argument(message),
        RequestError::TooLong { .. } => Status::out_of_range(message),
        RequestError::Overloaded | RequestError::QueueTimeout(_) => {
            Status::resource_exhausted(message)
        }
        RequestError::NotFinite(_) => Status::data_loss(message),
        RequestError::Constraint(_) => Status::failed_precondition(message),
        RequestError::Unread(_) => Status::aborted(message),
        RequestError::Disputed { peer, page } => {
            Dispute { prefill: peer.to_string(), page: page as u64 }.into_status(message)
        }
        RequestError::Stopped | RequestError::Purged | RequestError::SlowTables(_) => {
            Status::unavailable(message)
        }
    }
}
