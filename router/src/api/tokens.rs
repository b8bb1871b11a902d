//! `POST /tokenize` and `POST /detokenize`, in vLLM's shapes.

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    body::{Admitted, LARGEST_BODY, Preparation},
    json::{ValueCount, fields},
    options::{at_most, token_ids},
    prompt::TextKind,
    respond::{to_json, whole},
};
use crate::error::ApiError;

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
            None if request.body.json["messages"].is_null() => {
                return Err(ApiError::field("prompt", "or `messages` must be given"));
            }
            None => request.render(&super::chat::conversation(request)?, most_tokens(request)?)?.1,
        };
        let max_model_len = request.router.cluster.limits()?.context;
        Ok(to_json(&Tokenized { count: tokens.len(), max_model_len, tokens }))
    });
    whole(reply.await?, request.held)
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
        let known = request.router.cluster.limits()?.vocabulary.max(vocabulary.size() as u32);
        let mut text = Vec::new();
        for (at, id) in token_ids(FIELD, &tokens, known)?.into_iter().enumerate() {
            text.extend(if at == 0 { vocabulary.first_bytes(id) } else { vocabulary.bytes(id) });
            if text.len() > LARGEST_BODY {
                return Err(ApiError::field(
                    FIELD,
                    format!("may spell at most {LARGEST_BODY} bytes"),
                ));
            }
        }
        Ok(to_json(&json!({"prompt": String::from_utf8_lossy(&text)})))
    });
    whole(reply.await?, request.held)
}
