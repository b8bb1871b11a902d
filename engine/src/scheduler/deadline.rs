//! Every deadline of the scheduler. A request in a room is under the room protocol's own.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deadline {
    /// A request that has had no pages for this long fails.
    Queue,
    /// After this, younger requests may pass a blocked one only if they leave enough for it.
    Overtaking,
    /// A request that has been outranked for this long may go first. One does in each such time.
    Promotion,
    /// A blocked request is tried again after this, even if no block has come free.
    Retry,
    /// A prefix that has been loading for this long is given up. The lower tiers are then not used
    /// until that load has ended.
    PrefixLoad,
    /// A step waits so long for a reply's rows of the host's tables, and then goes without it.
    FetchGrace,
    /// A request whose rows have not come by this fails.
    Fetch,
    /// A prompt that the budget has no space for is computed locally after this.
    RoomBudget,
    /// The same, for a prompt that one step can compute.
    ShortRoomBudget,
    /// A peer that has not drained an abandoned room by this is sent no more until it has.
    Drain,
    /// A request whose reader has stalled for this long gives its blocks to one that is queued.
    Yield,
    /// A request whose reader has stalled for this long fails.
    Unread,
}

/// How long each [`Deadline`] is.
#[derive(Clone, Debug)]
pub struct Deadlines {
    queue: Duration,
    /// For a simulation, which shows that it would notice a missing one.
    pub disabled: Vec<Deadline>,
}

impl Deadlines {
    pub fn new(queue: Duration) -> Self {
        Self { queue, disabled: Vec::new() }
    }

    pub fn duration(&self, deadline: Deadline) -> Duration {
        match deadline {
            Deadline::Queue => self.queue,
            Deadline::Overtaking => Duration::from_secs(5),
            Deadline::Promotion => Duration::from_secs(10),
            Deadline::Retry => Duration::from_millis(250),
            Deadline::PrefixLoad | Deadline::Fetch => Duration::from_secs(30),
            Deadline::FetchGrace => Duration::from_millis(2),
            Deadline::RoomBudget => Duration::from_secs(5),
            Deadline::ShortRoomBudget => Duration::from_secs(1),
            Deadline::Drain => Duration::from_secs(2),
            Deadline::Yield => Duration::from_secs(1),
            Deadline::Unread => Duration::from_secs(60),
        }
    }

    pub fn has_passed(&self, deadline: Deadline, since: Instant, now: Instant) -> bool {
        now.saturating_duration_since(since) > self.duration(deadline)
            && !self.disabled.contains(&deadline)
    }
}
