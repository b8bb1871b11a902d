//! `POST /v1/chat/completions`.

mod reply;
mod request;

use axum::response::Response;
pub use request::conversation;

use super::{body::Admitted, choices::respond, options::RequestOptions};
use crate::error::ApiError;

pub async fn complete(mut request: Admitted) -> Result<Response, ApiError> {
    let prepared = request.prepare(|request| {
        let options = RequestOptions::read_openai(&request.body.json)?;
        let logprobs = request::logprobs(&request.body.json)?;
        let valid = request.validate(&conversation(request)?, &options, logprobs)?;
        Ok((valid, options.output_options()))
    });
    let prepared = prepared.await?;
    respond(request, prepared, &reply::DIALECT).await
}
