//! The one budget for all that peers can pin: pages, state slots and snapshots.
//!
//! A room's blocks are its peer's until the peer has filled or drained it, and no deadline can
//! take them back. So a room opens only if the worker could go on should it never end.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use super::{Deadline, Policy, Ticket};
use crate::cache::Blocks;

#[derive(Default)]
pub struct Budget(BTreeMap<Ticket, Room>);

struct Room {
    peer: Arc<str>,
    blocks: Blocks,
    state: RoomState,
}

enum RoomState {
    Open,
    /// Abandoned at that time. The peer has yet to confirm that it writes no more.
    Draining(Instant),
    /// Abandoned since its peer fell silent.
    Silent,
}

/// Whether a room may open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Fits,
    /// It will fit once other rooms have ended.
    Later,
    /// It is larger than all that peers together may pin.
    TooLarge,
    /// The peer holds an abandoned room and does not answer.
    Shunned,
}

impl Budget {
    pub fn judge(&self, peer: &str, wanted: Blocks, policy: &Policy, now: Instant) -> Verdict {
        let of_peer = || self.0.values().filter(|room| *room.peer == *peer);
        let of_all = self.0.values().map(|room| room.blocks);
        let charge = |blocks| policy.charge_to_peer(blocks);
        let charges = of_peer().map(|room| charge(room.blocks));
        if !wanted.fits_in(policy.all_rooms) {
            Verdict::TooLarge
        } else if of_peer().any(|room| room.is_stuck(policy, now)) {
            Verdict::Shunned
        } else if of_all.chain([wanted]).sum::<Blocks>().fits_in(policy.all_rooms)
            && charges.chain([charge(wanted)]).sum::<Blocks>().fits_in(policy.one_peer)
        {
            Verdict::Fits
        } else {
            Verdict::Later
        }
    }

    pub fn open(&mut self, ticket: Ticket, peer: Arc<str>, blocks: Blocks) {
        self.0.insert(ticket, Room { peer, blocks, state: RoomState::Open });
    }

    pub fn rooms(&self) -> usize {
        self.0.len()
    }

    pub fn peer_of(&self, ticket: Ticket) -> Option<Arc<str>> {
        self.0.get(&ticket).map(|room| room.peer.clone())
    }

    pub fn abandon(&mut self, ticket: Ticket, now: Instant) {
        if let Some(room @ Room { state: RoomState::Open, .. }) = self.0.get_mut(&ticket) {
            room.state = RoomState::Draining(now);
        }
    }

    pub fn note_silence(&mut self, ticket: Ticket) {
        if let Some(room) = self.0.get_mut(&ticket) {
            room.state = RoomState::Silent;
        }
    }

    pub fn close(&mut self, ticket: Ticket) {
        self.0.remove(&ticket);
    }

    /// Whether an abandoned room is about to give its blocks back.
    pub fn expects_blocks(&self, policy: &Policy, now: Instant) -> bool {
        let is_draining = |room: &&Room| matches!(room.state, RoomState::Draining(_));
        self.0.values().filter(is_draining).any(|room| !room.is_stuck(policy, now))
    }

    /// The blocks that may never come back.
    pub fn stuck(&self, policy: &Policy, now: Instant) -> Blocks {
        self.0.values().filter(|room| room.is_stuck(policy, now)).map(|room| room.blocks).sum()
    }
}

impl Room {
    fn is_stuck(&self, policy: &Policy, now: Instant) -> bool {
        match self.state {
            RoomState::Open => false,
            RoomState::Draining(since) => policy.deadlines.has_passed(Deadline::Drain, since, now),
            RoomState::Silent => true,
        }
    }
}
