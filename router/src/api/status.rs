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

use crate::{Router, cluster::Member, error::ApiError, latency::Latency};

pub type Shared = State<Arc<Router>>;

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
pub fn worker(member: &Member) -> Value {
    let health = member.health();
    let status = health.status.as_deref();
    let pages = status.and_then(|status| status.pages).unwrap_or_default();
    json!({
        "id": member.id(),
        "role": member.role.name(),
        "address": member.address,
        "pid": status.map(|status| status.pid),
        "incarnation": status.map(|status| format!("{:016x}", status.incarnation)),
        "state": health.state.name(),
        "problem": health.problem,
        "device": status.map(|status| &status.device),
        "kernels": status.map(|status| &status.kernels),
        "transport": status.map(|status| &status.transport),
        "jobs": status.map_or(0, |status| status.jobs),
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
    texts.push(Some(router.metrics.render()));
    // Written afresh each time, so that a worker that has been removed leaves no series behind.
    let up = |member: &Arc<Member>| {
        let (role, up) = (member.role.name(), u8::from(member.health().state.answers()));
        format!(
            "baton_worker_up{{role=\"router\",address={:?},worker_role=\"{role}\"}} {up}\n",
            member.address
        )
    };
    let help = METRICS.iter().find(|(name, _)| *name == "worker_up").map_or("", |(_, help)| help);
    let heading = format!("# HELP baton_worker_up {help}\n# TYPE baton_worker_up gauge\n");
    texts.push(Some(heading + &String::from_iter(members.iter().map(up))));
    let merged = super::exposition::merge(texts.iter().flatten().map(String::as_str));
    ([("content-type", "text/plain; version=0.0.4; charset=utf-8")], merged)
}

/// What the status page and `baton status` show.
pub async fn overview(State(router): Shared) -> Json<Value> {
    let members = router.cluster.members();
    let describe = async |member: &Arc<Member>| {
        let ((), text) = tokio::join!(member.refresh(), member.metrics());
        let (mut shown, sum) = (worker(member), |name: &str, label: &str| {
            super::exposition::sum(text.as_deref().unwrap_or_default(), name, label)
        });
        let rooms = ["sent", "verified", "repaired", "aborted"]
            .map(|outcome| (outcome, sum("baton_rooms_total", &format!("outcome=\"{outcome}\""))));
        shown["rooms"] = Value::from_iter(rooms);
        shown["transfer_bytes"] = sum("baton_transfer_bytes_total", "").into();
        shown["cache_damage"] = sum("baton_cache_damage_total", "").into();
        shown
    };
    let (workers, own) = (join_all(members.iter().map(describe)).await, router.metrics.render());
    let totals =
        ["prompt_tokens", "cached_prompt_tokens", "generated_tokens", "failovers", "markup_leaks"];
    Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "model": router.model.name,
        "trouble": router.cluster.trouble(),
        "replies": Arc::strong_count(&router.places) - 1,
        "totals": Value::from_iter(totals.map(|name| (name, super::exposition::sum(&own, &format!("baton_{name}_total"), "")))),
        "workers": workers,
        "first_token": router.latencies.points(Latency::FirstToken),
        "token_gap": router.latencies.points(Latency::TokenGap),
    }))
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
    let settings =
        router.settings.effective().into_iter().map(|s| setting(&s.name, &s.value, s.source));
    let has_dummy_weights = |member: &Arc<Member>| {
        let status = member.health().status;
        status.is_some_and(|own| own.fingerprint.get("load-format").is_some_and(|v| v == "dummy"))
    };
    Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "dummy_weights": members.iter().any(has_dummy_weights),
        "router": {"pid": std::process::id(), "settings": settings.collect::<Value>()},
        "workers": workers.collect::<Value>(),
    }))
}

fn setting(name: &str, value: &Option<String>, source: &str) -> (String, Value) {
    (name.into(), json!({"value": value, "source": source}))
}
