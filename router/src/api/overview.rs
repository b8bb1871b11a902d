//! What the status page and `baton status` show.

use std::{sync::Arc, time::Duration};

use axum::{Json, extract::State};
use baton_service::recent_events;
use futures::future::join_all;
use serde_json::{Value, json};

use super::status::{Shared, worker_json};
use crate::{Router, activity::Count, cluster::RemoteWorker, latency::Latency, proof::Trail};

/// Replies may have been wrong, so someone should see it even if the cluster has mended itself.
const MISMATCH_SHOWN: Duration = Duration::from_secs(24 * 3600);

pub async fn overview(State(router): Shared) -> Json<Value> {
    let workers = router.cluster.workers();
    let describe = async |worker: &Arc<RemoteWorker>| {
        let ((), text) = tokio::join!(worker.refresh(), worker.metrics());
        let text = text.unwrap_or_default();
        let sum = |name: &str, label: &str| super::exposition::sum(&text, name, label);
        let mut shown = worker_json(worker);
        let rooms = ["sent", "verified", "repaired", "aborted"]
            .map(|outcome| (outcome, sum("baton_rooms_total", &format!("outcome=\"{outcome}\""))));
        shown["rooms"] = Value::from_iter(rooms);
        shown["transfer_bytes"] = sum("baton_transfer_bytes_total", "").into();
        shown["cache_damage"] = sum("baton_cache_damage_total", "").into();
        shown
    };
    let shown = join_all(workers.iter().map(describe)).await;
    let own = router.metrics.render();
    let totals =
        ["prompt_tokens", "cached_prompt_tokens", "generated_tokens", "failovers", "markup_leaks"];
    let reasons = reasons(&router);
    Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "model": router.model.name,
        "trouble": router.cluster.trouble(),
        "replies": router.admission.replies(),
        "state": if reasons.is_empty() { "serving" } else { "degraded" },
        "reasons": reasons,
        "recent": recent(&router),
        "events": Value::from_iter(recent_events().into_iter().map(|event| {
            json!({"seconds_ago": event.last.elapsed().as_secs(), "times": event.times, "message": event.message})
        })),
        "totals": Value::from_iter(totals.map(|name| (name, super::exposition::sum(&own, &format!("baton_{name}_total"), "")))),
        "workers": shown,
        "first_token": router.latencies.points(Latency::FirstToken),
        "token_gap": router.latencies.points(Latency::TokenGap),
    }))
}

/// Why the cluster is degraded.
fn reasons(router: &Router) -> Vec<String> {
    let mut reasons = router.cluster.shortfalls();
    reasons.extend(router.cluster.trouble().filter(|_| reasons.is_empty()));
    let activity = router.cluster.recorder().activity();
    let recent = activity.recent();
    for (count, what) in [
        (Count::Refused, "requests refused"),
        (Count::Failed, "requests failed"),
        (Count::FailedRooms, "rooms failed"),
    ] {
        let count = Some(recent.of(count)).filter(|&count| count > 0);
        reasons.extend(count.map(|count| format!("{what} in the last minute: {count}")));
    }
    if let Some(since) = activity.since_mismatch().filter(|&since| since < MISMATCH_SHOWN) {
        let minutes = since.as_secs() / 60;
        reasons.push(format!("a check mismatched {minutes} min ago: see `baton audit verify`"));
    }
    reasons
}

fn recent(router: &Router) -> Value {
    let activity = router.cluster.recorder().activity();
    let recent = activity.recent();
    let cached = recent.of(Count::CachedTokens) as f64;
    json!({
        "generated_tokens_per_second": recent.per_second(Count::GeneratedTokens),
        "prompt_tokens_per_second": recent.per_second(Count::PromptTokens),
        "cached_share": (cached / recent.of(Count::PromptTokens).max(1) as f64).min(1.0),
        "answered": recent.of(Count::Answered),
        "refused": recent.of(Count::Refused),
        "limited": recent.of(Count::Limited),
        "failed": recent.of(Count::Failed),
        "waiting": activity.waiting(),
        "oldest_request_seconds": activity.requests().first().map_or(0.0, Trail::seconds),
    })
}
