//! Bounds the replies that run or wait, and tells those that are refused when to come back.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;

use crate::{Router, activity::Count, error::ApiError, keys::Key};

/// A key among several may hold so many times the places that are free, so some always are.
const HELD_PER_FREE: usize = 3;
const LONGEST_RETRY_SECONDS: f64 = 30.0;

#[derive(Default)]
pub struct Admission {
    /// Each reply that runs or waits holds a clone, so the reference count is their number.
    permits: Arc<()>,
    /// Since when no request for a reply has succeeded, if one has been refused.
    refusing_since: Mutex<Option<Instant>>,
}

/// Counts one reply against the limits, until it is dropped.
pub struct AdmissionPermit {
    _of_all: Arc<()>,
    _of_key: Arc<()>,
    pub request: RequestPermit,
}

/// Counts a request against its key's `max-running`, if it asks for a reply. Its choices share it.
pub type RequestPermit = Arc<Option<Arc<()>>>;

impl Admission {
    pub fn replies(&self) -> usize {
        Arc::strong_count(&self.permits) - 1
    }

    pub fn note_success(&self) {
        *self.refusing_since.lock() = None;
    }
}

impl Router {
    /// How many replies may run or wait.
    fn places(&self) -> usize {
        let each = usize::from(self.settings.scheduler.max_running)
            + usize::from(self.settings.scheduler.max_queued);
        each * self.cluster.decode_workers().max(1)
    }

    /// How many replies one key can have, if the others have none.
    pub fn places_for_one_key(&self) -> usize {
        let kept_free =
            if self.keys.has_several() { self.places() / (HELD_PER_FREE + 1) } else { 0 };
        self.places() - kept_free
    }

    pub fn admit(&self, key: &Key, request: RequestPermit) -> Result<AdmissionPermit, ApiError> {
        let _of_all = self.admission.permits.clone();
        let _of_key = key.usage.replies.clone();
        let [all, own] = [&_of_all, &_of_key].map(|permit| Arc::strong_count(permit) - 2);
        match self.places().saturating_sub(all) {
            0 => Err(ApiError::Overloaded("too many requests are waiting".into())),
            free if own >= HELD_PER_FREE * free && self.keys.has_several() => {
                Err(ApiError::Overloaded("too many requests of this key are waiting".into()))
            }
            _ => Ok(AdmissionPermit { _of_all, _of_key, request }),
        }
    }

    /// How long the queue would take at the recent rate. Clients have only a few retries, so it is
    /// at least as long as requests have been refused.
    pub fn seconds_until_retry(&self) -> f64 {
        let refused =
            self.admission.refusing_since.lock().get_or_insert_with(Instant::now).elapsed();
        let activity = self.cluster.recorder().activity();
        let recent = activity.recent();
        let rate = recent.per_second(Count::Answered);
        let queue = if rate > 0.0 { activity.waiting() as f64 / rate } else { 0.0 };
        queue.max(refused.as_secs_f64()).floor().min(LONGEST_RETRY_SECONDS)
    }
}
