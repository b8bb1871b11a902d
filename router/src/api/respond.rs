//! Sends a job's reply, whole or as server-sent events, in the dialect of its API.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Json,
    response::{
        IntoResponse, Response, Sse,
        sse::{Event, KeepAlive},
    },
};
use baton_proto::GenerateReply;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use serde_json::{Value, json};

use super::{body::Admitted, error_body, set_header};
use crate::{
    Router,
    error::ApiError,
    reply::{Delta, Ending, Job, Reply},
};

/// A stream's headers wait this long for its first token, so that an early failure has a status.
const FIRST_TOKEN_PATIENCE: Duration = Duration::from_secs(2);
const KEEP_ALIVE: Duration = Duration::from_secs(5);

/// How the client wants its reply.
#[derive(Clone, Copy)]
pub struct Wishes {
    pub stream: bool,
    pub streamed_usage: bool,
    pub token_ids: bool,
    pub tokens_as_ids: bool,
}

/// A stretch of one choice: all of it, or one event's worth.
#[derive(Clone, Default)]
pub struct Passage {
    pub choice: usize,
    pub text: String,
    pub tokens: Vec<GenerateReply>,
    pub ending: Option<Ending>,
    /// Whether nothing of the choice has been sent before.
    pub opens: bool,
    /// The characters in the names of the choice's earlier tokens.
    pub offset: usize,
}

/// What differs between the APIs.
pub struct Dialect {
    pub id_prefix: &'static str,
    pub whole_object: &'static str,
    pub event_object: &'static str,
    /// The fields of a choice, other than its index, finish reason and token ids.
    pub choice: fn(&Writer, &Passage) -> Value,
    /// Whether the prompt's ids go beside the choices, or else in each.
    pub shares_prompt: bool,
}

pub struct Writer {
    router: Arc<Router>,
    dialect: &'static Dialect,
    pub job: Job,
    pub wishes: Wishes,
    id: String,
    created: i64,
    completion_tokens: usize,
}

pub async fn respond(
    Admitted { router, id, place, .. }: Admitted,
    (job, wishes): (Job, Wishes),
    dialect: &'static Dialect,
) -> Result<Response, ApiError> {
    let Reply { mut worker, mut deltas } = job.start(&router, &id, place).await?;
    let (id, created) = (format!("{}-{id}", dialect.id_prefix), jiff::Timestamp::now().as_second());
    let mut writer = Writer { router, dialect, job, wishes, id, created, completion_tokens: 0 };
    let mut passages = writer.openings();
    let mut response = if wishes.stream {
        let first = tokio::time::timeout(FIRST_TOKEN_PATIENCE, deltas.next()).await;
        let first = first.ok().flatten().transpose()?;
        worker = first.as_ref().map(|delta| delta.worker.clone()).or(worker);
        let events = writer.events(passages, stream::iter(first.map(Ok)).chain(deltas).boxed());
        let events = events.map(|data| Ok::<_, Infallible>(Event::default().data(data)));
        let events = Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE));
        ([("x-accel-buffering", "no")], events).into_response()
    } else {
        while let Some(delta) = deltas.next().await.transpose()? {
            worker = Some(delta.worker.clone());
            writer.add(&mut passages, delta);
        }
        let mut whole = writer.envelope(&passages);
        whole["usage"] = writer.usage();
        Json(whole).into_response()
    };
    if let Some(worker) = worker {
        set_header(&mut response, "x-baton-decode", &worker.id);
    }
    Ok(response)
}

