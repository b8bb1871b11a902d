//! Owns each request from its arrival to its end, and decides what each step computes.
//!
//! It touches no device, waits for nothing and reads no clock. What happens comes in through
//! [`Scheduler::handle`] and [`Scheduler::commit`], with the time. Work goes out through
//! [`Scheduler::plan`] and [`Scheduler::poll_action`].
//!
//! A reply takes pages as it grows. When there are none, the last in line gives up its own and
//! computes them again later, to the same bits.

mod admission;
mod budget;
mod commit;
mod deadline;
mod fairness;
mod fetch;
mod group;
mod knee;
mod messages;
mod plan;
mod policy;
mod precedence;
mod reply;
mod request;
mod scorer;
mod speculation;
mod step;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use self::{budget::Budget, fairness::Fairness, speculation::Speculator, step::InFlight};
pub use self::{
    deadline::{Deadline, Deadlines},
    group::SchedulerGroup,
    messages::{Action, Event, RequestId, RoomFailure, RoomOrder, Ticket, Update},
    policy::Policy,
    reply::Reply,
    request::{Goal, Phase, RemotePrefill, Request},
    scorer::Scorer,
    speculation::NgramIndex,
};
use crate::{
    Origin, RequestError, Reuse,
    cache::{BlockTable, KvCache, Reserved, Verified},
};

pub struct Scheduler {
    /// Its place in its [`SchedulerGroup`].
    rank: usize,
    cache: KvCache,
    policy: Policy,
    requests: BTreeMap<RequestId, Request>,
    budget: Budget,
    /// When each load from the lower tiers began. One may outlive its request.
    tier_loads: BTreeMap<Ticket, Instant>,
    /// The background requests and those with stalled readers, which are to give their blocks to
    /// a queued one. The youngest is last.
    yielding: Vec<RequestId>,
    /// An outranked request that is to give up its blocks, and so must be in no further step.
    preempting: Option<RequestId>,
    fairness: Fairness,
    promoted_at: Option<Instant>,
    in_flight: VecDeque<InFlight>,
    speculator: Speculator,
    /// What each prompt in a room adds to the least time between steps, while a peer wants the cores.
    gap_per_prompt: Duration,
    is_resting: bool,
    /// When the last step was planned.
    planned_at: Option<Instant>,
    actions: VecDeque<Action>,
    /// Kept only for its allocation.
    updates: Vec<Update>,
}

/// How much work a scheduler has, apart from the prompts that peers are computing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// The requests that have no blocks, or whose prefixes are loading.
    pub waiting: usize,
    pub running: usize,
    /// The tokens that are still to be computed here, if nothing that waits is cached.
    pub queued_tokens: usize,
}

impl Load {
    pub fn requests(&self) -> usize {
        self.waiting + self.running
    }
}

impl Scheduler {
    pub fn new(rank: usize, cache: KvCache, policy: Policy) -> Self {
        Self {
            rank,
            cache,
            policy,
            requests: BTreeMap::new(),
            budget: Budget::default(),
            tier_loads: BTreeMap::new(),
            yielding: Vec::new(),
            preempting: None,
            fairness: Fairness::default(),
            promoted_at: None,
            in_flight: VecDeque::new(),
            speculator: Speculator::default(),
            gap_per_prompt: Duration::ZERO,
            is_resting: false,
            planned_at: None,
            actions: VecDeque::new(),
            updates: Vec::new(),
        }
    }

