//! The routes that change the cluster.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    body::{Body, to_bytes},
    extract::{Path, Request, State, rejection::PathRejection},
    http::{StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use baton_proto::{AdjustRequest, Role};
use futures::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    json::{fields, parse},
    secrets,
    status::{self, Shared},
};
use crate::{
    Router,
    cluster::RemoteWorker,
    error::{ApiError, clipped},
    keys::is_secret,
    proof::Trail,
};

const LARGEST_BODY: usize = 4096;
const BODY_SECONDS: u64 = 10;

type JsonResult = Result<Json<Value>, ApiError>;
type Id = Result<Path<String>, PathRejection>;

pub async fn authorize(State(router): Shared, request: Request, next: Next) -> Response {
    let security = &router.settings.security;
    let keys = if security.admin_key.is_empty() { &security.api_key } else { &security.admin_key };
    let is_given = |key: &String| secrets(request.headers()).iter().any(|own| is_secret(own, key));
    let refusal = match keys.first() {
        // The API key is not enough beyond loopback: every client has it, and a worker that is
        // added is sent the cluster's token.
        _ if security.admin_key.is_empty() && !router.settings.process.host.is_loopback() => {
            ApiError::Forbidden("beyond loopback it needs the router to have an --admin-key")
        }
        Some(_) if !keys.iter().any(is_given) => ApiError::Unauthorized,
        None if !router.keys.is_open() => {
            ApiError::Forbidden("beside --keys it needs the router to have an --admin-key")
        }
        None if request.headers().contains_key(header::ORIGIN) => {
            ApiError::Forbidden("a web page may not use it without a key")
        }
        _ => return next.run(request).await,
    };
    refusal.into_response()
}

pub async fn requests(State(router): Shared) -> Json<Value> {
    let requests = router.cluster.recorder().activity().requests();
    Json(json!({"requests": Value::from_iter(requests.iter().map(Trail::progress))}))
}

/// Clients may choose their ids, so several requests may have this one.
pub async fn cancel(State(router): Shared, id: Id) -> JsonResult {
    let id = id.or(Err(ApiError::NoRoute))?.0;
    let mut requests = router.cluster.recorder().activity().requests();
    requests.retain(|trail| baton_records::id::leads_to(&id, &trail.request_id()));
    requests.iter().for_each(Trail::cancel);
    if requests.is_empty() {
        return Err(ApiError::UnknownRequest(clipped(id)));
    }
    tracing::info!(target: baton_service::EVENT, id, "an administrator cancelled a request");
    Ok(Json(json!({"cancelled": Value::from_iter(requests.iter().map(Trail::request_id))})))
}

pub async fn flush_cache(State(router): Shared) -> JsonResult {
    let workers = router.cluster.workers();
    outcome("flushed", &workers, join_all(workers.iter().map(|worker| worker.flush_cache())).await)
}

/// Sets the log level of one worker, or else of the router and all its workers.
pub async fn set_log_level(State(router): Shared, body: Body) -> JsonResult {
    #[derive(Deserialize)]
    struct Fields {
        level: String,
        worker: Option<String>,
    }

    let Fields { level, worker: id } = fields(&small_body(body).await?)?;
    let parsed = level
        .parse()
        .map_err(|_| ApiError::field("level", "must be error, warn, info, debug or trace"))?;
    let workers = match id {
        Some(id) => [find(&router, &id)?].into(),
        None => {
            baton_service::set_log_level(parsed);
            router.cluster.workers()
        }
    };
    let request = AdjustRequest { log_level: Some(level), draining: None };
    outcome(
        "changed",
        &workers,
        join_all(workers.iter().map(|worker| worker.adjust(request.clone()))).await,
    )
}

/// Adds a worker, which is given requests as soon as it is ready.
pub async fn add(State(router): Shared, body: Body) -> Result<(StatusCode, Json<Value>), ApiError> {
    #[derive(Deserialize)]
    struct Fields {
        role: String,
        address: String,
    }

    let Fields { role, address } = fields(&small_body(body).await?)?;
    let role = [Role::Prefill, Role::Decode].into_iter().find(|known| known.name() == role);
    let role = role.ok_or_else(|| ApiError::field("role", "must be prefill or decode"))?;
    let worker = router.cluster.worker_set().add(role, &address);
    let worker =
        worker.map_err(|why| ApiError::field("address", format!("cannot be added: {why}")))?;
    Ok((StatusCode::CREATED, Json(status::worker_json(&worker))))
}

/// Removes a worker from this router. It goes on running, and other routers go on using it.
pub async fn remove(State(router): Shared, id: Id) -> JsonResult {
    let worker = find(&router, &id.or(Err(ApiError::NoRoute))?)?;
    router.cluster.worker_set().remove(&worker.address);
    Ok(Json(json!({"removed": worker.id()})))
}

pub async fn drain(State(router): Shared, id: Id) -> JsonResult {
    set_draining(&router, id, true).await
}

pub async fn resume(State(router): Shared, id: Id) -> JsonResult {
    set_draining(&router, id, false).await
}

async fn set_draining(router: &Router, id: Id, on: bool) -> JsonResult {
    let worker = find(router, &id.or(Err(ApiError::NoRoute))?)?;
    worker
        .adjust(AdjustRequest { draining: Some(on), log_level: None })
        .await
        .map_err(ApiError::Unavailable)?;
    router.cluster.worker_set().set_retired(&worker, on);
    Ok(Json(status::worker_json(&worker)))
}

fn find(router: &Router, id: &str) -> Result<Arc<RemoteWorker>, ApiError> {
    let found = router
        .cluster
        .workers()
        .iter()
        .find(|worker| worker.id() == id || worker.address == id)
        .cloned();
    found.ok_or_else(|| ApiError::UnknownWorker(clipped(id)))
}

/// Lists the workers under the key `done`, or fails and names those for which the action failed.
fn outcome(
    done: &str,
    workers: &[Arc<RemoteWorker>],
    results: Vec<Result<(), String>>,
) -> JsonResult {
    let failure = |(worker, result): (&Arc<RemoteWorker>, Result<(), String>)| {
        Some(format!("{} was not {done}: {}", worker.id(), result.err()?))
    };
    match Vec::from_iter(workers.iter().zip(results).filter_map(failure)).join("; ") {
        failures if failures.is_empty() => {
            Ok(Json(json!({done: Vec::from_iter(workers.iter().map(|worker| worker.id()))})))
        }
        failures => Err(ApiError::Unavailable(failures)),
    }
}

/// Reads a body without admission, so that an overloaded cluster can still be given workers.
async fn small_body(body: Body) -> Result<Value, ApiError> {
    let bytes =
        tokio::time::timeout(Duration::from_secs(BODY_SECONDS), to_bytes(body, LARGEST_BODY)).await;
    let bytes = bytes.or(Err(ApiError::BodyTooSlow(BODY_SECONDS)))?;
    Ok(parse(bytes.or(Err(ApiError::BodyTooLarge(LARGEST_BODY)))?.into())?.json)
}
