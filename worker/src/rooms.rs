//! Runs the rooms that a decode worker's scheduler asks for, and tells it how each went.

use baton_engine::{Reserved, Reuse, RoomFailure, RoomOrder, RoomReport, Transfer, Verified};
use baton_proto::{Message, Open, RoomNote};
use baton_transfer::room::{
    Arrival, ControlStream, LocalPeer, ReceiveBuffer, ReceiveHandle, Receiver, RoomError, RoomId,
};
use tokio::sync::oneshot;

use crate::{blocking, wire};

/// How a decode worker reaches its peers: by gRPC and UCX, or in a simulation.
pub trait Network: Sync {
    type ReceiveHandle: ReceiveHandle;
    type ReceiveBuffer: ReceiveBuffer<Verified = Verified>;

    fn local(&self) -> &LocalPeer;

    /// Asks `peer` to fill `room` with `open`'s prompt. The fingerprint is the network's to add.
    fn connect(
        &self,
        peer: &str,
        room: RoomId,
        open: Open,
    ) -> impl Future<Output = Result<(ControlStream, Self::ReceiveHandle), RoomError>> + Send;

    fn receive_buffer(&self, room: RoomId, pages: Reserved) -> Self::ReceiveBuffer;

    /// Told how each room ended that was not withdrawn.
    fn note(&self, peer: &str, outcome: Result<&Arrival<Verified>, &RoomError>);
}

/// Runs a room until nobody can write its pages any more, which may be long after its request has
/// gone on without it. No other room of this worker may have `number`.
pub async fn receive(network: &impl Network, number: u64, transfer: Transfer) {
    let Transfer { order, mut report } = transfer;
    let RoomOrder { peer, request_id, claim, tokens, cache_salt, pages } = order;
    let room = RoomId { incarnation: network.local().identity.incarnation, number };
    let mut claim = Some(wire::claim_to_send(&claim));
    let span = wire::span("room", &mut claim, &request_id);
    span.set("baton.prefill", peer.clone());
    span.set("baton.skipped_pages", pages.cached_pages() as i64);
    let open = Open {
        claim,
        tokens,
        cache_salt,
        request_id: request_id.to_string(),
        skipped_pages: pages.cached_pages() as u32,
        page_checksums: pages.prefix_checksums(),
        ..Open::default()
    };
    let (answer, answered) = oneshot::channel();
    let run = async {
        match network.connect(&peer, room, open).await {
            Ok((control, receive_handle)) => {
                let receiver =
                    Receiver::invite(network.local(), control, receive_handle, room, &request_id);
                receiver.receive(network.receive_buffer(room, pages), answer).await;
            }
            Err(error) => drop(answer.send(Err(error))),
        }
    };
    let relay = async {
        // The span ends with the outcome, although the room may go on.
        let span = span;
        // Dropping `answered` withdraws the room.
        let outcome = tokio::select! {
            biased;
            Ok(outcome) = answered => outcome,
            () = report.withdrawn() => return,
        };
        network.note(&peer, outcome.as_ref());
        match outcome {
            Ok(arrival) => take_in(arrival, &report),
            Err(error) => {
                span.fail(&error);
                let request_id = &*request_id;
                tracing::warn!(
                    request_id,
                    prefill = &*peer,
                    error = error.to_string(),
                    "a room failed"
                );
                let is_silent = error == RoomError::Silent;
                report.failed(if is_silent { RoomFailure::Silence } else { RoomFailure::Other });
            }
        }
    };
    tokio::join!(biased; run, relay);
}

fn take_in(Arrival { pages, reused_tokens, note, .. }: Arrival<Verified>, report: &RoomReport) {
    match RoomNote::decode(&note[..]).unwrap_or_default() {
        RoomNote { disputed_page: Some(page), .. } => {
            blocking(|| pages.dispute(page as usize).forget());
            report.failed(RoomFailure::Dispute(page as usize));
        }
        RoomNote { reuse: Some(reuse), .. } => {
            count_matching_pages(pages.confirm_prefix());
            report.filled(pages, wire::reuse_of(reuse));
        }
        // A sender that writes no note has compared nothing, and does not say which tier it used.
        RoomNote { reuse: None, .. } => {
            let tokens = reused_tokens as usize;
            let reuse = Reuse { device_tokens: tokens, matched_tokens: tokens, ..Reuse::default() };
            report.filled(pages, reuse);
        }
    }
}

pub fn count_matching_pages(pages: usize) {
    metrics::counter!("baton_verifications_total", "kind" => "pages", "outcome" => "match")
        .increment(pages as u64);
}