    pub fn load(&self) -> Load {
        let mut load = Load::default();
        for Request { phase, tokens, .. } in self.requests.values() {
            match phase {
                Phase::Queued(_) | Phase::LoadingPrefix(_) => {
                    load.waiting += 1;
                    load.queued_tokens += tokens.len();
                }
                Phase::Prefill(table) | Phase::Decode(table) | Phase::Paused(table) => {
                    load.running += 1;
                    load.queued_tokens += tokens.len() - table.computed();
                }
                Phase::AwaitingTransfer(_) | Phase::Ending(_) => {}
            }
        }
        load
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn handle(&mut self, event: Event, now: Instant) {
        match event {
            Event::Arrived(id, request) => drop(self.requests.insert(id, *request)),
            Event::Cancelled(id) => self.end(id, now),
            Event::Read(id, results) => {
                if let Some(request) = self.requests.get_mut(&id) {
                    request.reader_space += results;
                    request.settle(now);
                }
            }
            Event::RowsFetched(id) => {
                self.requests.entry(id).and_modify(|request| request.fetches.finish());
            }
            Event::PrefixLoaded(ticket, pages) => {
                self.prefix_loaded(ticket, pages.map(|pages| *pages), now);
            }
            Event::RoomFilled { ticket, pages, reuse } => {
                self.room_filled(ticket, *pages, reuse, now)
            }
            Event::RoomFailed(ticket, RoomFailure::Dispute(page)) => {
                let peer = self.budget.peer_of(ticket).unwrap_or_default();
                if self.waiting_for(ticket).is_some() {
                    let failure = Update::Failed(RequestError::Disputed { peer, page });
                    self.send(ticket.request, [failure], now);
                }
            }
            Event::RoomFailed(ticket, failure) => {
                if failure == RoomFailure::Silence {
                    self.budget.note_silence(ticket);
                }
                self.room_failed(ticket, now);
            }
            Event::RoomClosed(ticket) => {
                self.room_failed(ticket, now);
                self.budget.close(ticket);
            }
            Event::Purge => {
                for id in Vec::from_iter(self.requests.keys().copied()) {
                    self.send(id, [Update::Failed(RequestError::Purged)], now);
                }
            }
        }
    }

    /// The request of `ticket`, if that is still the allocation which it is waiting for.
    fn waiting_for(&mut self, ticket: Ticket) -> Option<&mut Request> {
        self.requests.get_mut(&ticket.request).filter(|request| {
            matches!(request.phase, Phase::LoadingPrefix(own) | Phase::AwaitingTransfer(own) if own == ticket)
        })
    }

    fn prefix_loaded(&mut self, ticket: Ticket, pages: Option<Reserved>, now: Instant) {
        self.tier_loads.remove(&ticket);
        let peer = self.budget.peer_of(ticket);
        let Some(request) = self.waiting_for(ticket) else { return self.budget.close(ticket) };
        match (pages, peer.zip(request.remote.as_ref())) {
            (None, _) => {
                request.failed_loads += 1;
                request.enter(Phase::Queued(None), now);
                self.budget.close(ticket);
            }
            (Some(pages), Some((peer, remote))) => {
                let order = RoomOrder {
                    peer,
                    request_id: request.name.clone(),
                    claim: request.claim.clone(),
                    tokens: request.history().into(),
                    cache_salt: remote.cache_salt.clone(),
                    pages,
                };
                request.enter(Phase::AwaitingTransfer(ticket), now);
                self.actions.push_back(Action::OpenRoom(ticket, Box::new(order)));
            }
            (Some(pages), None) => {
                request.note(|origin| origin.reuse = pages.reuse);
                self.run(ticket.request, pages.into(), now);
            }
        }
    }

    fn room_filled(&mut self, ticket: Ticket, pages: Verified, reuse: Reuse, now: Instant) {
        let peer = self.budget.peer_of(ticket);
        let skipped_tokens = pages.skipped_tokens();
        self.budget.close(ticket);
        // This caches the pages, even if nobody waits for them any more.
        let table = BlockTable::from(pages);
        if let Some(request) = self.waiting_for(ticket) {
            request.remote = None;
            request.log_start(true);
            request.note(|origin| *origin = Origin { reuse, peer, skipped_tokens, ..*origin });
            self.run(ticket.request, table, now);
        }
    }

    fn room_failed(&mut self, ticket: Ticket, now: Instant) {
        self.budget.abandon(ticket, now);
        if let Some(request) = self.waiting_for(ticket) {
            if let Some(remote) = &mut request.remote {
                remote.give_up_peer();
            }
            request.queued_since = now;
            request.enter(Phase::Queued(None), now);
        }
    }

    fn run(&mut self, id: RequestId, table: BlockTable, now: Instant) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        request.has_run = true;
        if self.policy.fetches_rows {
            request.fetches.restart();
        }
        request.enter(Phase::Prefill(table), now);
        request.settle(now);
        let cached = request.next_chunk(None);
        self.send(id, cached, now);
    }

