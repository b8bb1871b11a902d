//! Anthropic's `POST /v1/messages` and `/v1/messages/count_tokens`.

mod reply;
mod request;

use axum::{Json, http::StatusCode, response::Response};
use serde_json::{Value, json};

use super::{
    body::{Admitted, salt},
    options::RequestOptions,
    prompt,
    respond::{ReplyMetadata, respond},
    tokens,
};
use crate::error::ApiError;

pub async fn create(mut request: Admitted) -> Result<Response, ApiError> {
    let prepared = request.prepare(|router, body| {
        let chat = request::conversation(router, body)?;
        let options = RequestOptions::read(body, &["max_tokens"], &["stop_sequences"])?;
        Ok((prompt::validate(router, chat, &options, salt(body), None)?, options.output_options()))
    });
    let (valid, output_options) = prepared.await?;
    let encoder = reply::MessageEncoder::new(ReplyMetadata::new(&request, &valid));
    respond(request, &valid, output_options.stream, encoder).await
}

pub async fn count_tokens(mut request: Admitted) -> Result<Json<Value>, ApiError> {
    let tokens = request.prepare(|router, body| {
        tokens::of_chat(router, &request::conversation(router, body)?, salt(body))
    });
    Ok(Json(json!({"input_tokens": tokens.await?.len()})))
}

pub fn error_body(error: &ApiError) -> Value {
    let (status, _, code) = error.kind();
    let kind = match status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        _ if status.is_client_error() => "invalid_request_error",
        _ => "api_error",
    };
    // Clients of this API compact their history when they read these words.
    let cue = if matches!(error, ApiError::TooLong { .. }) { "prompt is too long: " } else { "" };
    json!({"type": "error", "error": {"type": kind, "message": format!("{cue}{error}"), "code": code}})
}
