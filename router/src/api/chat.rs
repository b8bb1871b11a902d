//! `POST /v1/chat/completions`.

use axum::response::Response;
use baton_proto::{GenerateReply, Grammar};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    body::{Admitted, fields, salt},
    choices::{CallPart, Dialect, Passage, Wishes, Writer, respond},
    envelope::{Message, Said},
    options::{Asked, MOST_LOGPROBS, Options, within},
};
use crate::{
    Router,
    chat::ToolChoice,
    error::ApiError,
    parse::{Expectations, THINK_CLOSE, THINK_OPEN},
    reply::Job,
};

const DIALECT: Dialect = Dialect {
    id_prefix: "chatcmpl",
    whole_object: "chat.completion",
    event_object: "chat.completion.chunk",
    said,
    logprobs,
    shares_prompt: true,
};

#[derive(Deserialize)]
struct Logprobs {
    logprobs: Option<bool>,
    top_logprobs: Option<i64>,
}

pub async fn complete(mut request: Admitted) -> Result<Response, ApiError> {
    let prepared = request.prepare(prepare).await?;
    respond(request, prepared, &DIALECT).await
}

pub fn prepare(router: &Router, body: &Value) -> Result<(Job, Wishes), ApiError> {
    let (options, limits) = (Options::read(body)?, router.cluster.limits()?);
    let Logprobs { logprobs, top_logprobs } = fields(body)?;
    let top = within("top_logprobs", top_logprobs.unwrap_or(0), 0..=MOST_LOGPROBS)? as u32;
    if top > 0 && logprobs != Some(true) {
        return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true"));
    }
    let (chat, format) = (super::conversation::read(router, body)?, &router.model.format);
    let vocabulary = &router.model.vocabulary;
    let text = format.prompt(&chat, vocabulary)?;
    let starts_in_reasoning = text.trim_end().ends_with(THINK_OPEN);
    let starts_after = starts_in_reasoning.then(|| THINK_CLOSE.into());
    let asked = Asked {
        prompts: vec![limits.encode(router, "messages", &text, |text| {
            vocabulary.encode_prompt(text, salt(body))
        })?],
        grammar: chat
            .grammar(format.syntax())?
            .map(|(lark, field)| (Grammar { lark, starts_after }, field)),
        most_calls: match chat.tool_choice {
            ToolChoice::None => 0,
            _ if chat.one_call => 1,
            _ => usize::MAX,
        },
        expected: Expectations {
            syntax: format.syntax(),
            tools: chat.tools.into(),
            thinks: format.thinks(),
            starts_in_reasoning,
        },
        prompt_field: "messages",
        default_max_tokens: limits.context,
        logprobs: (logprobs == Some(true)).then_some(top),
        starts_text: true,
    };
    Ok((options.job(router, limits, asked)?, options.wishes()))
}

fn said<'a>(writer: &Writer, passage: &'a Passage) -> Said<'a> {
    let (Passage { text, reasoning, calls, .. }, streams) = (passage, writer.wishes.stream);
    let is_silent = text.is_empty() && (!calls.is_empty() || streams && !reasoning.is_empty());
    let message = Message {
        role: passage.opens.then_some("assistant"),
        content: (!is_silent).then_some(text),
        reasoning_content: reasoning,
        tool_calls: calls.iter().map(|part| call(part, streams)).collect(),
    };
    if streams { Said::Delta(message) } else { Said::Message(message) }
}

fn call(CallPart { index, opening, arguments }: &CallPart, streams: bool) -> Value {
    let mut call = match opening {
        Some((id, name)) => json!({"id": id, "type": "function", "function": {"name": name}}),
        None => json!({}),
    };
    call["function"]["arguments"] = arguments.as_str().into();
    if streams {
        call["index"] = json!(index);
    }
    call
}

fn logprobs(writer: &Writer, passage: &Passage) -> Value {
    json!({"content": passage.tokens.iter().map(|token| logprob(writer, token)).collect::<Value>()})
}

fn logprob(writer: &Writer, token: &GenerateReply) -> Value {
    let entry = |id, logprob: f32| json!({"token": writer.token_name(id), "logprob": logprob, "bytes": writer.token_bytes(id)});
    let mut chosen = entry(token.token, token.logprob());
    chosen["top_logprobs"] = token.top.iter().map(|top| entry(top.token, top.logprob)).collect();
    chosen
}