impl Writer {
    /// A token's name in logprobs.
    pub fn token_name(&self, id: u32) -> String {
        match self.wishes.tokens_as_ids {
            true => format!("token_id:{id}"),
            false => String::from_utf8_lossy(self.token_bytes(id)).into(),
        }
    }

    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.router.model.vocabulary.bytes(id)
    }

    fn openings(&self) -> Vec<Passage> {
        let opening = |choice| Passage { choice, opens: true, ..Passage::default() };
        (0..self.job.choices()).map(opening).collect()
    }

    fn add<'a>(&mut self, passages: &'a mut [Passage], delta: Delta) -> &'a mut Passage {
        let passage = &mut passages[delta.choice];
        passage.text += &delta.text;
        passage.tokens.push(delta.token);
        passage.ending = delta.ending;
        self.completion_tokens += 1;
        passage
    }

    /// The data of each event.
    fn events(
        self,
        passages: Vec<Passage>,
        deltas: BoxStream<'static, Result<Delta, ApiError>>,
    ) -> impl futures::Stream<Item = String> {
        let step = |state: Option<(Self, Vec<Passage>, BoxStream<'static, _>)>| async move {
            let (mut writer, mut passages, mut deltas) = state?;
            let last = match deltas.next().await {
                Some(Ok(delta)) => {
                    let passage = writer.add(&mut passages, delta);
                    let event = writer.event(passage);
                    return Some((Vec::from_iter(event), Some((writer, passages, deltas))));
                }
                Some(Err(error)) => {
                    metrics::counter!("baton_stream_errors_total").increment(1);
                    Some(error_body(&error))
                }
                None => writer.wishes.streamed_usage.then(|| {
                    let mut event = writer.envelope(&[]);
                    event["usage"] = writer.usage();
                    event
                }),
            };
            Some((last.iter().map(Value::to_string).chain(["[DONE]".into()]).collect(), None))
        };
        stream::unfold(Some((self, passages, deltas)), step).flat_map(stream::iter)
    }

    /// Takes what `passage` has gathered, if that is worth an event.
    fn event(&self, passage: &mut Passage) -> Option<String> {
        let wants_tokens = self.wishes.token_ids || self.job.sampling.logprobs.is_some();
        if passage.text.is_empty() && passage.ending.is_none() && !passage.opens && !wants_tokens {
            return None;
        }
        let named = passage.tokens.iter().map(|token| self.token_name(token.token).chars().count());
        let offset = passage.offset + named.sum::<usize>();
        let rest = Passage { choice: passage.choice, offset, ..Passage::default() };
        Some(self.envelope(&[std::mem::replace(passage, rest)]).to_string())
    }

    fn envelope(&self, passages: &[Passage]) -> Value {
        let Dialect { whole_object, event_object, shares_prompt, .. } = self.dialect;
        let mut envelope = json!({
            "id": self.id,
            "object": if self.wishes.stream { event_object } else { whole_object },
            "created": self.created,
            "model": self.router.model.name,
            "choices": passages.iter().map(|passage| self.choice(passage)).collect::<Value>(),
        });
        if *shares_prompt && self.wishes.token_ids && passages.iter().any(|passage| passage.opens) {
            envelope["prompt_token_ids"] = json!(self.job.prompts.first());
        }
        envelope
    }

    fn choice(&self, passage: &Passage) -> Value {
        let mut choice = (self.dialect.choice)(self, passage);
        choice["index"] = passage.choice.into();
        choice["finish_reason"] = json!(passage.ending.map(|ending| match ending {
            Ending::Stop => "stop",
            Ending::Length => "length",
        }));
        if self.wishes.token_ids {
            choice["token_ids"] = passage.tokens.iter().map(|token| token.token).collect();
            if passage.opens && !self.dialect.shares_prompt {
                let prompt = &self.job.prompts[passage.choice / self.job.choices_per_prompt];
                choice["prompt_token_ids"] = json!(prompt);
            }
        }
        choice
    }

    fn usage(&self) -> Value {
        let prompt_tokens: usize = self.job.prompts.iter().map(Vec::len).sum();
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": prompt_tokens + self.completion_tokens,
            // No worker keeps pages from one request for the next.
            "prompt_tokens_details": {"cached_tokens": 0},
        })
    }
}
