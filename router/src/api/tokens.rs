//! `POST /tokenize` and `POST /detokenize`, in vLLM's shapes.

use axum::Json;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    body::{Admitted, fields, salt},
    options::token_ids,
};
use crate::{Router, chat::Conversation, cluster::Limits, error::ApiError};

/// How many contexts' worth of text may be tokenized. Clients do that to learn by how much a text
/// is too long.
const CONTEXTS_TOKENIZED: usize = 4;

#[derive(Deserialize)]
struct Tokenize {
    prompt: Option<String>,
    add_special_tokens: Option<bool>,
}

#[derive(Deserialize)]
struct Detokenize {
    tokens: Option<Vec<i64>>,
}

pub async fn tokenize(mut request: Admitted) -> Result<Json<Value>, ApiError> {
    let reply = request.prepare(|router, body| {
        let Tokenize { prompt, add_special_tokens } = fields(body)?;
        let tokens = match prompt {
            Some(text) => encode(router, "prompt", &text, |text| {
                router.model.vocabulary.encode(text, add_special_tokens != Some(false))
            }),
            None if body["messages"].is_null() => {
                Err(ApiError::field("prompt", "or `messages` must be given"))
            }
            None => of_chat(router, &super::chat::conversation(router, body)?, salt(body)),
        }?;
        let context = router.cluster.limits()?.context;
        Ok(json!({"count": tokens.len(), "max_model_len": context, "tokens": tokens}))
    });
    reply.await.map(Json)
}

/// Exactly what the model would be given for a conversation.
pub fn of_chat(router: &Router, chat: &Conversation, salt: &str) -> Result<Vec<u32>, ApiError> {
    let vocabulary = &router.model.vocabulary;
    let text = router.model.format.prompt(chat, vocabulary)?;
    encode(router, chat.messages_field, &text, |text| vocabulary.encode_prompt(text, salt))
}

fn encode(
    router: &Router,
    field: &'static str,
    text: &str,
    encode: impl FnOnce(&str) -> Result<Vec<u32>, tokenizers::Error>,
) -> Result<Vec<u32>, ApiError> {
    let real = router.cluster.limits()?;
    let generous = Limits { context: real.context * CONTEXTS_TOKENIZED, ..real };
    generous.encode(router, field, text, encode).map_err(|error| match error {
        ApiError::TooLong { field, tokens, .. } => {
            ApiError::TooLong { field, tokens, limit: real.context }
        }
        other => other,
    })
}

pub async fn detokenize(mut request: Admitted) -> Result<Json<Value>, ApiError> {
    let reply = request.prepare(|router, body| {
        let Detokenize { tokens } = fields(body)?;
        let tokens =
            tokens.ok_or_else(|| ApiError::field("tokens", "must be a list of token ids"))?;
        let limits = router.cluster.limits()?;
        let vocabulary = &router.model.vocabulary;
        super::options::at_most("tokens", tokens.len(), limits.context * CONTEXTS_TOKENIZED)?;
        let ids = token_ids("tokens", &tokens, limits.vocabulary.max(vocabulary.size() as u32))?;
        let first = ids.iter().take(1).map(|&id| vocabulary.first_bytes(id));
        let pieces: Vec<_> =
            first.chain(ids.iter().skip(1).map(|&id| vocabulary.bytes(id))).collect();
        Ok(json!({"prompt": String::from_utf8_lossy(&pieces.concat())}))
    });
    reply.await.map(Json)
}
