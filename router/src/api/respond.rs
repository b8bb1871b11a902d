//! Sends a request's reply in its API's format, whole or as server-sent events.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    body::Bytes,
    http::header,
    response::{IntoResponse, Response, Sse, sse::Event},
};
use baton_proto::GenerateReply;
use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    body::{Admitted, Held},
    set_header,
};
use crate::{
    error::ApiError,
    proof::Trail,
    reply::{Delta, Reply, ValidRequest},
};

/// A stream's headers wait this long for its first token, so that an early failure has a status.
const FIRST_TOKEN_PATIENCE: Duration = Duration::from_secs(2);
pub const KEEP_ALIVE: Duration = Duration::from_secs(3);
/// The most that an encoder may hold of its reply.
const LARGEST_REPLY_BYTES: usize = 400 << 20;
/// A reply that is larger is written out on a blocking thread.
const SMALL_REPLY_BYTES: usize = 256 << 10;

/// Encodes one reply in one API's format. Each method gives the events that a stream would carry.
pub trait ReplyEncoder: Send + 'static {
    fn metadata(&mut self) -> &mut ReplyMetadata;
    /// `first` is the delta that will be pushed next, if it has come.
    fn start(&mut self, first: Option<&Delta>) -> Vec<Event>;
    fn push(&mut self, delta: Delta) -> Vec<Event>;
    /// What the API's clients count as a sign of life.
    fn keep_alive(&mut self) -> Event;
    fn finish(&mut self) -> Vec<Event>;
    fn fail(&mut self, error: &ApiError) -> Vec<Event>;
    /// The reply as one JSON object, for a request that does not stream. `finish` comes first.
    fn whole(&self) -> Vec<u8>;
    /// About the memory that it needs for the reply so far.
    fn held_bytes(&self) -> usize;
}

/// An encoder, and the memory that its request has been granted.
struct Metered<E> {
    encoder: E,
    held: Held,
    request_bytes: usize,
    trail: Trail,
}

/// A whole reply, which counts against the budget until its client has read it.
struct WholeReply {
    json: Vec<u8>,
    _held: Held,
}

/// The id, the model and the token usage, which the replies of every API have.
#[derive(Clone)]
pub struct ReplyMetadata {
    pub id: String,
    pub model: String,
    pub created: i64,
    /// Of the worker that gave the first token, or else that is to give it.
    pub system_fingerprint: Option<String>,
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub reasoning_tokens: usize,
    pub cached_tokens: usize,
}

impl ReplyMetadata {
    pub fn new(request: &Admitted, valid: &ValidRequest) -> Self {
        Self {
            id: request.trail.request_id(),
            model: request.router.model.name.clone(),
            created: jiff::Timestamp::now().as_second(),
            system_fingerprint: None,
            prompt_tokens: valid.prompt_tokens(),
            completion_tokens: 0,
            reasoning_tokens: 0,
            cached_tokens: 0,
        }
    }

    fn count(&mut self, delta: &Delta) {
        if self.completion_tokens == 0 {
            self.system_fingerprint = Some(delta.worker.system_fingerprint());
        }
        self.completion_tokens += 1;
        self.cached_tokens += delta.token.cached_tokens as usize;
        self.reasoning_tokens += usize::from(delta.is_reasoning);
    }
}

impl<E: ReplyEncoder> Metered<E> {
    fn push(&mut self, delta: Delta) -> Result<Vec<Event>, ApiError> {
        self.encoder.metadata().count(&delta);
        let events = self.encoder.push(delta);
        self.charge().map(|()| events)
    }

    fn charge(&mut self) -> Result<(), ApiError> {
        self.held.charge(self.request_bytes, self.encoder.held_bytes())
    }
}

impl Held {
    pub fn charge(&mut self, request_bytes: usize, reply_bytes: usize) -> Result<(), ApiError> {
        match reply_bytes {
            ..=LARGEST_REPLY_BYTES => self.memory.resize(request_bytes + reply_bytes),
            _ => Err(ApiError::ReplyTooLarge(LARGEST_REPLY_BYTES)),
        }
    }
}

