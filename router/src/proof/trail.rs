//! Gathers a request's line while it is served. However the request ends, its last holder drops
//! the trail, and that sends the line to the recorder.

use std::{sync::Arc, time::Instant};

use axum::http::StatusCode;
use baton_records::{Failure, RequestRecord, SamplingRecord, VERSION};
use parking_lot::Mutex;

use super::{EndedChoice, Recorder, summary::Ended};
use crate::{error::ApiError, reply::ValidRequest};

/// As nginx logs a client that left before it had a status.
const HUNG_UP: u16 = 499;
const LONGEST_FIELD_BYTES: usize = 32;

#[derive(Clone)]
pub struct Trail(Arc<Shared>);

struct Shared {
    arrival: Instant,
    ended: Mutex<Ended>,
    /// `None` for a request that asks for no reply, and so gets no line.
    recorder: Option<Recorder>,
}

impl Trail {
    pub fn begin(request_id: &str, route: &str, recorder: Option<Recorder>) -> Self {
        let record = RequestRecord {
            version: VERSION,
            request_id: request_id.into(),
            time: jiff::Timestamp::now(),
            route: route.into(),
            status: HUNG_UP,
            ..RequestRecord::default()
        };
        let ended = Mutex::new(Ended { record, choices: Vec::new() });
        Self(Arc::new(Shared { arrival: Instant::now(), ended, recorder }))
    }

    pub fn request_id(&self) -> String {
        self.0.ended.lock().record.request_id.clone()
    }

    pub fn note_key(&self, name: &str) {
        self.0.ended.lock().record.key = Some(name.into());
    }

    pub fn note_prepared(&self, valid: &ValidRequest) {
        let record = &mut self.0.ended.lock().record;
        let has_grammar = valid.constraint.is_some();
        record.prepared_ms = Some(self.0.milliseconds());
        record.seed = Some(valid.sampling.seed);
        record.sampling = Some(SamplingRecord::new(&valid.sampling, valid.max_tokens, has_grammar));
        record.reasoning_effort = valid.reasoning_effort.map(String::from);
        record.prompt_tokens = valid.prompt_tokens();
    }

    /// For each choice's first token.
    pub fn note_first_token(&self, cached_tokens: usize) {
        let record = &mut self.0.ended.lock().record;
        record.first_token_ms.get_or_insert(self.0.milliseconds());
        record.cached_tokens += cached_tokens;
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
    }
}

impl Shared {
    fn milliseconds(&self) -> f64 {
        self.arrival.elapsed().as_micros() as f64 / 1e3
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let mut ended = std::mem::take(self.ended.get_mut());
        ended.record.total_ms = self.milliseconds();
        if let Some(recorder) = &self.recorder {
            recorder.record_request(ended);
        }
    }
}
