//! The requests that are under way, and how those of the last minute went.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{
    proof::{Trail, WeakTrail},
    timeline::{SLOTS, Timeline},
};

#[derive(Clone, Copy)]
pub enum Count {
    Answered,
    /// Refused because the server was overloaded or had no worker.
    Refused,
    /// Refused by a limit of their own key.
    Limited,
    Failed,
    FailedRooms,
    PromptTokens,
    CachedTokens,
    GeneratedTokens,
}

type Counts = [u64; Count::GeneratedTokens as usize + 1];

pub struct Activity {
    seconds: Timeline<Counts>,
    arrivals: AtomicU64,
    requests: Mutex<BTreeMap<u64, WeakTrail>>,
    /// The requests that have been placed, and have no token yet.
    pub waiting: AtomicUsize,
    last_mismatch: Mutex<Option<Instant>>,
}

/// The sums of the last minute, or of the time since the start.
pub struct Recent {
    seconds: f64,
    counts: Counts,
}

impl Recent {
    pub fn of(&self, count: Count) -> u64 {
        self.counts[count as usize]
    }

    pub fn per_second(&self, count: Count) -> f64 {
        self.of(count) as f64 / self.seconds
    }
}

impl Activity {
    pub fn begin() -> Self {
        Self {
            seconds: Timeline::new(1, Counts::default()),
            arrivals: AtomicU64::default(),
            requests: Mutex::default(),
            waiting: AtomicUsize::default(),
            last_mismatch: Mutex::default(),
        }
    }

    /// Says whether the count was zero in this second, so that callers can log once a second.
    pub fn add(&self, count: Count, amount: u64) -> bool {
        self.seconds.update(|counts| {
            counts[count as usize] += amount;
            counts[count as usize] == amount
        })
    }

    pub fn recent(&self) -> Recent {
        let mut counts = Counts::default();
        for (_, more) in self.seconds.recent() {
            counts.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
        }
        Recent { seconds: self.seconds.age().as_secs_f64().clamp(1.0, SLOTS as f64), counts }
    }

    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    pub fn note_mismatch(&self) {
        *self.last_mismatch.lock() = Some(Instant::now());
    }

    pub fn since_mismatch(&self) -> Option<Duration> {
        self.last_mismatch.lock().map(|last| last.elapsed())
    }

    /// Gives the number with which the request is to [`leave`](Self::leave).
    pub fn enter(&self, trail: WeakTrail) -> u64 {
        let number = self.arrivals.fetch_add(1, Relaxed);
        self.requests.lock().insert(number, trail);
        number
    }

    pub fn leave(&self, number: u64) {
        self.requests.lock().remove(&number);
    }

    /// The oldest is first.
    pub fn requests(&self) -> Vec<Trail> {
        self.requests.lock().values().filter_map(WeakTrail::upgrade).collect()
    }
}
