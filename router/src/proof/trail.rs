//! Gathers a request's line while it is served. However the request ends, its last holder drops
//! the trail, and that sends the line to the recorder.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use axum::http::StatusCode;
use baton_records::{Failure, RequestRecord, SamplingRecord, VERSION};
use baton_service::Span;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{EndedChoice, Recorder, summary::Ended};
use crate::{
    activity::{Activity, Count},
    error::ApiError,
    reply::ValidRequest,
};

/// As nginx logs a client that left before it had a status.
const HUNG_UP: u16 = 499;
const LONGEST_FIELD_BYTES: usize = 32;

#[derive(Clone)]
pub struct Trail(Arc<Shared>);

pub struct WeakTrail(Weak<Shared>);

struct Shared {
    arrival: Instant,
    ended: Mutex<Ended>,
    /// With the request's number in its [`Activity`]. `None` for a request that asks for no reply,
    /// and so gets no line.
    recorder: Option<(Recorder, u64)>,
    span: Span,
    is_waiting: AtomicBool,
    generated_tokens: AtomicUsize,
    is_cancelled: watch::Sender<bool>,
}

impl WeakTrail {
    pub fn upgrade(&self) -> Option<Trail> {
        self.0.upgrade().map(Trail)
    }
}

impl Trail {
    pub fn begin(
        request_id: &str,
        route: &str,
        traceparent: &str,
        recorder: Option<Recorder>,
    ) -> Self {
        let record = RequestRecord {
            version: VERSION,
            request_id: request_id.into(),
            time: jiff::Timestamp::now(),
            route: route.into(),
            status: HUNG_UP,
            ..RequestRecord::default()
        };
        let span = recorder.as_ref().map(|_| Span::begin(route, traceparent, request_id));
        Self(Arc::new_cyclic(|own| Shared {
            arrival: Instant::now(),
            ended: Mutex::new(Ended { record, choices: Vec::new() }),
            recorder: recorder.map(|recorder| {
                let number = recorder.activity().enter(WeakTrail(own.clone()));
                (recorder, number)
            }),
            span: span.unwrap_or_default(),
            is_waiting: false.into(),
            generated_tokens: 0.into(),
            is_cancelled: watch::Sender::new(false),
        }))
    }

    pub fn request_id(&self) -> String {
        self.0.ended.lock().record.request_id.clone()
    }

    pub fn asks_for_reply(&self) -> bool {
        self.0.recorder.is_some()
    }

    pub fn traceparent(&self) -> String {
        self.0.span.traceparent()
    }

    pub fn seconds(&self) -> f64 {
        self.0.milliseconds() / 1e3
    }

    /// How it stands, for an administrator.
    pub fn progress(&self) -> Value {
        let record = &self.0.ended.lock().record;
        json!({
            "request_id": record.request_id,
            "key": record.key,
            "route": record.route,
            "state": if record.first_token_ms.is_some() { "running" } else { "waiting" },
            "seconds": self.seconds(),
            "prompt_tokens": record.prompt_tokens,
            "completion_tokens": self.0.generated_tokens.load(Relaxed),
        })
    }

    pub fn cancel(&self) {
        self.0.is_cancelled.send_replace(true);
    }

    /// Resolves once an administrator has cancelled the request, or it has ended.
    pub fn cancelled(&self) -> impl Future<Output = ApiError> + use<> {
        let mut is_cancelled = self.0.is_cancelled.subscribe();
        async move {
            let _ = is_cancelled.wait_for(|&is| is).await;
            ApiError::Cancelled
        }
    }

    pub fn note_key(&self, name: &str) {
        self.0.ended.lock().record.key = Some(name.into());
    }

    pub fn note_prepared(&self, valid: &ValidRequest) {
        self.0.set_waiting(true);
        let record = &mut self.0.ended.lock().record;
        let has_grammar = valid.constraint.is_some();
        record.prepared_ms = Some(self.0.milliseconds());
        record.seed = Some(valid.sampling.seed);
        record.sampling = Some(SamplingRecord::new(&valid.sampling, valid.max_tokens, has_grammar));
        record.reasoning_effort = valid.reasoning_effort.clone();
        record.prompt_tokens = valid.prompt_tokens();
    }

    /// For each choice's first token.
    pub fn note_first_token(&self, cached_tokens: usize, has_room_failed: bool) {
        let record = &mut self.0.ended.lock().record;
        if self.0.set_waiting(false) {
            record.first_token_ms = Some(self.0.milliseconds());
            self.0.count(Count::PromptTokens, record.prompt_tokens);
        }
        record.cached_tokens += cached_tokens;
        self.0.count(Count::CachedTokens, cached_tokens);
        if has_room_failed && self.0.count(Count::FailedRooms, 1) {
            tracing::warn!("a room failed, so decode computed the prompt");
        }
    }

    pub fn note_token(&self) {
        self.0.generated_tokens.fetch_add(1, Relaxed);
        self.0.count(Count::GeneratedTokens, 1);
    }

    pub fn note_choice(&self, choice: EndedChoice) {
        self.0.ended.lock().choices.push(choice);
    }

    pub fn note_status(&self, status: StatusCode) {
        self.0.ended.lock().record.status = status.as_u16();
    }

    pub fn note_error(&self, error: &ApiError) {
        let (status, _, code) = error.kind();
        let is_servers = status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
        let field = error.param().and_then(|path| path.split(['.', '[']).next());
        self.0.ended.lock().record.error = Some(Failure {
            code: code.into(),
            field: field.filter(|name| name.len() <= LONGEST_FIELD_BYTES).map(String::from),
            reason: is_servers.then(|| error.to_string()),
        });
        self.0.span.fail(&code);
        match error {
            ApiError::OverLimit { .. } => _ = self.0.count(Count::Limited, 1),
            ApiError::Overloaded(_) | ApiError::Unavailable(_)
                if self.0.count(Count::Refused, 1) =>
            {
                tracing::warn!("requests are refused: {error}");
            }
            ApiError::Failed(_) if self.0.count(Count::Failed, 1) => {
                tracing::warn!("a request failed: {error}");
            }
            _ => {}
        }
    }
}

impl Shared {
    fn milliseconds(&self) -> f64 {
        self.arrival.elapsed().as_micros() as f64 / 1e3
    }

    fn activity(&self) -> Option<&Activity> {
        self.recorder.as_ref().map(|(recorder, _)| recorder.activity())
    }

    /// As [`Activity::add`].
    fn count(&self, count: Count, amount: usize) -> bool {
        self.activity().is_some_and(|activity| activity.add(count, amount as u64))
    }

    /// Says whether that is a change.
    fn set_waiting(&self, is_waiting: bool) -> bool {
        let is_change = self.is_waiting.swap(is_waiting, Relaxed) != is_waiting;
        if let Some(waiting) = self.activity().filter(|_| is_change).map(|own| &own.waiting) {
            if is_waiting {
                waiting.fetch_add(1, Relaxed)
            } else {
                waiting.fetch_sub(1, Relaxed)
            };
        }
        is_change
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let mut ended = std::mem::take(self.ended.get_mut());
        ended.record.total_ms = self.milliseconds();
        self.set_waiting(false);
        if ended.record.error.is_none() && ended.record.first_token_ms.is_some() {
            self.count(Count::Answered, 1);
        }
        if let Some((recorder, number)) = &self.recorder {
            recorder.activity().leave(*number);
            ended.measure(&self.span);
            recorder.record_request(ended);
        }
    }
}
