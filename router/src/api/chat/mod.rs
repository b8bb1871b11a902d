//! `POST /v1/chat/completions`.

mod reply;
mod request;

use axum::response::Response;
pub use request::conversation;

use super::{
    body::{Admitted, salt},
    choices::respond,
    options::RequestOptions,
    prompt,
};
use crate::error::ApiError;

pub async fn complete(mut request: Admitted) -> Result<Response, ApiError> {
    let prepared = request.prepare(|router, body| {
        let options = RequestOptions::read_openai(body)?;
        let logprobs = request::logprobs(body)?;
        let valid =
            prompt::validate(router, conversation(router, body)?, &options, salt(body), logprobs)?;
        Ok((valid, options.output_options()))
    });
    let prepared = prepared.await?;
    respond(request, prepared, &reply::DIALECT).await
}
