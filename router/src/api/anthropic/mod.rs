//! Anthropic's `POST /v1/messages` and `/v1/messages/count_tokens`.

mod reply;
mod request;

use axum::{Json, http::StatusCode, response::Response};
pub use request::conversation;
use serde_json::{Value, json};

use super::{
    body::Admitted,
    options::RequestOptions,
    respond::{ReplyMetadata, respond},
    tokens,
};
use crate::error::ApiError;

pub async fn create(mut request: Admitted) -> Result<Response, ApiError> {
    let prepared = request.prepare(|request| {
        let body = &request.body.json;
        let chat = request::conversation(request)?;
        let options = match body["max_tokens"] == 0 {
            true => RequestOptions::read(body, &[], &["stop_sequences"])?.with_one_token(),
            false => RequestOptions::read(body, &["max_tokens"], &["stop_sequences"])?,
        };
        Ok((request.validate(&chat, &options, None)?, options.output_options()))
    });
    let (valid, output_options) = prepared.await?;
    let encoder = reply::MessageEncoder::new(
        ReplyMetadata::new(&request, &valid),
        output_options.wants_no_token,
    );
    respond(request, valid.into(), output_options.stream, encoder).await
}

pub async fn count_tokens(mut request: Admitted) -> Result<Json<Value>, ApiError> {
    let count = request.prepare(|request| {
        let (_, tokens) =
            request.render(&request::conversation(request)?, tokens::most_tokens(request)?)?;
        Ok(tokens.len())
    });
    Ok(Json(json!({"input_tokens": count.await?})))
}

pub fn error_body(error: &ApiError) -> Value {
    let (status, _, code) = error.kind();
    let kind = match status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        _ if status.is_client_error() => "invalid_request_error",
        _ => "api_error",
    };
    // Clients of this API compact their history when they read these words, by these numbers.
    let cue = match *error {
        ApiError::TooLong { tokens, estimate, limit, .. } => {
            format!(
                "prompt is too long: {} tokens > {} maximum; ",
                estimate.unwrap_or(tokens),
                limit
            )
        }
        _ => String::new(),
    };
    json!({"type": "error", "error": {"type": kind, "message": format!("{cue}{error}"), "code": code}})
}
