//! A room that the scheduler wants opened. The worker runs it, since the engine knows no network.

use tokio::sync::oneshot;

use crate::{
    Reuse, RoomFailure, RoomOrder, Verified,
    scheduler::{Event, Ticket},
    step_loop::{Inbox, Message},
};

pub struct Transfer {
    pub order: RoomOrder,
    pub report: RoomReport,
}

/// Tells the scheduler how a room went. Keep it until nobody can write the room's blocks: they
/// count against the peer's budget until it is dropped.
pub struct RoomReport {
    pub(crate) ticket: Ticket,
    pub(crate) inbox: Inbox,
    pub(crate) withdrawal: oneshot::Receiver<()>,
}

impl RoomReport {
    /// Returns once the request no longer wants the room.
    pub async fn withdrawn(&mut self) {
        let _ = (&mut self.withdrawal).await;
    }

    /// `reuse` is of the peer's own cache.
    pub fn filled(&self, pages: Verified, reuse: Reuse) {
        self.tell(Event::RoomFilled { ticket: self.ticket, pages: pages.into(), reuse });
    }

    pub fn failed(&self, failure: RoomFailure) {
        self.tell(Event::RoomFailed(self.ticket, failure));
    }

    fn tell(&self, event: Event) {
        let _ = self.inbox.send(Message::Event(event));
    }
}

impl Drop for RoomReport {
    fn drop(&mut self) {
        self.tell(Event::RoomClosed(self.ticket));
    }
}
