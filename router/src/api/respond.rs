//! Sends a request's reply in its API's format, whole or as server-sent events.

use std::{convert::Infallible, time::Duration};

use axum::{
    Json,
    response::{
        IntoResponse, Response, Sse,
        sse::{Event, KeepAlive},
    },
};
use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use serde_json::Value;

use super::{body::Admitted, set_header};
use crate::{
    error::ApiError,
    reply::{Delta, Reply, ValidRequest},
};

/// A stream's headers wait this long for its first token, so that an early failure has a status.
const FIRST_TOKEN_PATIENCE: Duration = Duration::from_secs(2);
const KEEP_ALIVE: Duration = Duration::from_secs(3);

/// Encodes one reply in one API's format. Each method gives the events that a stream would carry.
pub trait ReplyEncoder: Send + 'static {
    fn start(&mut self) -> Vec<Event>;
    fn push(&mut self, delta: Delta) -> Vec<Event>;
    fn finish(&mut self) -> Vec<Event>;
    fn fail(&mut self, error: &ApiError) -> Vec<Event>;
    /// The reply as one JSON object, for a request that does not stream. `finish` comes first.
    fn to_json(&self) -> Value;
}

/// The id, the model and the token usage, which the replies of every API have.
#[derive(Clone)]
pub struct ReplyMetadata {
    pub id: String,
    pub model: String,
    pub created: i64,
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub reasoning_tokens: usize,
    pub cached_tokens: usize,
}

impl ReplyMetadata {
    pub fn new(request: &Admitted, valid: &ValidRequest) -> Self {
        Self {
            id: request.id.clone(),
            model: request.router.model.name.clone(),
            created: jiff::Timestamp::now().as_second(),
            prompt_tokens: valid.prompts.iter().map(Vec::len).sum(),
            completion_tokens: 0,
            reasoning_tokens: 0,
            cached_tokens: 0,
        }
    }

    pub fn count(&mut self, delta: &Delta) {
        self.completion_tokens += 1;
        self.cached_tokens += delta.token.cached_tokens as usize;
        self.reasoning_tokens += usize::from(delta.is_reasoning);
    }
}

pub async fn respond(
    Admitted { router, id, affinity, permit, .. }: Admitted,
    valid: &ValidRequest,
    streams: bool,
    mut encoder: impl ReplyEncoder,
) -> Result<Response, ApiError> {
    let Reply { mut worker, mut deltas } = valid.start(&router, &id, affinity, permit).await?;
    let mut response = if streams {
        let first = tokio::time::timeout(FIRST_TOKEN_PATIENCE, deltas.next()).await;
        let first = first.ok().flatten().transpose()?;
        worker = first.as_ref().map(|delta| delta.worker.clone()).or(worker);
        let events = events(encoder, stream::iter(first.map(Ok)).chain(deltas).boxed());
        let events = Sse::new(events.map(Ok::<_, Infallible>));
        ([("x-accel-buffering", "no")], events.keep_alive(KeepAlive::new().interval(KEEP_ALIVE)))
            .into_response()
    } else {
        while let Some(delta) = deltas.next().await.transpose()? {
            worker = Some(delta.worker.clone());
            encoder.push(delta);
        }
        encoder.finish();
        Json(encoder.to_json()).into_response()
    };
    if let Some(worker) = worker {
        set_header(&mut response, "x-baton-decode", &worker.id);
    }
    Ok(response)
}

type Deltas = BoxStream<'static, Result<Delta, ApiError>>;

fn events<S: ReplyEncoder>(mut encoder: S, deltas: Deltas) -> impl Stream<Item = Event> {
    let opening = encoder.start();
    let step = |state: Option<(S, Deltas)>| async move {
        let (mut encoder, mut deltas) = state?;
        Some(match deltas.next().await {
            Some(Ok(delta)) => (encoder.push(delta), Some((encoder, deltas))),
            Some(Err(error)) => {
                metrics::counter!("baton_stream_errors_total").increment(1);
                (encoder.fail(&error), None)
            }
            None => (encoder.finish(), None),
        })
    };
    stream::iter(opening)
        .chain(stream::unfold(Some((encoder, deltas)), step).flat_map(stream::iter))
}

/// An event that is named after the `type` in its data.
pub fn typed_event(data: &Value) -> Event {
    Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}

pub fn fresh_id(prefix: &str) -> String {
    format!("{prefix}_{:024x}", rand::random::<u128>() >> 32)
}
