//! The requests that are under way, and how those of the last minute went.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::proof::{Trail, WeakTrail};

pub const WINDOW_SECONDS: u64 = 60;

#[derive(Clone, Copy)]
pub enum Count {
    Answered,
    /// For want of places or of workers.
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
    began: Instant,
    /// For each second in which something happened, the latest first.
    seconds: Mutex<VecDeque<(u64, Counts)>>,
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
            began: Instant::now(),
            seconds: Mutex::default(),
            arrivals: AtomicU64::default(),
            requests: Mutex::default(),
            waiting: AtomicUsize::default(),
            last_mismatch: Mutex::default(),
        }
    }

    /// Says whether it is the first of its kind in this second.
    pub fn add(&self, count: Count, amount: u64) -> bool {
        let mut seconds = self.seconds.lock();
        let now = self.began.elapsed().as_secs();
        if seconds.front().is_none_or(|&(second, _)| second != now) {
            seconds.push_front((now, Counts::default()));
            seconds.truncate(WINDOW_SECONDS as usize);
        }
        let sum = &mut seconds[0].1[count as usize];
        *sum += amount;
        *sum == amount
    }

    pub fn recent(&self) -> Recent {
        let age = self.began.elapsed();
        let mut counts = Counts::default();
        for (second, more) in self.seconds.lock().iter() {
            if second + WINDOW_SECONDS > age.as_secs() {
                counts.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
            }
        }
        Recent { seconds: age.as_secs_f64().clamp(1.0, WINDOW_SECONDS as f64), counts }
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
