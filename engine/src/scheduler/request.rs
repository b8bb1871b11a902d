//! One request, from its arrival to its end.
//!
//! ```text
//!             ┌──────────────────────────────────┐
//! Queued ──> LoadingPrefix ──> AwaitingTransfer ──> Prefill <──> Decode ──> Ending
//!   ^             │                  │                 └─> Paused <─┘
//!   └─────────────┴──────────────────┴── a failed load or room, or a preemption
//! ```

use std::{collections::VecDeque, mem, sync::Arc, time::Instant};

use tracing::Span;

use super::{Ticket, admission::Blocked, fetch::Fetches, reply::Reply, scorer::Scorer};
use crate::{
    Claim, Origin,
    cache::{AllocationRequest, BlockTable},
};

pub struct Request {
    /// The client's id for it. The choices of one completion share theirs.
    pub(super) name: Arc<str>,
    pub(super) claim: Claim,
    pub(super) span: Span,
    /// The prompt, and the reply so far.
    pub(super) tokens: Vec<u32>,
    /// What it asks of the cache whenever it is queued.
    pub(super) need: AllocationRequest,
    pub(super) goal: Goal,
    pub(super) phase: Phase,
    pub(super) phase_since: Instant,
    /// When it last began to wait for blocks. A failed load does not reset it.
    pub(super) queued_since: Instant,
    /// Until it is settled where its prompt is computed.
    pub(super) remote: Option<RemotePrefill>,
    /// How many allocations it has had, and how many of their prefixes failed to load.
    pub(super) attempts: u32,
    pub(super) failed_loads: u32,
    /// Of its first allocation, until a reply's first token takes it.
    pub(super) origin: Option<Box<Origin>>,
    pub(super) has_run: bool,
    /// Whether its prompt is computed here only because its peers have too many.
    pub(super) has_overflowed: bool,
    /// Since it last had blocks.
    pub(super) has_preempted_others: bool,
    /// Since its last step. Pausing it again before another could go round for ever.
    pub(super) was_preempted: bool,
    /// How many more results its reader is known to have space for.
    pub(super) reader_space: usize,
    pub(super) steps_in_flight: usize,
    /// When the last step that had it was planned.
    pub(super) last_step: Option<Instant>,
    /// Which draw of the step in flight gives its next token.
    pub(super) pending_draw: Option<usize>,
    pub(super) fetches: Fetches,
}

pub enum Goal {
    Reply(Box<Reply>),
    /// A prompt's pages, for a peer. It has the first `sent` of them.
    Pages {
        sent: usize,
        /// The CRCs of the pages that the peer had from the start.
        peer_checksums: Vec<u32>,
    },
    Scores(Box<Scorer>),
}

pub enum Phase {
    /// It holds no block. If it has asked for some in vain, this says why.
    Queued(Option<Blocked>),
    LoadingPrefix(Ticket),
    AwaitingTransfer(Ticket),
    /// It has known tokens to compute, which share the step's chunk.
    Prefill(BlockTable),
    /// It feeds one token in each step.
    Decode(BlockTable),
    /// Its reader has fallen behind.
    Paused(BlockTable),
    /// It is over, and holds its blocks until the step that still writes them has ended.
    Ending(BlockTable),
}

/// The peers that may compute a reply's prompt.
pub struct RemotePrefill {
    /// Those that have not been tried, the best first.
    pub(super) peers: VecDeque<Arc<str>>,
    pub(super) cache_salt: String,
    pub(super) has_failed: bool,
    /// Since when the budget has had no space for it.
    pub(super) refused_since: Option<Instant>,
}

impl RemotePrefill {
    /// Each try may take a room's deadline.
    const MOST_TRIES: usize = 2;

    pub fn new(peers: &[String], cache_salt: String) -> Self {
        let peers = peers.iter().take(Self::MOST_TRIES).map(|peer| peer[..].into()).collect();
        Self { peers, cache_salt, has_failed: false, refused_since: None }
    }

    pub(super) fn give_up_peer(&mut self) {
        self.peers.pop_front();
        self.has_failed = true;
        self.refused_since = None;
    }
}

impl Request {
    /// `need` has the keys of the tokens that may come from the cache.
    pub fn new(
        name: &str,
        tokens: Vec<u32>,
        need: AllocationRequest,
        goal: Goal,
        remote: Option<RemotePrefill>,
        reader_space: usize,
        now: Instant,
    ) -> Self {
        Self {
            name: name.into(),
            claim: Claim::default(),
            span: tracing::debug_span!("request", request_id = name),
            need: AllocationRequest { tokens: tokens.len(), ..need },
            tokens,
            goal,
            phase: Phase::Queued(None),
            phase_since: now,
            queued_since: now,
            remote,
            attempts: 0,
            failed_loads: 0,
            origin: Some(Box::default()),
            has_run: false,
            has_overflowed: false,
            has_preempted_others: false,
            was_preempted: false,
            reader_space,
            steps_in_flight: 0,
            last_step: None,
            pending_draw: None,
            fetches: Fetches::default(),
        }
    }

