//! `POST /v1/chat/completions`.

mod reply;
mod request;

use axum::response::Response;
pub use request::conversation;

use super::{
    body::{Admitted, salt},
    choices::respond,
    options::Options,
    prompt,
};
use crate::error::ApiError;

pub async fn complete(mut request: Admitted) -> Result<Response, ApiError> {
    let prepared = request.prepare(|router, body| {
        let options = Options::read_openai(body)?;
        let logprobs = request::logprobs(body)?;
        let job = prompt::job(router, conversation(router, body)?, &options, salt(body), logprobs)?;
        Ok((job, options.wishes()))
    });
    let prepared = prepared.await?;
    respond(request, prepared, &reply::DIALECT).await
}
