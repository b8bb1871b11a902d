//! `POST /v1/responses`, without stored state.

mod reply;
mod request;
mod tools;

use axum::response::Response;

use super::{
    body::{Admitted, salt},
    options::RequestOptions,
    prompt,
    respond::{ReplyMetadata, respond},
};
use crate::error::ApiError;

/// Goes before the plain text of a reasoning item's `encrypted_content`, which is the only part of
/// it that some clients send back.
const CARRIED_REASONING: &str = "baton:";

pub async fn create(mut request: Admitted) -> Result<Response, ApiError> {
    let prepared = request.prepare(|router, body| {
        let (chat, origins) = request::conversation(router, body)?;
        let options = RequestOptions::read(body, &["max_output_tokens"], &[])?;
        let valid = prompt::validate(router, chat, &options, salt(body), None)?;
        Ok((valid, options.output_options(), origins, reply::echo(body)))
    });
    let (valid, output_options, origins, echo) = prepared.await?;
    let encoder = reply::ResponseEncoder::new(ReplyMetadata::new(&request, &valid), origins, echo);
    respond(request, &valid, output_options.stream, encoder).await
}
