//! What the scheduler is told, and what it asks for.

use std::sync::Arc;

use super::Request;
use crate::{
    Chunk, Claim, RequestError, Reuse, Scores, Token,
    cache::{PrefixMatch, Reserved, Verified},
};

/// Ids rise with the order of arrival, and those of background requests come after all others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub u64);

impl RequestId {
    const BACKGROUND: u64 = 1 << 63;

    pub fn new(arrival: u64, is_background: bool) -> Self {
        Self(if is_background { Self::BACKGROUND | arrival } else { arrival })
    }

    pub(super) fn is_background(self) -> bool {
        self.0 >= Self::BACKGROUND
    }
}

/// Names one allocation of a request's blocks, with the load of its prefix and its room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub(super) request: RequestId,
    pub(super) attempt: u32,
    /// The data-parallel rank whose blocks they are.
    pub(super) rank: usize,
}

pub enum Event {
    Arrived(RequestId, Box<Request>),
    Cancelled(RequestId),
    /// Its reader has taken so many more results.
    Read(RequestId, usize),
    RowsFetched(RequestId),
    /// Without pages if any of the prefix was damaged or had gone.
    PrefixLoaded(Ticket, Option<Box<Reserved>>),
    /// `reuse` is of the peer's own cache.
    RoomFilled {
        ticket: Ticket,
        pages: Box<Verified>,
        reuse: Reuse,
    },
    RoomFailed(Ticket, RoomFailure),
    /// Nobody can write the room's blocks any more. Every room ends with this.
    RoomClosed(Ticket),
    /// No page can be trusted, so every request ends, and may be continued anew.
    Purge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RoomFailure {
    /// The peer stopped answering. It gets no further room until this one has closed.
    Silence,
    /// The peer has that page of the cached prefix with another CRC.
    Dispute(usize),
    Other,
}

pub enum Action {
    Send(RequestId, Update),
    /// To be answered with [`Event::PrefixLoaded`].
    LoadPrefix(Ticket, Box<PrefixMatch>),
    /// Frees the blocks of a load from the lower tiers, unless it has begun. It is still answered.
    WithdrawLoad(Ticket),
    /// The host tables' rows of all `tokens` but the `earlier` ones. To be answered with
    /// [`Event::RowsFetched`].
    FetchRows {
        id: RequestId,
        tokens: Vec<u32>,
        earlier: usize,
    },
    OpenRoom(Ticket, Box<RoomOrder>),
    WithdrawRoom(Ticket),
}

/// A prompt that a peer is to compute into `pages`.
pub struct RoomOrder {
    pub peer: Arc<str>,
    pub request_id: Arc<str>,
    pub claim: Claim,
    pub tokens: Vec<u32>,
    pub cache_salt: String,
    pub pages: Reserved,
}

/// One result for a request's reader.
pub enum Update {
    Token(Token),
    Chunk(Chunk),
    Scores(Scores),
    Failed(RequestError),
}

impl Update {
    pub fn is_last(&self) -> bool {
        match self {
            Self::Token(token) => token.finish.is_some(),
            Self::Chunk(chunk) => chunk.is_last,
            Self::Scores(scores) => scores.is_last,
            Self::Failed(_) => true,
        }
    }
}
