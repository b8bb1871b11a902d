//! The latest messages of the log that an operator should see at a glance.

use std::{collections::VecDeque, fmt::Debug, time::Instant};

use parking_lot::Mutex;
use tracing::{Level, Subscriber, field::Field};
use tracing_subscriber::{Layer, layer::Context};

/// The log target of an event that is no warning.
pub const EVENT: &str = "baton::event";
const KEPT: usize = 12;

static LATEST: Mutex<VecDeque<Event>> = Mutex::new(VecDeque::new());

#[derive(Clone)]
pub struct Event {
    /// A line's message alone, since its fields may be one client's business.
    pub message: String,
    pub times: usize,
    pub last: Instant,
}

/// The latest is first.
pub fn recent_events() -> Vec<Event> {
    LATEST.lock().clone().into()
}

pub(crate) struct Keeper;

impl<S: Subscriber> Layer<S> for Keeper {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        let about = event.metadata();
        if !(about.target() == EVENT
            || about.target().starts_with("baton") && *about.level() <= Level::WARN)
        {
            return;
        }
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                message = format!("{value:?}");
            }
        });
        let mut latest = LATEST.lock();
        let earlier = latest.iter().position(|own| own.message == message);
        let times = 1 + earlier.and_then(|at| latest.remove(at)).map_or(0, |own| own.times);
        latest.push_front(Event { message, times, last: Instant::now() });
        latest.truncate(KEPT);
    }
}
