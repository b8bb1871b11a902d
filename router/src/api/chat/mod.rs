//! `POST /v1/chat/completions`.

mod reply;
mod request;

use axum::response::Response;
pub use request::conversation;

use super::{
    body::Admitted, checks::is_set, choices::respond, options::RequestOptions,
    prompt_scores::PromptReport,
};
use crate::error::ApiError;

pub async fn complete(mut request: Admitted) -> Result<Response, ApiError> {
    let prepared = request.prepare(|request| {
        let body = &request.body.json;
        if is_set(&body["echo"]) {
            return Err(ApiError::field("echo", "is supported only by /v1/completions"));
        }
        let options = RequestOptions::read_openai(body, false)?;
        let logprobs = request::logprobs(body)?;
        let valid = request.validate(&conversation(request)?, &options, logprobs)?;
        Ok((valid, options.output_options(), PromptReport::read(body)?))
    });
    let prepared = prepared.await?;
    respond(request, prepared, &reply::DIALECT).await
}
