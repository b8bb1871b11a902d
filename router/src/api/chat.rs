//! `POST /v1/chat/completions`.

use axum::response::Response;
use baton_proto::{GenerateReply, Grammar};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    body::{Admitted, fields},
    choices::{CallPart, Dialect, Passage, Wishes, Writer, respond},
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
    choice,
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
        prompts: vec![
            limits.encode(router, "messages", &text, |text| vocabulary.encode_prompt(text))?,
        ],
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

fn choice(writer: &Writer, passage: &Passage) -> Value {
    let (mut message, streams) = (json!({}), writer.wishes.stream);
    if passage.opens {
        message["role"] = "assistant".into();
    }
    let is_silent = passage.text.is_empty()
        && (!passage.calls.is_empty() || streams && !passage.reasoning.is_empty());
    message["content"] = if is_silent { Value::Null } else { passage.text.as_str().into() };
    if !passage.reasoning.is_empty() {
        message["reasoning_content"] = passage.reasoning.as_str().into();
    }
    if !passage.calls.is_empty() {
        message["tool_calls"] = passage.calls.iter().map(|part| call(part, streams)).collect();
    }
    let logprobs = writer.job.sampling.logprobs.map(|_| {
        json!({"content": passage.tokens.iter().map(|token| logprobs(writer, token)).collect::<Value>()})
    });
    json!({if streams { "delta" } else { "message" }: message, "logprobs": logprobs})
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

fn logprobs(writer: &Writer, token: &GenerateReply) -> Value {
    let entry = |id, logprob: f32| json!({"token": writer.token_name(id), "logprob": logprob, "bytes": writer.token_bytes(id)});
    let mut chosen = entry(token.token, token.logprob());
    chosen["top_logprobs"] = token.top.iter().map(|top| entry(top.token, top.logprob)).collect();
    chosen
}
