//! What a decode worker keeps about one prefill worker.

use std::sync::Arc;

use baton_proto::{
    Connection, Credentials, MESSAGE_BYTES, Open, RoomRequest, prefill_client::PrefillClient,
    room_request::Message,
};
use baton_transfer::room::Line;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Result};

pub struct Peer {
    pub address: String,
    client: Mutex<Option<PrefillClient<Connection>>>,
    /// Pages that may still be exposed to it, so that one frozen peer cannot hold the whole pool.
    allowance: Arc<Semaphore>,
    most_pages: usize,
    /// Its rooms that fell silent and whose pages are still in quarantine.
    silent_rooms: watch::Sender<usize>,
}

impl Peer {
    pub fn new(address: &str, most_pages: usize) -> Self {
        Self {
            address: address.into(),
            client: Mutex::default(),
            allowance: Arc::new(Semaphore::new(most_pages)),
            most_pages,
            silent_rooms: watch::Sender::default(),
        }
    }

    /// Waits until `pages` may be exposed, or gives `None` as soon as the peer is silent.
    /// A room larger than the allowance takes all of it.
    pub async fn allow(&self, pages: usize) -> Option<OwnedSemaphorePermit> {
        let pages = pages.min(self.most_pages).try_into().ok()?;
        let mut silent_rooms = self.silent_rooms.subscribe();
        tokio::select! {
            biased;
            _ = silent_rooms.wait_for(|&rooms| rooms > 0) => None,
            permit = self.allowance.clone().acquire_many_owned(pages) => permit.ok(),
        }
    }

    /// Opens no more rooms with the peer until `quarantine` has ended.
    pub async fn shun_during(&self, quarantine: impl Future) {
        // The connection may lead nowhere. Rooms that are on it keep it, to hear of a drain.
        self.client.lock().take();
        self.silent_rooms.send_modify(|rooms| *rooms += 1);
        quarantine.await;
        self.silent_rooms.send_modify(|rooms| *rooms -= 1);
    }

    /// The call is made when the line is first listened to.
    pub fn line(&self, open: Open, credentials: &Credentials) -> Result<Line> {
        let mut client = match &mut *self.client.lock() {
            Some(client) => client.clone(),
            none => {
                let client = PrefillClient::new(baton_proto::connect(&self.address, credentials)?);
                none.insert(client.max_decoding_message_size(MESSAGE_BYTES)).clone()
            }
        };
        let (outgoing, frames) = mpsc::channel(Line::CAPACITY);
        let requests = stream::iter([Message::Open(open)])
            .chain(ReceiverStream::new(frames).map(Message::Frame))
            .map(|message| RoomRequest { message: Some(message) });
        let call = async move { client.open_room(requests).await.map(Response::into_inner) };
        let replies = stream::once(call).try_flatten().map_ok(|reply| reply.frame);
        let incoming = replies.map_err(|status| baton_proto::describe(&status)).boxed();
        Ok(Line { outgoing, incoming: Box::new(incoming) })
    }
}
