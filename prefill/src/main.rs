//! Computes prompts, and writes their pages into the KV caches of the decode workers that ask.

use std::{
    pin::{Pin, pin},
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use baton_engine::{Chunk, Fingerprint, Miss, RequestError};
use baton_proto::{
    MESSAGE_BYTES, Open, Role, RoomReply, RoomRequest,
    prefill_server::{Prefill, PrefillServer},
    room_request::Message,
};
use baton_transfer::{
    DataPlane,
    room::{ControlStream, RoomError, SILENCE, SealedChunk, Sender},
};
use baton_worker::{Worker, sealed_chunk_of, status_of, wire};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::{sync::mpsc, task::spawn_blocking, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Result, Status, Streaming, service::Routes};

const STALL_CHECK: Duration = Duration::from_secs(1);

type Frames = Pin<Box<dyn Stream<Item = Result<RoomReply>> + Send>>;

struct Rooms(Arc<Worker>);

fn main() -> ExitCode {
    baton_worker::run(Role::Prefill, "Computes prompts for Baton's decode workers", |worker| {
        Routes::new(PrefillServer::new(Rooms(worker)).max_decoding_message_size(MESSAGE_BYTES))
    })
}

#[tonic::async_trait]
impl Prefill for Rooms {
    type OpenRoomStream = Frames;
    type TryLinkStream = Frames;

    async fn try_link(&self, request: Request<Streaming<RoomRequest>>) -> Result<Response<Frames>> {
        let worker = self.0.clone();
        let data_plane = data_plane_of(&worker)?;
        let accept = async move |control| {
            Sender::accept(&worker.local, control, &data_plane).await.map(drop)
        };
        Ok(run_room(request.into_inner(), accept))
    }

    async fn open_room(
        &self,
        request: Request<Streaming<RoomRequest>>,
    ) -> Result<Response<Self::OpenRoomStream>> {
        let worker = self.0.clone();
        let mut requests = request.into_inner();
        let Open {
            tokens,
            fingerprint,
            cache_salt,
            skipped_pages,
            request_id,
            page_checksums,
            mut claim,
        } = opening(&mut requests).await?;
        let span = wire::span("prefill", &mut claim, &request_id);
        span.set("baton.tokens", tokens.len() as i64);
        let call = worker.drain.admit()?;
        let length = tokens.len();
        if let Some(difference) =
            worker.engine.bounds().fingerprint.difference(&Fingerprint(fingerprint))
        {
            return Err(Status::failed_precondition(difference));
        }
        let data_plane = data_plane_of(&worker)?;
        let chunks = worker
            .engine
            .intake()
            .prefill(
                &request_id,
                wire::claim(claim),
                tokens,
                &cache_salt,
                skipped_pages as usize,
                page_checksums,
            )
            .map_err(status_of)?;
        let chunks = chunks.inspect_ok(move |Chunk { reuse, is_last, .. }| {
            if *is_last {
                tracing::info!(
                    request_id,
                    tokens = length,
                    cached_tokens = reuse.tokens(),
                    miss = reuse.miss.map(Miss::name),
                    pages_that_decode_has = skipped_pages,
                    "computed a room's prompt"
                );
            }
        });

        Ok(run_room(requests, async move |control| {
            let _held = call;
            let sender = Sender::accept(&worker.local, control, &data_plane).await?;
            data_plane.note_transport(sender.transport());
            sender.send(sealed_chunks(&worker, chunks)).await.inspect_err(|error| span.fail(error))
        }))
    }
}

fn data_plane_of(worker: &Worker) -> Result<DataPlane> {
    worker.data_plane.clone().ok_or_else(|| Status::internal("there is no data plane"))
}

/// In a task of its own, a room drains its puts even if the call is cancelled.
fn run_room<F>(
    requests: Streaming<RoomRequest>,
    room: impl FnOnce(ControlStream) -> F,
) -> Response<Frames>
where
    F: Future<Output = Result<(), RoomError>> + Send + 'static,
{
    let (outgoing, frames) = mpsc::channel(ControlStream::CAPACITY);
    let room =
        tokio::spawn(room(ControlStream { outgoing, incoming: Box::new(requests.map(frame_of)) }));
    let failure = stream::once(room)
        .filter_map(async |ended| Some(Err(Status::aborted(ended.ok()?.err()?.to_string()))));
    let frames = ReceiverStream::new(frames).map(|frame| Ok(RoomReply { frame }));
    Response::new(Box::pin(frames.chain(failure)))
}

async fn opening(requests: &mut Streaming<RoomRequest>) -> Result<Open> {
    let first = timeout(SILENCE, requests.message()).await;
    match first.or(Err(Status::deadline_exceeded("the room was not opened in time")))?? {
        Some(RoomRequest { message: Some(Message::Open(open)) }) => Ok(open),
        _ => Err(Status::invalid_argument("a room's first message must be `open`")),
    }
}

fn frame_of(request: Result<RoomRequest>) -> Result<Vec<u8>, String> {
    match request.map_err(|status| baton_proto::describe(&status))?.message {
        Some(Message::Frame(frame)) => Ok(frame),
        _ => Err("a message is not a frame".into()),
    }
}

/// Ends in an error if the engine stalls, since the room's heartbeats would hide that.
fn sealed_chunks(
    worker: &Worker,
    chunks: impl Stream<Item = Result<Chunk, RequestError>> + Unpin,
) -> impl Stream<Item = Result<SealedChunk, String>> {
    stream::unfold(chunks, async |mut chunks| {
        let chunk = {
            let mut next = pin!(async { Some(export(chunks.next().await?).await) });
            loop {
                match (timeout(STALL_CHECK, &mut next).await, worker.fault()) {
                    (Ok(chunk), _) => break chunk?,
                    (Err(_), Some(fault)) => break Err(fault),
                    (Err(_), None) => {}
                }
            }
        };
        Some((chunk, chunks))
    })
}

/// On another thread, so that the room's heartbeats go on while a busy GPU gives up the pages.
async fn export(chunk: Result<Chunk, RequestError>) -> Result<SealedChunk, String> {
    let chunk = chunk.map_err(|error| error.to_string())?;
    let span = tracing::Span::current();
    let exported = spawn_blocking(move || span.in_scope(|| sealed_chunk_of(chunk)));
    exported.await.map_err(|error| error.to_string())
}
