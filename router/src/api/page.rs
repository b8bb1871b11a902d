//! The status page. It is drawn here and reloads itself, so it has no script and fetches nothing.

use axum::{
    Json,
    http::{HeaderMap, StatusCode, header},
    response::{Html, IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use minijinja::{Environment, value::Serde};

use super::{overview::overview, secrets, status::Shared};
use crate::error::ApiError;

const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'";

pub async fn page(router: Shared, headers: HeaderMap) -> Result<Response, ApiError> {
    if !router.keys.is_open()
        && router.keys.find(&secrets(&headers)).is_none()
        && router.keys.find(&[&password(&headers)]).is_none()
    {
        let challenge =
            [(header::WWW_AUTHENTICATE, "Basic realm=\"Baton: the password is the API key\"")];
        return Ok(
            (StatusCode::UNAUTHORIZED, challenge, "The password is the API key.\n").into_response()
        );
    }
    let Json(status) = overview(router).await;
    // MiniJinja escapes HTML in a template whose name ends in `.html`.
    let page =
        Environment::new().render_named_str("page.html", include_str!("page.html"), Serde(status));
    let page = page.map_err(|error| ApiError::Failed(error.to_string()))?;
    Ok((
        [(header::CONTENT_SECURITY_POLICY, POLICY), (header::CACHE_CONTROL, "no-store")],
        Html(page),
    )
        .into_response())
}

/// Only this page takes the key as a password, since a browser sends that with any site's request.
fn password(headers: &HeaderMap) -> Vec<u8> {
    let encoded = headers
        .get(header::AUTHORIZATION)
        .and_then(|value| value.as_bytes().strip_prefix(b"Basic "));
    let given =
        encoded.and_then(|encoded| BASE64_STANDARD.decode(encoded).ok()).unwrap_or_default();
    given.splitn(2, |&byte| byte == b':').nth(1).unwrap_or_default().into()
}
