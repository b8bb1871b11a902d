//! The protocol of a room: one KV transfer.
//!
//! ```text
//! receiver                                   sender
//!    | -- Invite (the RMA target) -----------> |   on the control stream
//!    | <- Accept (identity, transport) ------- |   on the control stream
//!    | -- Destinations ----------------------> |   on the control stream; the pages are exposed
//!    | <= puts, as the parts become ready ==== |   on the data plane
//!    | <= flush, and only then the Sentinel == |   on the data plane
//!    | -- Resend (bad parts), or Close ------> |   on the control stream
//!    | <- Drained ---------------------------- |   on the control stream; no write will follow
//! ```

#[cfg(any(test, fuzzing))]
pub mod invariants;
mod manifest;
mod message;
mod receiver;
mod sender;

use std::{any::Any, fmt, ops::Range, sync::Arc, time::Duration};

use futures::{Stream, StreamExt};
pub use message::{RmaTarget, RoomId, Transport};
pub use receiver::{Arrival, ReceiveBuffer, ReceiveHandle, Receiver};
pub use sender::{Connector, Put, SealedChunk, SendHandle, Sender};
use tokio::{sync::mpsc, time::Instant};

use crate::{DataPlaneError, Identity, audit::Journal};

/// How often a busy sender says that it is alive.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A peer that owes a message for this long is given up.
pub const SILENCE: Duration = Duration::from_secs(4);
/// Waits that depend on the size of a room allow for a data plane, or a check, as slow as this.
const SLOWEST_BYTES_PER_SECOND: f64 = 10e6;

/// Keeps bytes from being reused while the data plane may read them.
pub type Hold = Arc<dyn Any + Send + Sync>;

/// One page of one pool, and where it lies in this process's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub pool: u32,
    pub page: u32,
    pub bytes: Range<usize>,
}

/// What all the rooms of one worker share.
pub struct LocalPeer {
    pub identity: Identity,
    /// The pools' names, by number.
    pub pools: Vec<String>,
    pub journal: Arc<dyn Journal>,
}

/// The control connection of one room. It keeps order, and ends rather than lose a frame.
pub struct ControlStream {
    pub outgoing: mpsc::Sender<Vec<u8>>,
    pub incoming: Box<dyn Stream<Item = Result<Vec<u8>, String>> + Send + Unpin>,
}

/// Why a room was abandoned.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RoomError {
    #[error("the request was withdrawn")]
    Withdrawn,
    #[error("the peer fell silent")]
    Silent,
    #[error("the peer hung up: {0}")]
    HungUp(String),
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
    #[error("the pages could not be computed: {0}")]
    Source(String),
    #[error("{0} parts were still damaged after they had been sent again")]
    Damaged(usize),
    #[error("the link to the peer was closed")]
    Fenced,
    #[error(transparent)]
    DataPlane(#[from] DataPlaneError),
}

impl ControlStream {
    /// Frames that may wait in `outgoing`: far more than a room sends apart from heartbeats.
    pub const CAPACITY: usize = 16;

    /// A frame that cannot be queued is dropped: its reader has gone or has long been deaf, and
    /// the deadline on its answer ends the room.
    fn say(&self, message: &impl prost::Message) {
        let _ = self.outgoing.try_send(message::seal(message));
    }

    async fn hear<M: prost::Message + Default>(&mut self) -> Result<M, RoomError> {
        let frame =
            self.incoming.next().await.unwrap_or_else(|| Err("the control stream ended".into()));
        message::open(&frame.map_err(RoomError::HungUp)?)
    }
}

async fn by<T, E: Into<RoomError>>(
    deadline: Instant,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, RoomError> {
    tokio::time::timeout_at(deadline, work).await.or(Err(RoomError::Silent))?.map_err(Into::into)
}

fn soon() -> Instant {
    Instant::now() + SILENCE
}

impl fmt::Display for RoomId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:016x}-{}", self.incarnation, self.number)
    }
}
