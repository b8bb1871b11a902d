//! Rooms' connections on UCX. One thread owns every UCX object; the rest send it commands.
//!
//! A receiver gives each sender a UCX worker of its own, its *RMA target*. Destroying that worker
//! closes every socket and queue pair that leads to it, which is what fences a remote sender.

mod context;
mod endpoint;
mod environment;
mod receive;
mod send;
mod stream;
mod thread;
mod worker;

use std::{collections::HashMap, os::fd::OwnedFd, sync::Arc};

pub use context::{Mapping, Ucx};
pub use environment::{Environment, NetworkScope};
use parking_lot::Mutex;
pub use receive::UcxReceiveHandle;
use rustix::event::{EventfdFlags, eventfd};
use thread::Command;
use tokio::sync::{mpsc, oneshot};

/// Commands that may wait for the data plane's thread before their senders have to.
const QUEUED_COMMANDS: usize = 1024;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum DataPlaneError {
    #[error("UCX 1.13 or later is needed (on Debian and Ubuntu, install libucx0): {0}")]
    Missing(String),
    #[error("UCX could not {action}: {status}")]
    Failed { action: &'static str, status: String },
    #[error("UCX must start while its process has one thread, to set UCX's variables")]
    StartedLate,
    #[error("the connection is closed")]
    Closed,
    #[error("a put lies outside the KV cache")]
    OutOfBounds,
}

/// A worker's KV cache memory, and its connections to other workers'.
#[derive(Clone)]
pub struct DataPlane {
    commands: Commands,
    mapping: Arc<Mapping>,
    /// The open RMA target of each sender.
    rma_targets: Arc<tokio::sync::Mutex<HashMap<String, receive::OpenTarget>>>,
    transport: Arc<Mutex<Option<String>>>,
}

#[derive(Clone)]
struct Commands {
    queue: mpsc::Sender<Command>,
    waker: Arc<OwnedFd>,
}

impl DataPlane {
    pub fn start(mapping: Mapping) -> Result<Self, DataPlaneError> {
        Self::start_with(mapping, || ())
    }

    /// `prepare` runs first on the thread that makes every call to UCX.
    pub fn start_with(
        mapping: Mapping,
        prepare: impl FnOnce() + Send + 'static,
    ) -> Result<Self, DataPlaneError> {
        let mapping = Arc::new(mapping);
        let failed = |error: std::io::Error| DataPlaneError::Failed {
            action: "start its thread",
            status: error.to_string(),
        };
        let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let waker = Arc::new(waker.map_err(|error| failed(error.into()))?);
        let (queue, inbox) = mpsc::channel(QUEUED_COMMANDS);
        let owned = (mapping.clone(), waker.clone());
        std::thread::Builder::new()
            .name("data-plane".into())
            .spawn(move || {
                prepare();
                thread::run(&owned.0, inbox, &owned.1);
            })
            .map_err(failed)?;
        let commands = Commands { queue, waker };
        Ok(Self { commands, mapping, rma_targets: Arc::default(), transport: Arc::default() })
    }

    pub fn mapping(&self) -> Arc<Mapping> {
        self.mapping.clone()
    }

    /// The transport of the latest room, if there has been one.
    pub fn transport(&self) -> Option<String> {
        self.transport.lock().clone()
    }

    pub fn note_transport(&self, transport: crate::room::Transport) {
        let mut latest = self.transport.lock();
        if latest.as_ref() != Some(&transport.name) {
            tracing::info!(transport = transport.name, "pages travel by");
            *latest = Some(transport.name);
        }
    }
}

impl Commands {
    /// If the thread has gone, the command is dropped, and so is any reply that it carries.
    async fn tell(&self, command: Command) {
        let _ = self.queue.send(command).await;
        // The write fails only when the counter is full, and then the thread wakes anyway.
        let _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
    }

    async fn ask<T>(
        &self,
        command: impl FnOnce(thread::Reply<T>) -> Command,
    ) -> Result<T, DataPlaneError> {
        let (reply, answer) = oneshot::channel();
        self.tell(command(reply)).await;
        answer.await.unwrap_or(Err(DataPlaneError::Closed))
    }
}
