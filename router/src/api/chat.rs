//! `POST /v1/chat/completions`.

use axum::response::Response;
use baton_proto::GenerateReply;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    body::{Admitted, fields},
    options::{Asked, MOST_LOGPROBS, Options, within},
    respond::{Dialect, Passage, Wishes, Writer, respond},
};
use crate::{Router, error::ApiError, reply::Job};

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

fn prepare(router: &Router, body: &Value) -> Result<(Job, Wishes), ApiError> {
    let (options, limits) = (Options::read(body)?, router.cluster.limits()?);
    let Logprobs { logprobs, top_logprobs } = fields(body)?;
    let top = within("top_logprobs", top_logprobs.unwrap_or(0), 0..=MOST_LOGPROBS)? as u32;
    if top > 0 && logprobs != Some(true) {
        return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true"));
    }
    let asked = Asked {
        prompts: vec![super::messages::prompt(router, limits, body)?],
        prompt_field: "messages",
        default_max_tokens: limits.context,
        logprobs: (logprobs == Some(true)).then_some(top),
        starts_text: true,
    };
    Ok((options.job(router, limits, asked)?, options.wishes()))
}

fn choice(writer: &Writer, passage: &Passage) -> Value {
    let message = match passage.opens {
        true => json!({"role": "assistant", "content": passage.text}),
        false => json!({"content": passage.text}),
    };
    let logprobs = writer.job.sampling.logprobs.map(|_| {
        json!({"content": passage.tokens.iter().map(|token| logprobs(writer, token)).collect::<Value>()})
    });
    json!({if writer.wishes.stream { "delta" } else { "message" }: message, "logprobs": logprobs})
}

fn logprobs(writer: &Writer, token: &GenerateReply) -> Value {
    let entry = |id, logprob: f32| json!({"token": writer.token_name(id), "logprob": logprob, "bytes": writer.token_bytes(id)});
    let mut chosen = entry(token.token, token.logprob());
    chosen["top_logprobs"] = token.top.iter().map(|top| entry(top.token, top.logprob)).collect();
    chosen
}