    pub fn claimed(self, claim: Claim) -> Self {
        Self { claim, ..self }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn need(&self) -> &AllocationRequest {
        &self.need
    }

    /// The tokens before the first whose logits it needs. Only they may come from a cache.
    pub(super) fn history(&self) -> &[u32] {
        &self.tokens[..match &self.goal {
            Goal::Reply(_) => self.tokens.len() - 1,
            Goal::Pages { .. } => self.tokens.len(),
            Goal::Scores(scorer) => scorer.first_row(),
        }]
    }

    /// Changes the record of where its prompt came from, unless it is being computed again.
    pub(super) fn note(&mut self, change: impl FnOnce(&mut Origin)) {
        if let Some(origin) = self.origin.as_mut().filter(|_| !self.has_run) {
            change(origin);
        }
    }

    pub(super) fn holds_blocks(&self) -> bool {
        !matches!(self.phase, Phase::Queued(_))
    }

    /// The pages that it has given to a room, which holds them until it has had the rest.
    pub(super) fn pages_in_room(&self) -> usize {
        match &self.goal {
            Goal::Pages { sent, peer_checksums } if self.has_run => {
                sent.saturating_sub(peer_checksums.len())
            }
            _ => 0,
        }
    }

    pub(super) fn is_ready_for_blocks(&self) -> bool {
        !self.holds_blocks() && self.credit() > 0
    }

    /// How many more results its reader can take, beyond those of the steps in flight and an error.
    pub(super) fn credit(&self) -> usize {
        self.reader_space.saturating_sub(self.steps_in_flight + 1)
    }

    /// How many tokens it could feed in the next step, one that is still being drawn included.
    pub(super) fn feedable(&self) -> usize {
        let (Phase::Prefill(table) | Phase::Decode(table)) = &self.phase else { return 0 };
        let length = self.tokens.len() + usize::from(self.pending_draw.is_some());
        match &self.goal {
            Goal::Reply(reply) if length >= reply.most_tokens => 0,
            _ => length - table.scheduled(),
        }
    }

    /// Logs that it is settled where a reply's prompt comes from.
    pub(super) fn log_start(&self, from_room: bool) {
        if let Goal::Reply(reply) = &self.goal {
            let request_id = &*self.name;
            let prompt_tokens = reply.prompt_tokens;
            let continued_after = self.tokens.len() - prompt_tokens;
            tracing::info!(request_id, prompt_tokens, continued_after, from_room, "generating");
        }
    }

    pub(super) fn enter(&mut self, phase: Phase, now: Instant) {
        tracing::trace!(parent: &self.span, phase = phase.name());
        self.phase_since = now;
        self.phase = phase;
    }

    /// Moves a running request to whichever of prefill, decode and paused it is now in.
    pub(super) fn settle(&mut self, now: Instant) {
        let Some(table) = self.phase.table() else { return };
        let is_decoding =
            matches!(self.goal, Goal::Reply(_)) && self.tokens.len() <= table.scheduled() + 1;
        let next = match (&self.phase, self.credit(), is_decoding) {
            (Phase::Ending(_), ..) | (Phase::Paused(_), 0, _) => return,
            (_, 0, _) => Phase::Paused,
            (Phase::Decode(_), _, true) | (Phase::Prefill(_), _, false) => return,
            (_, _, true) => Phase::Decode,
            (_, _, false) => Phase::Prefill,
        };
        if let Some(table) = self.take_table() {
            self.enter(next(table), now);
        }
    }

    /// Leaves it queued.
    pub(super) fn take_table(&mut self) -> Option<BlockTable> {
        self.phase.table()?;
        match mem::replace(&mut self.phase, Phase::Queued(None)) {
            Phase::Prefill(table)
            | Phase::Decode(table)
            | Phase::Paused(table)
            | Phase::Ending(table) => Some(table),
            _ => None,
        }
    }

    /// Makes [`Self::need`] cover the reply so far, whose sealed pages may still be cached.
    pub(super) fn extend_need(&mut self, page_tokens: usize) {
        let AllocationRequest { root, keys, .. } = &self.need;
        let last = keys.last().unwrap_or(root);
        let more = last.chain(&self.history()[keys.len() * page_tokens..], page_tokens);
        self.need.keys = [&keys[..], &more].concat().into();
        self.need.tokens = self.tokens.len();
    }
}

impl Phase {
    pub(super) fn table(&self) -> Option<&BlockTable> {
        match self {
            Self::Prefill(own) | Self::Decode(own) | Self::Paused(own) | Self::Ending(own) => {
                Some(own)
            }
            Self::Queued(_) | Self::LoadingPrefix(_) | Self::AwaitingTransfer(_) => None,
        }
    }

    pub(super) fn table_mut(&mut self) -> Option<&mut BlockTable> {
        match self {
            Self::Prefill(own) | Self::Decode(own) | Self::Paused(own) | Self::Ending(own) => {
                Some(own)
            }
            Self::Queued(_) | Self::LoadingPrefix(_) | Self::AwaitingTransfer(_) => None,
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Queued(_) => "queued",
            Self::LoadingPrefix(_) => "loading its prefix",
            Self::AwaitingTransfer(_) => "awaiting its room",
            Self::Prefill(_) => "prefill",
            Self::Decode(_) => "decode",
            Self::Paused(_) => "paused",
            Self::Ending(_) => "ending",
        }
    }
}
