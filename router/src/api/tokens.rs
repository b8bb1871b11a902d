//! `/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's shapes.

use axum::{Json, extract::State, response::Response};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    body::{Admitted, LARGEST_BODY, Preparation},
    checks::{at_most, token_ids},
    json::{ValueCount, fields, first_given},
    prompt::TextKind,
    respond::{to_json, whole},
    status::Shared,
};
use crate::{chat::Conversation, error::ApiError, text::Vocabulary};

/// How many contexts' worth of text may be tokenized. Clients do that to learn by how much a text
/// is too long.
const CONTEXTS_TOKENIZED: usize = 4;

#[derive(Deserialize)]
struct Tokenize {
    prompt: Option<String>,
    add_special_tokens: Option<bool>,
}

#[derive(Serialize)]
struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
}

pub async fn tokenize(mut request: Admitted) -> Result<Response, ApiError> {
    let reply = request.prepare(|request| {
        let Tokenize { prompt, add_special_tokens } = fields(&request.body.json)?;
        let kind = TextKind::Plain { add_special_tokens: add_special_tokens != Some(false) };
        let tokens = match prompt {
            Some(text) => request.encode("prompt", &text, kind, most_tokens(request)?)?,
            None => request.render(&conversation(request)?, most_tokens(request)?)?.1,
        };
        let max_model_len = request.router.cluster.limits()?.context;
        Ok(to_json(&Tokenized { count: tokens.len(), max_model_len, tokens }))
    });
    whole(reply.await?, request.held)
}

/// Reads a body of any API. `api` names that, and otherwise the body's own fields tell.
fn conversation(request: &Preparation) -> Result<Conversation, ApiError> {
    let body = &request.body.json;
    let api = match &body["api"] {
        Value::Null if !body["messages"].is_null() => {
            if is_anthropic(body) {
                "messages"
            } else {
                "chat"
            }
        }
        Value::Null if !body["input"].is_null() => "responses",
        Value::Null => {
            return Err(ApiError::field("prompt", "or `messages` or `input` must be given"));
        }
        named => named.as_str().unwrap_or_default(),
    };
    match api {
        "chat" => super::chat::conversation(request),
        "messages" => super::anthropic::conversation(request),
        "responses" => Ok(super::responses::conversation(request)?.0),
        _ => Err(ApiError::field("api", "must be chat, messages or responses")),
    }
}

/// Whether a body with `messages` has something that only Anthropic's API has.
fn is_anthropic(body: &Value) -> bool {
    fn items(list: &Value) -> impl Iterator<Item = &Value> {
        list.as_array().into_iter().flatten()
    }
    let mut blocks = items(&body["messages"]).flat_map(|message| items(&message["content"]));
    first_given(body, &["system", "stop_sequences", "output_config", "output_format"]).is_some()
        || items(&body["tools"]).any(|tool| !tool["input_schema"].is_null())
        || blocks.any(|block| block["type"] == "tool_use" || block["type"] == "tool_result")
}

pub async fn tokenizer_info(State(router): Shared) -> Json<Value> {
    Json(router.model.tokenizer_info.clone())
}

/// The text of `tokens`, special ones included.
pub fn spell(
    vocabulary: &Vocabulary,
    field: &str,
    tokens: &[u32],
    most_bytes: usize,
) -> Result<String, ApiError> {
    let mut text = Vec::new();
    for (at, &id) in tokens.iter().enumerate() {
        text.extend(if at == 0 {
            vocabulary.tokens.first_bytes(id)
        } else {
            vocabulary.tokens.bytes(id)
        });
        if text.len() > most_bytes {
            return Err(ApiError::field(field, format!("may spell at most {most_bytes} bytes")));
        }
    }
    Ok(String::from_utf8_lossy(&text).into())
}

pub fn most_tokens(request: &Preparation) -> Result<usize, ApiError> {
    Ok(request.router.cluster.limits()?.context * CONTEXTS_TOKENIZED)
}

pub async fn detokenize(mut request: Admitted) -> Result<Response, ApiError> {
    const FIELD: &str = "tokens";
    let reply = request.prepare(|request| {
        let wrong = || ApiError::field(FIELD, "must be a list of token ids");
        let list = request.body.lists.get(FIELD).ok_or_else(wrong)?.get();
        at_most(FIELD, ValueCount::of(list.as_bytes()).outermost, most_tokens(request)?)?;
        let tokens: Vec<i64> = serde_json::from_str(list).map_err(|_| wrong())?;
        let vocabulary = &request.router.model.vocabulary;
        let known =
            request.router.cluster.limits()?.vocabulary.max(vocabulary.tokens.size() as u32);
        let text = spell(vocabulary, FIELD, &token_ids(FIELD, &tokens, known)?, LARGEST_BODY)?;
        Ok(to_json(&json!({"prompt": text})))
    });
    whole(reply.await?, request.held)
}
