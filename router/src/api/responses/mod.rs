//! `POST /v1/responses`, without stored state.

mod reply;
mod request;
mod tools;

use axum::response::Response;

use super::{
    body::{Admitted, salt},
    options::Options,
    prompt,
    respond::{Heading, respond},
};
use crate::error::ApiError;

/// Goes before the plain text of a reasoning item's `encrypted_content`, which is the only part of
/// it that some clients send back.
const CARRIED_REASONING: &str = "baton:";

pub async fn create(mut request: Admitted) -> Result<Response, ApiError> {
    let prepared = request.prepare(|router, body| {
        let (chat, routes) = request::conversation(router, body)?;
        let options = Options::read(body, &["max_output_tokens"], &[])?;
        let job = prompt::job(router, chat, &options, salt(body), None)?;
        Ok((job, options.wishes(), routes, reply::echo(body)))
    });
    let (job, wishes, routes, echo) = prepared.await?;
    let writer = reply::Writer::new(Heading::new(&request, &job), routes, echo);
    respond(request, &job, wishes.stream, writer).await
}