pub async fn respond(
    Admitted { router, trail, key, is_dry_run, affinity, permit, held, .. }: Admitted,
    valid: Arc<ValidRequest>,
    streams: bool,
    encoder: impl ReplyEncoder,
) -> Result<Response, ApiError> {
    trail.note_prepared(&valid);
    let mut metered = Metered { encoder, held, request_bytes: valid.held_bytes(), trail };
    metered.charge()?;
    if is_dry_run {
        let orders = || to_json(&Vec::from_iter((0..valid.choices()).map(|at| valid.order(at))));
        return whole(tokio::task::block_in_place(orders), metered.held);
    }
    let Reply { mut worker, mut deltas } =
        valid.start(&router, &metered.trail, &key, affinity, permit).await?;
    let mut response = if streams {
        let first =
            timeout(FIRST_TOKEN_PATIENCE, deltas.next()).await.ok().flatten().transpose()?;
        worker = first.as_ref().map(|delta| delta.worker.clone()).or(worker);
        metered.encoder.metadata().system_fingerprint =
            worker.as_ref().map(|worker| worker.system_fingerprint());
        let opening = metered.encoder.start(first.as_ref());
        let rest = events(metered, stream::iter(first.map(Ok)).chain(deltas).boxed());
        let events = Sse::new(stream::iter(opening).chain(rest).map(Ok::<_, Infallible>));
        ([("x-accel-buffering", "no")], events).into_response()
    } else {
        while let Some(delta) = deltas.next().await.transpose()? {
            worker = Some(delta.worker.clone());
            metered.push(delta)?;
        }
        let Metered { mut encoder, held, request_bytes, .. } = metered;
        let is_small = request_bytes + encoder.held_bytes() < SMALL_REPLY_BYTES;
        let mut write = move || {
            encoder.finish();
            encoder.whole()
        };
        whole(if is_small { write() } else { tokio::task::block_in_place(write) }, held)?
    };
    set_header(&mut response, "x-baton-seed", &valid.sampling.seed.to_string());
    if let Some(worker) = worker {
        set_header(&mut response, "x-baton-decode", &worker.id);
    }
    Ok(response)
}

pub fn whole(json: Vec<u8>, mut held: Held) -> Result<Response, ApiError> {
    held.memory.resize(json.len())?;
    let body = Bytes::from_owner(WholeReply { json, _held: held });
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

impl AsRef<[u8]> for WholeReply {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

pub fn to_json(reply: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(reply).unwrap_or_default()
}

type Deltas = BoxStream<'static, Result<Delta, ApiError>>;

/// Tokens that the parser holds back give no event, so keep-alives go by the last event.
fn events<E: ReplyEncoder>(metered: Metered<E>, deltas: Deltas) -> impl Stream<Item = Event> {
    let step = |state: Option<(Metered<E>, Deltas, Instant)>| async move {
        let (mut metered, mut deltas, last_event) = state?;
        let events = match timeout_at(last_event + KEEP_ALIVE, deltas.next()).await {
            Ok(Some(delta)) => delta.and_then(|delta| metered.push(delta)),
            Ok(None) => return Some((metered.encoder.finish(), None)),
            Err(_) => Ok(vec![metered.encoder.keep_alive()]),
        };
        Some(match events {
            Ok(events) if events.is_empty() => (events, Some((metered, deltas, last_event))),
            Ok(events) => (events, Some((metered, deltas, Instant::now()))),
            Err(error) => {
                metrics::counter!("baton_stream_errors_total").increment(1);
                metered.trail.note_error(&error);
                (metered.encoder.fail(&error), None)
            }
        })
    };
    stream::unfold(Some((metered, deltas, Instant::now())), step).flat_map(stream::iter)
}

/// A token's logprob and its alternatives. `spell` gives an id's name and its bytes.
pub fn logprob<'a>(token: &GenerateReply, spell: impl Fn(u32) -> (String, &'a [u8])) -> Value {
    let entry = |id, logprob: f32| {
        let (name, bytes) = spell(id);
        json!({"token": name, "logprob": logprob, "bytes": bytes})
    };
    let mut chosen = entry(token.token, token.logprob());
    chosen["top_logprobs"] = token.top.iter().map(|top| entry(top.token, top.logprob)).collect();
    chosen
}

/// An event that is named after the `type` in its data.
pub fn typed_event(data: &Value) -> Event {
    Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}
