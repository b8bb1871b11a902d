//! The routes that change the cluster.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
    http::header,
    middleware::Next,
    response::{IntoResponse, Response},
};
use futures::future::join_all;
use serde_json::{Value, json};

use super::carries_key;
use crate::{Router, error::ApiError};

pub async fn authorize(
    State(router): State<Arc<Router>>,
    request: Request,
    next: Next,
) -> Response {
    let settings = &router.settings;
    let refusal = match settings.admin_key.as_ref().or(settings.api_key.as_ref()) {
        // Every client has the API key, and a new worker is sent the cluster's token.
        _ if settings.admin_key.is_none() && !settings.host.is_loopback() => {
            ApiError::Forbidden("beyond loopback it needs the router to have an --admin-key")
        }
        Some(key) if !carries_key(request.headers(), key) => ApiError::Unauthorized,
        None if request.headers().contains_key(header::ORIGIN) => {
            ApiError::Forbidden("a web page may not use it without a key")
        }
        _ => return next.run(request).await,
    };
    refusal.into_response()
}

pub async fn flush_cache(State(router): State<Arc<Router>>) -> Result<Json<Value>, ApiError> {
    let members = router.cluster.members();
    let results = join_all(members.iter().map(|member| member.flush_cache())).await;
    let failure = |(member, result): (&Arc<crate::cluster::Member>, Result<(), String>)| {
        Some(format!("{} kept its cache: {}", member.id(), result.err()?))
    };
    match Vec::from_iter(members.iter().zip(results).filter_map(failure)).join("; ") {
        failures if failures.is_empty() => {
            Ok(Json(json!({"flushed": Vec::from_iter(members.iter().map(|m| m.id()))})))
        }
        failures => Err(ApiError::Unavailable(failures)),
    }
}