    /// A request ends with its last result, and gives up its blocks before its reader learns that.
    fn send(&mut self, id: RequestId, updates: impl IntoIterator<Item = Update>, now: Instant) {
        for update in updates {
            if update.is_last() {
                self.end(id, now);
            } else if let Some(request) = self.requests.get_mut(&id) {
                request.reader_space -= 1;
                request.settle(now);
            }
            self.actions.push_back(Action::Send(id, update));
        }
    }

    fn end(&mut self, id: RequestId, now: Instant) {
        let table = self.take_blocks(id, now);
        match (self.requests.get_mut(&id), table) {
            (Some(request), Some(table)) if request.steps_in_flight > 0 => {
                request.enter(Phase::Ending(table), now);
            }
            _ => drop(self.requests.remove(&id)),
        }
    }

    /// Queues a request again, which must be in no step. Its sealed pages stay cached until they
    /// are evicted.
    fn preempt(&mut self, id: RequestId, now: Instant) {
        metrics::counter!("baton_preemptions_total").increment(1);
        self.take_blocks(id, now);
        self.yielding.retain(|&stalled| stalled != id);
        if let Some(request) = self.requests.get_mut(&id) {
            request.extend_need(self.cache.layout().page_tokens());
            request.queued_since = now;
            request.enter(Phase::Queued(None), now);
        }
    }

    /// Loads that queue behind a hung disk would otherwise keep their blocks for good.
    fn withdraw_load(&mut self, ticket: Ticket) {
        self.budget.close(ticket);
        self.actions.push_back(Action::WithdrawLoad(ticket));
    }

    /// Withdraws a request's load or room, or gives its block table.
    fn take_blocks(&mut self, id: RequestId, now: Instant) -> Option<BlockTable> {
        match self.requests.get(&id)?.phase {
            Phase::LoadingPrefix(ticket) if self.tier_loads.contains_key(&ticket) => {
                self.withdraw_load(ticket);
            }
            Phase::AwaitingTransfer(ticket) => {
                self.budget.abandon(ticket, now);
                self.actions.push_back(Action::WithdrawRoom(ticket));
            }
            _ => {}
        }
        let mut table = self.requests.get_mut(&id)?.take_table()?;
        table.publish_last_snapshot();
        Some(table)
    }

    fn enforce_deadlines(&mut self, now: Instant) {
        let deadlines = &self.policy.deadlines;
        let has_passed = |deadline, since| deadlines.has_passed(deadline, since, now);
        let mut failures = Vec::new();
        let mut late_loads = Vec::new();
        self.yielding.clear();
        for (&id, request) in &mut self.requests {
            let since = request.phase_since;
            match request.phase {
                Phase::Prefill(_) if id.is_background() && request.steps_in_flight == 0 => {
                    self.yielding.push(id);
                }
                Phase::Prefill(_) | Phase::Decode(_) | Phase::Ending(_) => {}
                Phase::AwaitingTransfer(_) => {}
                Phase::Paused(_) | Phase::Queued(_) if request.credit() == 0 => {
                    if has_passed(Deadline::Unread, since) {
                        let error = RequestError::Unread(deadlines.duration(Deadline::Unread));
                        failures.push((id, error));
                    } else if has_passed(Deadline::Yield, since)
                        && request.holds_blocks()
                        && request.steps_in_flight == 0
                    {
                        self.yielding.push(id);
                    }
                }
                Phase::Paused(_) => {}
                Phase::LoadingPrefix(ticket)
                    if self.tier_loads.contains_key(&ticket)
                        && has_passed(Deadline::PrefixLoad, since) =>
                {
                    request.failed_loads += 1;
                    request.enter(Phase::Queued(None), now);
                    late_loads.push(ticket);
                }
                Phase::Queued(_) | Phase::LoadingPrefix(_) => {
                    if has_passed(Deadline::Queue, request.queued_since) {
                        let error = RequestError::QueueTimeout(deadlines.duration(Deadline::Queue));
                        failures.push((id, error));
                    }
                }
            }
        }
        for ticket in late_loads {
            self.withdraw_load(ticket);
        }
        for (id, error) in failures {
            self.send(id, [Update::Failed(error)], now);
        }
    }
}
