//! What an operator can see of the cluster.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State, rejection::PathRejection},
    response::IntoResponse,
};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::{
    Router,
    cluster::{self, Member},
    error::ApiError,
};

type Shared = State<Arc<Router>>;

pub async fn health(State(router): Shared) -> Result<Json<Value>, ApiError> {
    match router.cluster.trouble() {
        Some(trouble) => Err(ApiError::Unavailable(trouble)),
        None => Ok(Json(json!({"status": "ok"}))),
    }
}

pub async fn models(State(router): Shared) -> Json<Value> {
    Json(json!({"object": "list", "data": [model_card(&router)]}))
}

pub async fn model(
    State(router): Shared,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    router.check_model_name(&name.or(Err(ApiError::NoRoute))?)?;
    Ok(Json(model_card(&router)))
}

fn model_card(router: &Router) -> Value {
    json!({
        "id": router.model.name,
        "object": "model",
        "created": router.model.created,
        "owned_by": "baton",
        "max_model_len": router.cluster.limits().ok().map(|limits| limits.context),
    })
}

pub async fn workers(State(router): Shared) -> Json<Value> {
    let members = router.cluster.members();
    join_all(members.iter().map(|member| member.refresh())).await;
    Json(json!({"workers": members.iter().map(|member| worker(member)).collect::<Value>()}))
}

/// A worker that is down is shown as it last was.
fn worker(member: &Member) -> Value {
    let health = member.health();
    let status = health.status.as_deref();
    let pages = status.and_then(|status| status.pages).unwrap_or_default();
    json!({
        "id": member.id(),
        "role": member.role.name(),
        "address": member.address,
        "pid": status.map(|status| status.pid),
        "incarnation": status.map(|status| format!("{:016x}", status.incarnation)),
        "state": health.state,
        "problem": health.problem,
        "device": status.map(|status| &status.device),
        "kernels": status.map(|status| &status.kernels),
        "transport": status.map(|status| &status.transport),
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
    let members = router.cluster.members();
    let mut texts = join_all(members.iter().map(|member| member.metrics())).await;
    for member in members {
        let up = member.health().state == cluster::State::Ready;
        let labels =
            [("address", member.address.clone()), ("worker_role", member.role.name().into())];
        metrics::gauge!("baton_worker_up", &labels).set(f64::from(up));
    }
    texts.push(Some(router.metrics.render()));
    let merged = super::exposition::merge(texts.iter().flatten().map(String::as_str));
    ([("content-type", "text/plain; version=0.0.4; charset=utf-8")], merged)
}

pub async fn server_info(State(router): Shared) -> Json<Value> {
    let members = router.cluster.members();
    join_all(members.iter().map(|member| member.refresh())).await;
    let workers = members.iter().map(|member| {
        let mut shown = worker(member);
        if let Some(status) = member.health().status {
            let settings = status.settings.iter();
            shown["settings"] = settings.map(|s| setting(&s.name, &s.value, &s.source)).collect();
            shown["fingerprint"] = json!(status.fingerprint);
            shown["max_context"] = status.max_context.into();
        }
        shown
    });
    let settings = router.settings.effective.iter().map(|s| setting(&s.name, &s.value, s.source));
    Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "router": {"pid": std::process::id(), "settings": settings.collect::<Value>()},
        "workers": workers.collect::<Value>(),
    }))
}

fn setting(name: &str, value: &Option<String>, source: &str) -> (String, Value) {
    (name.into(), json!({"value": value, "source": source}))
}
