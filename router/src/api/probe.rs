//! `GET /health_generate`: whether a token can be generated.

use std::{sync::Arc, time::Duration};

use axum::{Json, extract::State};
use baton_proto::{Claim, Sampling};
use baton_records::{Order, Rules};
use serde_json::{Value, json};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use super::status::Shared;
use crate::{
    Router,
    cluster::{Job, TokenStream},
    error::ApiError,
};

/// The route needs no key, so all its callers together get one token in this time.
const REUSED_FOR: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(20);

/// When it ended, and how.
type Trial = (Instant, Result<(), ApiError>);

#[derive(Default)]
pub struct Probe(Arc<Mutex<Option<Trial>>>);

pub async fn health_generate(State(router): Shared) -> Result<Json<Value>, ApiError> {
    let mut last = router.probe.0.clone().lock_owned().await;
    let outcome = match last.clone().filter(|(at, _)| at.elapsed() < REUSED_FOR) {
        Some((_, outcome)) => outcome,
        // In a task of its own, so that a caller who hangs up still leaves the outcome.
        None => {
            let trial = tokio::spawn(async move {
                let outcome = generate(&router).await;
                last.insert((Instant::now(), outcome)).1.clone()
            });
            trial.await.unwrap_or_else(|error| Err(ApiError::Unavailable(error.to_string())))
        }
    };
    outcome.map(|()| Json(json!({"status": "ok"})))
}

async fn generate(router: &Router) -> Result<(), ApiError> {
    if let Some(trouble) = router.cluster.trouble() {
        return Err(ApiError::Unavailable(trouble));
    }
    let sampling = Sampling { top_p: 1.0, repetition_penalty: 1.0, ..Sampling::default() };
    let order = Order { prompt: vec![0], seed: 0, rules: Rules { sampling, ..Rules::default() } };
    // As a key of its own, it does not wait behind the clients' queues.
    let claim = Some(Claim { weight: 1.0, ..Claim::default() });
    let job = Job { request_id: "health_generate".into(), max_tokens: 1, claim, ..Job::default() };
    let token = async { TokenStream::place(&router.cluster, order, job).await?.next().await };
    match timeout(PATIENCE, token).await {
        // A worker whose queue is full is busy, and must not be restarted for that.
        Ok(Ok(_) | Err(ApiError::Overloaded(_))) => Ok(()),
        Ok(Err(error)) => Err(ApiError::Unavailable(error.to_string())),
        Err(_) => Err(ApiError::Unavailable(format!("no token came in {} s", PATIENCE.as_secs()))),
    }
}
