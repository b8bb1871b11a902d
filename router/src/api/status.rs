//! What an operator can see of the cluster.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State, rejection::PathRejection},
    response::IntoResponse,
};
use baton_service::METRICS;
use futures::future::join_all;
use serde_json::{Value, json};

use crate::{Router, cluster::RemoteWorker, error::ApiError};

pub type Shared = State<Arc<Router>>;

pub async fn health(State(router): Shared) -> Result<Json<Value>, ApiError> {
    match router.cluster.trouble() {
        Some(trouble) => Err(ApiError::Unavailable(trouble)),
        None => Ok(Json(json!({"status": "ok"}))),
    }
}

pub async fn models(State(router): Shared) -> Json<Value> {
    let name = &router.model.name;
    Json(
        json!({"object": "list", "data": [model_card(&router)], "has_more": false, "first_id": name, "last_id": name}),
    )
}

pub async fn model(
    State(router): Shared,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    router.check_model_name(&name.or(Err(ApiError::NoRoute))?)?;
    Ok(Json(model_card(&router)))
}

/// It has the fields of both OpenAI's and Anthropic's.
fn model_card(router: &Router) -> Value {
    json!({
        "id": router.model.name,
        "object": "model",
        "created": router.model.created,
        "owned_by": "baton",
        "type": "model",
        "display_name": router.model.name,
        "created_at": jiff::Timestamp::from_second(router.model.created).ok(),
        "lifecycle": "active",
        "max_model_len": router.cluster.limits().ok().map(|limits| limits.context),
    })
}

pub async fn workers(State(router): Shared) -> Json<Value> {
    let workers = router.cluster.workers();
    join_all(workers.iter().map(|worker| worker.refresh())).await;
    Json(json!({"workers": workers.iter().map(|worker| worker_json(worker)).collect::<Value>()}))
}

/// A worker that is down is shown as it last was, but with no work.
pub fn worker_json(worker: &RemoteWorker) -> Value {
    let health = worker.health();
    let status = health.status.as_deref();
    let working = status.filter(|_| health.state.answers());
    let pages = working.and_then(|status| status.pages).unwrap_or_default();
    json!({
        "id": worker.id(),
        "role": worker.role.name(),
        "address": worker.address,
        "pid": status.map(|status| status.pid),
        "incarnation": status.map(|status| format!("{:016x}", status.incarnation)),
        "state": health.state_name(),
        "problem": health.problem(),
        "device": status.map(|status| &status.device),
        "kernels": status.map(|status| &status.kernels),
        "transport": status.map(|status| &status.transport),
        "jobs": working.map_or(0, |status| status.jobs),
        "pages": {
            "total": pages.total,
            "free": pages.free,
            "cached": pages.cached,
            "in_use": pages.in_use,
            "quarantined": pages.quarantined,
        },
    })
}

pub async fn metrics(State(router): Shared) -> impl IntoResponse {
    let workers = router.cluster.workers();
    let mut texts = join_all(workers.iter().map(|worker| worker.metrics())).await;
    texts.push(Some(router.metrics.render()));
    texts.push(Some(gauge("worker_up", &workers, |worker| worker.health().state.answers())));
    texts
        .push(Some(gauge("worker_mismatched", &workers, |worker| worker.health().is_mismatched())));
    let merged = super::exposition::merge(texts.iter().flatten().map(String::as_str));
    ([("content-type", "text/plain; version=0.0.4; charset=utf-8")], merged)
}

/// It is written afresh each time, so that a removed worker leaves no series behind.
fn gauge(name: &str, workers: &[Arc<RemoteWorker>], holds: fn(&RemoteWorker) -> bool) -> String {
    let series = |worker: &Arc<RemoteWorker>| {
        let labels = format!(
            "role=\"router\",address={:?},worker_role=\"{}\"",
            worker.address,
            worker.role.name()
        );
        format!("baton_{name}{{{labels}}} {}\n", u8::from(holds(worker)))
    };
    let help = METRICS.iter().find(|(known, _)| *known == name).map_or("", |(_, help)| help);
    let heading = format!("# HELP baton_{name} {help}\n# TYPE baton_{name} gauge\n");
    heading + &String::from_iter(workers.iter().map(series))
}

pub async fn version() -> Json<Value> {
    Json(json!({"version": env!("CARGO_PKG_VERSION")}))
}

pub async fn server_info(State(router): Shared) -> Json<Value> {
    let workers = router.cluster.workers();
    join_all(workers.iter().map(|worker| worker.refresh())).await;
    let shown = workers.iter().map(|worker| {
        let mut shown = worker_json(worker);
        if let Some(status) = worker.health().status {
            let settings = status.settings.iter();
            shown["settings"] = settings.map(|s| setting(&s.name, &s.value, &s.source)).collect();
            shown["fingerprint"] = json!(status.fingerprint);
            shown["ucx_version"] = json!(status.ucx_version);
            shown["max_context"] = status.max_context.into();
        }
        shown
    });
    let settings =
        router.settings.effective().into_iter().map(|s| setting(&s.name, &s.value, s.source));
    let has_dummy_weights = |worker: &Arc<RemoteWorker>| {
        let status = worker.health().status;
        status.is_some_and(|own| own.fingerprint.get("load-format").is_some_and(|v| v == "dummy"))
    };
    Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "dummy_weights": workers.iter().any(has_dummy_weights),
        "router": {"pid": std::process::id(), "settings": settings.collect::<Value>()},
        "workers": shown.collect::<Value>(),
    }))
}

fn setting(name: &str, value: &Option<String>, source: &str) -> (String, Value) {
    (name.into(), json!({"value": value, "source": source}))
}
