//! The HTTP routes, and what all of them share: the key, the request id and the shape of errors.

mod admin;
mod anthropic;
mod blocks;
mod body;
mod chat;
mod checks;
mod choices;
mod completions;
mod conversation;
mod envelope;
mod exposition;
mod history;
mod json;
mod options;
mod origin;
mod overview;
mod page;
mod probe;
mod prompt;
mod prompt_scores;
mod replay;
mod respond;
mod responses;
mod sglang;
mod status;
mod thinking;
mod tokens;

use std::sync::Arc;

use axum::{
    Json,
    extract::{MatchedPath, Request, State},
    http::{HeaderMap, HeaderValue, Method, StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{delete, get, post},
};
use baton_records::DRY_RUN;
pub use body::Lanes;
pub use probe::Probe;
use serde_json::{Value, json};

use crate::{Router, error::ApiError, proof::Trail};

const REQUEST_ID: &str = "x-request-id";
const LONGEST_REQUEST_ID: usize = 128;

pub fn routes(router: Arc<Router>) -> axum::Router {
    let admin = axum::Router::new()
        .route("/flush_cache", post(admin::flush_cache))
        .route("/log_level", post(admin::set_log_level))
        .route("/replay", post(replay::replay))
        .route("/requests", get(admin::requests))
        .route("/requests/{id}", delete(admin::cancel))
        .route("/workers", post(admin::add))
        .route("/workers/{id}", delete(admin::remove))
        .route("/workers/{id}/drain", post(admin::drain))
        .route("/workers/{id}/resume", post(admin::resume))
        .route_layer(middleware::from_fn_with_state(router.clone(), admin::authorize));
    let routes = axum::Router::new()
        .route("/v1/chat/completions", post(chat::complete))
        .route("/v1/completions", post(completions::complete))
        .route("/v1/responses", post(responses::create))
        .route("/v1/messages", post(anthropic::create))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/tokenizer_info", get(tokens::tokenizer_info))
        .route("/workers", get(status::workers))
        .route("/status", get(overview::overview))
        .route("/metrics", get(status::metrics))
        .route("/server_info", get(status::server_info))
        .route("/generate", post(sglang::generate))
        .route("/get_server_info", get(sglang::server_info))
        .route("/get_model_info", get(sglang::model_info))
        .route("/model_info", get(sglang::model_info))
        .route("/version", get(status::version))
        .route_layer(middleware::from_fn_with_state(router.clone(), authorize))
        .merge(admin)
        .route("/", get(page::page))
        .route("/health", get(status::health))
        .route("/ping", get(status::health))
        .route("/readiness", get(status::health))
        .route("/liveness", get(async || ()))
        .route("/health_generate", get(probe::health_generate))
        .fallback(async || ApiError::NoRoute)
        .method_not_allowed_fallback(async || ApiError::WrongMethod)
        .layer(middleware::from_fn_with_state(router.clone(), origin::refuse_foreign))
        .layer(middleware::from_fn_with_state(router.clone(), advise_retries))
        .layer(middleware::from_fn_with_state(router.clone(), identify))
        .with_state(router.clone());
    if router.settings.security.cors_origins.is_empty() {
        routes
    } else {
        routes.layer(origin::cors(router))
    }
}

async fn advise_retries(
    State(router): State<Arc<Router>>,
    request: Request,
    next: Next,
) -> Response {
    let generates = generates(&request);
    let mut response = next.run(request).await;
    let seconds = match (response.status(), response.extensions().get()) {
        (_, Some(ApiError::OverLimit { wait, .. })) => {
            wait.unwrap_or_default().as_secs_f64().ceil()
        }
        (StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE, _) => {
            if generates {
                router.seconds_until_retry()
            } else {
                0.0
            }
        }
        (status, _) => {
            if generates && status == StatusCode::OK {
                router.admission.note_success();
            }
            return response;
        }
    };
    set_header(&mut response, "retry-after", &seconds.max(1.0).to_string());
    response
}

fn generates(request: &Request) -> bool {
    let path = request.uri().path();
    let is_post = request.method() == Method::POST && !request.headers().contains_key(DRY_RUN);
    is_post && (path.starts_with("/v1/") && !path.ends_with("_tokens") || path == "/generate")
}

/// A request's id is the client's `x-request-id` if that has only plain characters.
async fn identify(State(router): State<Arc<Router>>, mut request: Request, next: Next) -> Response {
    let plain = |id: &&str| {
        (1..=LONGEST_REQUEST_ID).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
    };
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(plain);
    let id = given.map_or_else(|| format!("{:032x}", rand::random::<u128>()), String::from);
    let route = request.extensions().get::<MatchedPath>().map_or("unknown", MatchedPath::as_str);
    let route = route.to_owned();
    let recorder = generates(&request).then(|| router.cluster.recorder().clone());
    let traceparent = request.headers().get("traceparent").and_then(|own| own.to_str().ok());
    let trail = Trail::begin(&id, &route, traceparent.unwrap_or_default(), recorder);
    request.extensions_mut().insert(trail.clone());

    let mut response = tokio::select! {
        response = next.run(request) => response,
        error = trail.cancelled() => error.into_response(),
    };
    trail.note_status(response.status());
    let error = response.extensions_mut().remove().inspect(|error| trail.note_error(error));
    if let Some(error) = error.filter(|_| route.starts_with("/v1/messages")) {
        *response.body_mut() = anthropic::error_body(&error).to_string().into();
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    let status = response.status().as_str().to_owned();
    tracing::debug!(request_id = id, route, status, "answered");
    metrics::counter!("baton_requests_total", "route" => route, "status" => status).increment(1);
    set_header(&mut response, REQUEST_ID, &id);
    // Anthropic's SDK reads it under this name.
    set_header(&mut response, "request-id", &id);
    response
}

async fn authorize(
    State(router): State<Arc<Router>>,
    mut request: Request,
    next: Next,
) -> Response {
    if !router.keys.is_open() {
        let Some(key) = router.keys.find(&secrets(request.headers())) else {
            return ApiError::Unauthorized.into_response();
        };
        request.extensions().get::<Trail>().inspect(|trail| trail.note_key(key.name()));
        request.extensions_mut().insert(key);
    }
    next.run(request).await
}

/// What a request gives as its key.
fn secrets(headers: &HeaderMap) -> Vec<&[u8]> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then_some(key)
    });
    bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes)).collect()
}

/// A value that a header cannot hold is left out.
fn set_header(response: &mut Response, name: &'static str, value: &str) {
    if let Ok(value) = HeaderValue::from_str(value) {
        response.headers_mut().insert(name, value);
    }
}

fn error_body(error: &ApiError) -> Value {
    let (_, kind, code) = error.kind();
    json!({"error": {"message": error.to_string(), "type": kind, "param": error.param(), "code": code}})
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, ..) = self.kind();
        let mut response = (status, Json(error_body(&self))).into_response();
        // On Anthropic's routes, `identify` rewrites the error in that API's shape.
        response.extensions_mut().insert(self);
        response
    }
}
