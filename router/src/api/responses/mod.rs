//! `POST /v1/responses`, without stored state.

mod reply;
mod request;
mod tools;

use axum::response::Response;

use super::{
    body::Admitted,
    respond::{Heading, respond},
};
use crate::error::ApiError;

/// What this API calls the fields that it is translated to.
const FIELDS: &[(&str, &str)] = &[
    ("messages", "input"),
    ("max_tokens", "max_output_tokens"),
    ("response_format", "text.format"),
    ("reasoning_effort", "reasoning.effort"),
];
/// Goes before the plain text of a reasoning item's `encrypted_content`, which is the only part of
/// it that some clients send back.
const CARRIED_REASONING: &str = "baton:";

pub async fn create(mut request: Admitted) -> Result<Response, ApiError> {
    let prepared = request.prepare(|router, body| {
        let (chat, routes) = request::to_chat(router, body)?;
        Ok((super::chat::prepare(router, &chat)?, routes, reply::echo(body)))
    });
    let ((job, wishes), routes, echo) = prepared.await.map_err(|error| error.renamed(FIELDS))?;
    let writer = reply::Writer::new(Heading::new(&request, &job), routes, echo);
    respond(request, &job, wishes.stream, writer).await.map_err(|error| error.renamed(FIELDS))
}
