//! A decode worker's connections to prefill workers, which last as long as those answer.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use baton_engine::{Reserved, Transfers, Verified};
use baton_proto::{
    Connection, MESSAGE_BYTES, Open, RoomRequest, StatusRequest, prefill_client::PrefillClient,
    room_request::Message, worker_client::WorkerClient,
};
use baton_transfer::{
    DataPlane, UcxReceiveHandle,
    room::{Arrival, ControlStream, LocalPeer, Receiver, RoomError, RoomId, SILENCE},
};
use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use parking_lot::Mutex;
use tokio::{
    sync::{RwLock, mpsc},
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Response;

use crate::{Incoming, Network, Worker, links::Outcome, rooms};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Peers {
    worker: Arc<Worker>,
    data_plane: DataPlane,
    /// Every peer that has an RMA target, by address. A connection that may lead nowhere is
    /// dropped.
    connections: Mutex<HashMap<String, Option<Connection>>>,
    /// Rooms are opened under the read lock, and peers forgotten under the write lock.
    opening: RwLock<()>,
    /// The room number of the next trial. Trials count down, and real rooms count up.
    next_trial: AtomicU64,
}

/// Runs each room in a task of its own, for as long as the engine lives.
pub fn serve_rooms(worker: Arc<Worker>, data_plane: DataPlane, mut transfers: Transfers) {
    let peers = Arc::new(Peers {
        worker,
        data_plane,
        connections: Mutex::default(),
        opening: RwLock::default(),
        next_trial: u64::MAX.into(),
    });
    peers.worker.peers.get_or_init(|| Arc::downgrade(&peers));
    tokio::spawn(peers.clone().forget_the_departed());
    tokio::spawn(async move {
        let mut opened = 0;
        while let Some(transfer) = transfers.recv().await {
            let peers = peers.clone();
            tokio::spawn(async move { rooms::receive(&*peers, opened, transfer).await });
            opened += 1;
        }
    });
}

impl Peers {
    fn connection(&self, address: &str) -> Result<Connection, RoomError> {
        let mut connections = self.connections.lock();
        if let Some(Some(connection)) = connections.get(address) {
            return Ok(connection.clone());
        }
        let connection = baton_proto::connect(address, &self.worker.credentials)
            .map_err(|status| RoomError::HungUp(status.message().into()))?;
        connections.insert(address.into(), Some(connection.clone()));
        Ok(connection)
    }

    /// Calls the peer, and has it connect back through UCX, as a room would.
    pub async fn try_link(self: Arc<Self>, address: String) -> Outcome {
        let connection = self.connection(&address).ok()?;
        let mut client = WorkerClient::new(connection.clone());
        let status =
            match timeout(SILENCE, client.get_status(StatusRequest::default())).await.ok()? {
                Ok(status) => status.into_inner(),
                Err(refusal) => return Some(Err(baton_proto::describe(&refusal))),
            };
        // A worker that does not give its version does not know trials either.
        let Some(theirs) = status.ucx_version else { return Some(Ok(())) };
        let local = &self.worker.local;
        let room = RoomId {
            incarnation: local.identity.incarnation,
            number: self.next_trial.fetch_sub(1, Relaxed),
        };
        let trial = async {
            let (_, receive_handle) = self.open(&address, room).await?;
            let control = control(connection, None);
            Receiver::invite(local, control, receive_handle, room, "trial").try_link().await
        };
        let own = self.worker.ucx_version.as_deref().unwrap_or_default();
        Some(
            trial.await.map_err(|error| {
                format!("{error} (UCX is {theirs} on prefill and {own} on decode)")
            }),
        )
    }

    async fn open(
        &self,
        peer: &str,
        room: RoomId,
    ) -> Result<(Connection, UcxReceiveHandle), RoomError> {
        let _opening = self.opening.read().await;
        Ok((self.connection(peer)?, self.data_plane.receive_handle(peer, room).await?))
    }

    /// An RMA target costs descriptors and megabytes, and rollouts bring new addresses without end.
    async fn forget_the_departed(self: Arc<Self>) {
        loop {
            sleep(PROBE_INTERVAL).await;
            let addresses = Vec::from_iter(self.connections.lock().keys().cloned());
            join_all(addresses.iter().map(|address| self.forget_unless_it_answers(address))).await;
        }
    }

    async fn forget_unless_it_answers(&self, address: &str) {
        let Ok(connection) = self.connection(address) else { return };
        let mut client = WorkerClient::new(connection);
        if let Ok(Ok(_)) = timeout(SILENCE, client.get_status(StatusRequest::default())).await {
            return;
        }
        let _alone = self.opening.write().await;
        if self.data_plane.close_rma_target_if_idle(address).await {
            self.connections.lock().remove(address);
        }
    }
}

impl Network for Peers {
    type ReceiveHandle = UcxReceiveHandle;
    type ReceiveBuffer = Incoming;

    fn local(&self) -> &LocalPeer {
        &self.worker.local
    }

    async fn connect(
        &self,
        peer: &str,
        room: RoomId,
        open: Open,
    ) -> Result<(ControlStream, UcxReceiveHandle), RoomError> {
        let (connection, receive_handle) = self.open(peer, room).await?;
        let fingerprint = self.worker.engine.bounds().fingerprint.0.clone();
        Ok((control(connection, Some(Open { fingerprint, ..open })), receive_handle))
    }

    fn receive_buffer(&self, _: RoomId, pages: Reserved) -> Incoming {
        Incoming(pages)
    }

    fn note(&self, peer: &str, outcome: Result<&Arrival<Verified>, &RoomError>) {
        match outcome {
            Ok(arrival) => self.data_plane.note_transport(arrival.transport.clone()),
            // Rooms that are on the connection keep it, to hear of a drain.
            Err(RoomError::Silent) => drop(self.connections.lock().insert(peer.into(), None)),
            Err(_) => {}
        }
    }
}

/// The control stream of a room, or of a link trial if `open` is `None`. The call starts at the
/// first read.
fn control(connection: Connection, open: Option<Open>) -> ControlStream {
    let mut client = PrefillClient::new(connection).max_decoding_message_size(MESSAGE_BYTES);
    let (outgoing, frames) = mpsc::channel(ControlStream::CAPACITY);
    let is_trial = open.is_none();
    let requests = stream::iter(open.map(Message::Open))
        .chain(ReceiverStream::new(frames).map(Message::Frame))
        .map(|message| RoomRequest { message: Some(message) });
    let call = async move {
        let replies = if is_trial {
            client.try_link(requests).await
        } else {
            client.open_room(requests).await
        };
        replies.map(Response::into_inner)
    };
    let replies = stream::once(call).try_flatten().map_ok(|reply| reply.frame);
    let incoming = replies.map_err(|status| baton_proto::describe(&status)).boxed();
    ControlStream { outgoing, incoming: Box::new(incoming) }
}
