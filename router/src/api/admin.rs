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
    body::{fields, parse},
    carries_key,
    status::{self, Shared},
};
use crate::{
    Router,
    cluster::Member,
    error::{ApiError, clipped},
};

const LARGEST_BODY: usize = 4096;
const BODY_SECONDS: u64 = 10;

type Answer = Result<Json<Value>, ApiError>;
type Id = Result<Path<String>, PathRejection>;

pub async fn authorize(State(router): Shared, request: Request, next: Next) -> Response {
    let settings = &router.settings;
    let refusal = match settings.security.admin_key.as_ref().or(settings.security.api_key.as_ref())
    {
        // Every client has the API key, and a new worker is sent the cluster's token.
        _ if settings.security.admin_key.is_none() && !settings.process.host.is_loopback() => {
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

pub async fn flush_cache(State(router): Shared) -> Answer {
    let members = router.cluster.members();
    outcome("flushed", &members, join_all(members.iter().map(|member| member.flush_cache())).await)
}

/// For one worker, or else for the router and all its workers.
pub async fn set_log_level(State(router): Shared, body: Body) -> Answer {
    #[derive(Deserialize)]
    struct Fields {
        level: String,
        worker: Option<String>,
    }

    let Fields { level, worker } = fields(&small_body(body).await?)?;
    let parsed = level
        .parse()
        .map_err(|_| ApiError::field("level", "must be error, warn, info, debug or trace"))?;
    let members = match worker {
        Some(id) => [find(&router, &id)?].into(),
        None => {
            baton_service::set_log_level(parsed);
            router.cluster.members()
        }
    };
    let request = AdjustRequest { log_level: Some(level), draining: None };
    outcome(
        "changed",
        &members,
        join_all(members.iter().map(|member| member.adjust(request.clone()))).await,
    )
}

/// It is used as soon as it is ready.
pub async fn add(State(router): Shared, body: Body) -> Result<(StatusCode, Json<Value>), ApiError> {
    #[derive(Deserialize)]
    struct Fields {
        role: String,
        address: String,
    }

    let Fields { role, address } = fields(&small_body(body).await?)?;
    let role = [Role::Prefill, Role::Decode].into_iter().find(|known| known.name() == role);
    let role = role.ok_or_else(|| ApiError::field("role", "must be prefill or decode"))?;
    let member = router.cluster.roster().add(role, &address);
    let member =
        member.map_err(|why| ApiError::field("address", format!("cannot be added: {why}")))?;
    Ok((StatusCode::CREATED, Json(status::worker(&member))))
}

/// The worker goes on running, and other routers go on using it.
pub async fn remove(State(router): Shared, id: Id) -> Answer {
    let member = find(&router, &id.or(Err(ApiError::NoRoute))?)?;
    router.cluster.roster().remove(&member.address);
    Ok(Json(json!({"removed": member.id()})))
}

pub async fn drain(State(router): Shared, id: Id) -> Answer {
    set_draining(&router, id, true).await
}

pub async fn resume(State(router): Shared, id: Id) -> Answer {
    set_draining(&router, id, false).await
}

async fn set_draining(router: &Router, id: Id, on: bool) -> Answer {
    let member = find(router, &id.or(Err(ApiError::NoRoute))?)?;
    member
        .adjust(AdjustRequest { draining: Some(on), log_level: None })
        .await
        .map_err(ApiError::Unavailable)?;
    Ok(Json(status::worker(&member)))
}

fn find(router: &Router, id: &str) -> Result<Arc<Member>, ApiError> {
    let found = router
        .cluster
        .members()
        .iter()
        .find(|member| member.id() == id || member.address == id)
        .cloned();
    found.ok_or_else(|| ApiError::UnknownWorker(clipped(id)))
}

/// Names the workers for which it was `done`, or else those for which it was not.
fn outcome(done: &str, members: &[Arc<Member>], results: Vec<Result<(), String>>) -> Answer {
    let failure = |(member, result): (&Arc<Member>, Result<(), String>)| {
        Some(format!("{} was not {done}: {}", member.id(), result.err()?))
    };
    match Vec::from_iter(members.iter().zip(results).filter_map(failure)).join("; ") {
        failures if failures.is_empty() => {
            Ok(Json(json!({done: Vec::from_iter(members.iter().map(|member| member.id()))})))
        }
        failures => Err(ApiError::Unavailable(failures)),
    }
}

/// It takes no place in the queue, so that an overloaded cluster can still be given workers.
async fn small_body(body: Body) -> Result<Value, ApiError> {
    let bytes =
        tokio::time::timeout(Duration::from_secs(BODY_SECONDS), to_bytes(body, LARGEST_BODY)).await;
    let bytes = bytes.or(Err(ApiError::BodyTooSlow(BODY_SECONDS)))?;
    parse(bytes.or(Err(ApiError::BodyTooLarge(LARGEST_BODY)))?.into())
}
