//! `POST /v1/responses`, without stored state.

mod reply;
mod request;
mod tools;
mod truncation;

use axum::response::Response;
pub use request::conversation;

use super::{
    body::Admitted,
    options::RequestOptions,
    respond::{ReplyMetadata, respond},
};
use crate::error::ApiError;

/// Goes before the plain text of a reasoning item's `encrypted_content`, which is the only part of
/// it that some clients send back.
const CARRIED_REASONING: &str = "baton:";

pub async fn create(mut request: Admitted) -> Result<Response, ApiError> {
    let prepared = request.prepare(|request| {
        let body = &request.body.json;
        let (chat, origins) = request::conversation(request)?;
        let options = RequestOptions::read(body, &["max_output_tokens"], &[])?;
        let logprobs = request::logprobs(body)?;
        let validate = |chat: &_| request.validate(chat, &options, logprobs);
        let valid = match body["truncation"] == "auto" {
            true => truncation::until_it_fits(chat, validate)?,
            false => validate(&chat)?,
        };
        Ok((valid, options.output_options(), origins, reply::Echo::of(body)))
    });
    let (valid, output_options, origins, echo) = prepared.await?;
    let metadata = ReplyMetadata::new(&request, &valid);
    let encoder = reply::ResponseEncoder::new(request.router.clone(), metadata, origins, echo);
    respond(request, valid.into(), output_options.stream, encoder).await
}
