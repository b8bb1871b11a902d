//! Figures of the recent past, kept for slots of time.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// How many slots back a timeline reaches.
pub const SLOTS: u64 = 60;

pub struct Timeline<T> {
    began: Instant,
    slot_seconds: u64,
    empty: T,
    /// The slots in which something happened, with their numbers. The latest is first.
    slots: Mutex<VecDeque<(u64, T)>>,
}

impl<T: Clone> Timeline<T> {
    pub fn new(slot_seconds: u64, empty: T) -> Self {
        Self { began: Instant::now(), slot_seconds, empty, slots: Mutex::default() }
    }

    pub fn age(&self) -> Duration {
        self.began.elapsed()
    }

    /// Changes the present slot.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut slots = self.slots.lock();
        let now = self.age().as_secs() / self.slot_seconds;
        if slots.front().is_none_or(|&(slot, _)| slot != now) {
            slots.push_front((now, self.empty.clone()));
            slots.truncate(SLOTS as usize);
        }
        change(&mut slots[0].1)
    }

    /// Each recent slot, with how many seconds ago it was. The latest is first.
    pub fn recent(&self) -> Vec<(u64, T)> {
        let slots = self.slots.lock();
        let now = self.age().as_secs() / self.slot_seconds;
        let recent = slots.iter().filter(|(slot, _)| now - slot < SLOTS);
        recent.map(|(slot, value)| ((now - slot) * self.slot_seconds, value.clone())).collect()
    }
}
