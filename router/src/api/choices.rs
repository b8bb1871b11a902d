//! Replies that are lists of choices: chat completions and plain completions.

use std::sync::Arc;

use axum::response::{Response, sse::Event};
use baton_proto::GenerateReply;
use serde_json::{Value, json};

use super::{
    body::Admitted,
    envelope::{Choice, Envelope, Said},
    error_body,
    respond::{Heading, Speaker, fresh_id},
};
use crate::{
    Router,
    error::ApiError,
    parse,
    reply::{Delta, Ending, Job},
};

/// How the client wants its reply.
#[derive(Clone, Copy)]
pub struct Wishes {
    pub stream: bool,
    pub streamed_usage: bool,
    pub token_ids: bool,
    pub tokens_as_ids: bool,
}

/// A stretch of one choice: all of it, or one event's worth.
#[derive(Default)]
pub struct Passage {
    choice: usize,
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<CallPart>,
    pub tokens: Vec<GenerateReply>,
    ending: Option<Ending>,
    /// Whether nothing of the choice has been sent before.
    pub opens: bool,
    /// The characters in the names of the choice's earlier tokens.
    pub offset: usize,
    calls_begun: usize,
}

pub struct CallPart {
    pub index: usize,
    /// Its id and its tool's name, if it begins in this passage.
    pub opening: Option<(String, String)>,
    pub arguments: String,
}

/// What differs between the two APIs.
pub struct Dialect {
    pub id_prefix: &'static str,
    pub whole_object: &'static str,
    pub event_object: &'static str,
    pub said: for<'a> fn(&Writer, &'a Passage) -> Said<'a>,
    pub logprobs: fn(&Writer, &Passage) -> Value,
    /// Whether the prompt's ids go beside the choices, or else in each.
    pub shares_prompt: bool,
}

pub struct Writer {
    router: Arc<Router>,
    dialect: &'static Dialect,
    pub job: Arc<Job>,
    pub wishes: Wishes,
    id: String,
    heading: Heading,
    passages: Vec<Passage>,
}

pub async fn respond(
    request: Admitted,
    (job, wishes): (Job, Wishes),
    dialect: &'static Dialect,
) -> Result<Response, ApiError> {
    let (heading, job) = (Heading::new(&request, &job), Arc::new(job));
    let passages =
        (0..job.choices()).map(|choice| Passage { choice, opens: true, ..Passage::default() });
    let (router, passages) = (request.router.clone(), passages.collect());
    let id = format!("{}-{}", dialect.id_prefix, heading.id);
    let writer = Writer { router, dialect, job: job.clone(), wishes, id, heading, passages };
    super::respond::respond(request, &job, wishes.stream, writer).await
}

impl Passage {
    fn add(&mut self, event: parse::Event) {
        match event {
            parse::Event::Reasoning(text) => self.reasoning += &text,
            parse::Event::Content(text) => self.text += &text,
            parse::Event::Call(name) => {
                let (index, opening) = (self.calls_begun, Some((fresh_id("call"), name)));
                self.calls.push(CallPart { index, opening, arguments: String::new() });
                self.calls_begun += 1;
            }
            parse::Event::Arguments(arguments) => match self.calls.last_mut() {
                Some(call) => call.arguments += &arguments,
                None => {
                    let index = self.calls_begun.saturating_sub(1);
                    self.calls.push(CallPart { index, opening: None, arguments });
                }
            },
            parse::Event::CallEnd | parse::Event::Recovery(_) | parse::Event::Leak => {}
        }
    }

    fn has_news(&self) -> bool {
        let is_empty = self.text.is_empty() && self.reasoning.is_empty() && self.calls.is_empty();
        !is_empty || self.opens || self.ending.is_some()
    }
}

impl Speaker for Writer {
    fn open(&mut self) -> Vec<Event> {
        Vec::new()
    }

    fn hear(&mut self, delta: Delta) -> Vec<Event> {
        self.heading.count(&delta);
        let name = self.job.sampling.logprobs.map(|_| self.token_name(delta.token.token));
        let name_length = name.map_or(0, |name| name.chars().count());
        let passage = &mut self.passages[delta.choice];
        delta.events.into_iter().for_each(|event| passage.add(event));
        passage.tokens.push(delta.token);
        passage.ending = delta.ending;

        let wants_tokens = self.wishes.token_ids || self.job.sampling.logprobs.is_some();
        if !self.wishes.stream || !(wants_tokens || passage.has_news()) {
            return Vec::new();
        }
        let Passage { choice, offset, calls_begun, .. } = *passage;
        let rest =
            Passage { choice, offset: offset + name_length, calls_begun, ..Passage::default() };
        let passage = std::mem::replace(passage, rest);
        let data = serde_json::to_string(&self.envelope(&[passage]));
        vec![Event::default().data(data.unwrap_or_default())]
    }

    fn close(&mut self) -> Vec<Event> {
        last_events(self.wishes.streamed_usage.then(|| self.with_usage(&[])))
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        last_events(Some(error_body(error)))
    }

    fn whole(&self) -> Value {
        self.with_usage(&self.passages)
    }
}

fn last_events(data: Option<Value>) -> Vec<Event> {
    let all = data.iter().map(Value::to_string).chain(["[DONE]".into()]);
    all.map(|data| Event::default().data(data)).collect()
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

    fn envelope<'a>(&'a self, passages: &'a [Passage]) -> Envelope<'a> {
        let Dialect { whole_object, event_object, shares_prompt, .. } = *self.dialect;
        let tells_prompt =
            shares_prompt && self.wishes.token_ids && passages.iter().any(|p| p.opens);
        Envelope {
            id: &self.id,
            object: if self.wishes.stream { event_object } else { whole_object },
            created: self.heading.created,
            model: &self.heading.model,
            choices: passages.iter().map(|passage| self.choice(passage)).collect(),
            prompt_token_ids: self.job.prompts.first().filter(|_| tells_prompt),
        }
    }

    fn choice<'a>(&'a self, passage: &'a Passage) -> Choice<'a> {
        let (ids, job) = (self.wishes.token_ids, &self.job);
        let tells_prompt = ids && passage.opens && !self.dialect.shares_prompt;
        Choice {
            said: (self.dialect.said)(self, passage),
            logprobs: job.sampling.logprobs.map(|_| (self.dialect.logprobs)(self, passage)),
            index: passage.choice,
            finish_reason: passage.ending.as_ref().map(|ending| match ending {
                Ending::Stop | Ending::StopString(_) => "stop",
                Ending::Length => "length",
                Ending::Calls => "tool_calls",
            }),
            token_ids: ids.then(|| passage.tokens.iter().map(|token| token.token).collect()),
            prompt_token_ids: tells_prompt
                .then(|| &job.prompts[passage.choice / job.choices_per_prompt]),
        }
    }

    fn with_usage(&self, passages: &[Passage]) -> Value {
        let Heading { prompt_tokens, completion_tokens, reasoning_tokens, cached_tokens, .. } =
            self.heading;
        let mut envelope = json!(self.envelope(passages));
        envelope["usage"] = json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        });
        envelope
    }
}
