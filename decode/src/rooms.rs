//! Gets a prompt's pages from a prefill worker.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use baton_engine::{AllocationRequest, History, Purpose, RequestError};
use baton_proto::{GenerateRequest, Open};
use baton_transfer::{
    Link,
    room::{Arrival, Receiver, RoomError, RoomId},
};
use baton_worker::{Incoming, Worker};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::peer::Peer;

/// How many prefill workers are tried for one prompt.
const MOST_TRIES: usize = 2;
/// Peers without rooms are forgotten when there are more than this.
const MOST_PEERS: usize = 256;

pub struct Rooms {
    worker: Arc<Worker>,
    peers: Mutex<HashMap<String, Arc<Peer>>>,
    opened: AtomicU64,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    /// Computing the pages here would fail too.
    #[error(transparent)]
    Job(#[from] RequestError),
    #[error(transparent)]
    Room(#[from] RoomError),
}

impl Rooms {
    pub fn new(worker: Arc<Worker>) -> Self {
        Self { worker, peers: Mutex::default(), opened: AtomicU64::new(0) }
    }

    /// Has a prefill worker send what is not cached of `tokens`, unless this worker is to compute it.
    pub async fn fetch(
        &self,
        tokens: Vec<u32>,
        request: &GenerateRequest,
    ) -> Result<History, RequestError> {
        let (need, addresses) =
            (self.worker.engine.need(&tokens, &request.cache_salt), &request.prefill_workers);
        let locally = |reason| {
            metrics::counter!("baton_local_prefills_total", "reason" => reason).increment(1);
            Ok(History::Local(need.clone()))
        };
        if self.lacks_little(&need) {
            return locally("short_prompt");
        }
        let Some(link) = self.worker.link.as_ref().filter(|_| !addresses.is_empty()) else {
            return locally("no_prefill_worker");
        };
        for address in addresses.iter().take(MOST_TRIES) {
            match self.fetch_from(self.peer(address), link, (&tokens, &need), request).await {
                Ok(Some(history)) => return Ok(history),
                Ok(None) => return locally("short_prompt"),
                Err(Failure::Job(error)) => return Err(error),
                Err(Failure::Room(error)) => {
                    let (request_id, error) = (&request.request_id, error.to_string());
                    tracing::warn!(request_id, prefill = address, error, "a room failed");
                }
            }
        }
        locally("room_failed")
    }

    fn lacks_little(&self, need: &AllocationRequest) -> bool {
        let missing = need.tokens - self.worker.engine.cache().cached_tokens(need);
        missing < self.worker.settings.scheduler.local_prefill_below.max(1)
    }

    /// `None` if another request has brought nearly all of it while this one waited.
    async fn fetch_from(
        &self,
        peer: Arc<Peer>,
        link: &Link,
        (tokens, need): (&[u32], &AllocationRequest),
        request: &GenerateRequest,
    ) -> Result<Option<History>, Failure> {
        let (worker, request_id) = (self.worker.clone(), request.request_id.clone());
        let (pool, need) = (
            self.worker.engine.cache(),
            AllocationRequest { purpose: Purpose::Receive, ..need.clone() },
        );
        let missing = pool.layout().pages_for(tokens.len() - pool.cached_tokens(&need));
        let permit = peer.allow(missing).await.ok_or(RoomError::Silent)?;
        let pages = Incoming(worker.engine.reserve(need.clone()).await?);
        if self.lacks_little(&AllocationRequest { purpose: Purpose::Compute, ..need.clone() }) {
            return Ok(None);
        }

        let number = self.opened.fetch_add(1, Ordering::Relaxed);
        let room = RoomId { incarnation: worker.station.identity.incarnation, number };
        let inlet = link.inlet(&peer.address, room).await.map_err(RoomError::from)?;
        let open = Open {
            tokens: tokens.into(),
            fingerprint: worker.engine.fingerprint().0.clone(),
            cache_salt: request.cache_salt.clone(),
            request_id: request_id.clone(),
            skipped_pages: pages.0.cached_pages() as u32,
        };
        let line = peer.line(open, &worker.credentials);
        let line = line.map_err(|status| RoomError::HungUp(status.message().into()))?;

        // The room outlives this call, for as long as its pages are in quarantine.
        let (answer, answered) = oneshot::channel();
        let receiving = tokio::spawn(async move {
            let receiver = Receiver::invite(&worker.station, line, inlet, room, &request_id);
            receiver.receive(pages, answer).await;
            drop(permit);
        });
        let result = answered.await.unwrap_or(Err(RoomError::Withdrawn));
        if matches!(result, Err(RoomError::Silent)) {
            tokio::spawn(async move { peer.shun_during(receiving).await });
        }
        let Arrival { pages, transport, reused_tokens } = result?;
        link.note_transport(transport);
        let reused_tokens = tokens.len().min(reused_tokens as usize);
        Ok(Some(History::Received { need, pages: pages.into(), reused_tokens }))
    }

    fn peer(&self, address: &str) -> Arc<Peer> {
        let mut peers = self.peers.lock();
        if peers.len() > MOST_PEERS {
            peers.retain(|_, peer| Arc::strong_count(peer) > 1);
        }
        let most_pages = self.worker.engine.cache().usage().total.div_ceil(2);
        let new = || Arc::new(Peer::new(address, most_pages));
        peers.entry(address.into()).or_insert_with(new).clone()
    }
}
