//! Gives queued requests their blocks, and settles whether a peer computes their prompts.
//!
//! Requests are tried in their keys' fair order, and one that does not fit lets others pass. Once it has waited
//! for [`Deadline::Overtaking`], the younger ones together may hold only what it will not need, so
//! it runs when the older ones have ended.

use std::{sync::Arc, time::Instant};

use super::{Action, Deadline, Phase, Request, RequestId, Scheduler, Ticket, budget::Verdict};
use crate::cache::{AllocationRequest, Blocks, Lookup, Purpose, Wait};

/// A request whose prefix has failed to load this often computes all of it.
const MOST_FAILED_LOADS: u32 = 3;
const OVER_BUDGET: &str = "over_budget";

/// Where a request's prompt is to be computed.
enum PrefillSite {
    /// With the reason, if a peer might have done it.
    Here(Option<&'static str>),
    Room {
        peer: Arc<str>,
        need: AllocationRequest,
        blocks: Blocks,
    },
}

/// Why a request stays queued.
#[derive(Clone, Copy, PartialEq)]
enum Obstacle {
    /// The budget cannot take its room yet.
    Budget,
    Cache(Wait),
    /// It is taking the blocks of those that it outranks. Nobody may pass it, or they would be back.
    Preempting,
}

/// A request's last try for blocks, with how things stood then.
#[derive(Clone, Copy)]
pub struct Blocked {
    by: Obstacle,
    at: Instant,
    available: Blocks,
    rooms: usize,
}

impl Scheduler {
    pub(super) fn admit(&mut self, now: Instant) {
        let mut queued = Vec::from_iter(self.queued().map(|(id, _)| id));
        self.fairness.line_up(&mut queued, &self.requests);
        // The pages that younger requests may still take, once an older one has waited too long.
        let mut surplus = None;
        for id in queued {
            let Some(pages) = self.requests.get(&id).map(|own| self.pages_of(own)) else {
                continue;
            };
            if surplus.is_some_and(|surplus| pages >= surplus) || self.has_its_share(id) {
                continue;
            }
            match self.admit_or_evict(id, now) {
                Ok(()) => surplus = surplus.map(|surplus: usize| surplus - pages - 1),
                Err(Obstacle::Budget | Obstacle::Cache(Wait::Sibling)) => {}
                Err(Obstacle::Cache(Wait::Slot) | Obstacle::Preempting) => return,
                Err(Obstacle::Cache(wait)) => {
                    surplus = surplus.or_else(|| self.surplus_beside(id, wait, now));
                }
            }
        }
    }

    pub(super) fn queued(&self) -> impl Iterator<Item = (RequestId, &Request)> {
        self.requests
            .iter()
            .filter(|(_, request)| request.is_ready_for_blocks())
            .map(|(&id, request)| (id, request))
    }

    pub(super) fn pages_of(&self, request: &Request) -> usize {
        self.cache.layout().pages_for(request.tokens.len())
    }

    /// Whether it is a further choice of a running request, and the free slots are kept for others.
    /// A choice whose reader has stalled does not count, since any request may take its slot.
    fn has_its_share(&self, id: RequestId) -> bool {
        let Request { name, claim, .. } = &self.requests[&id];
        let is_running_sibling = |(id, other): (&RequestId, &Request)| {
            other.holds_blocks()
                && (&other.name, &other.claim.key) == (name, &claim.key)
                && !self.yielding.contains(id)
        };
        !name.is_empty()
            && self.cache.available().slots <= self.policy.slots_kept_for_others()
            && self.requests.iter().any(is_running_sibling)
    }

    /// The pages that would be left beside the request `id`, if all others had ended. `None` if a
    /// peer or a preempted prompt's room pins so much that it cannot fit.
    fn pages_left_beside(&self, id: RequestId, now: Instant) -> Option<usize> {
        let usable = self.policy.capacity.pages - self.budget.stuck(&self.policy, now).pages;
        usable.checked_sub(self.pinned_pages() + self.pages_of(&self.requests[&id]))
    }

    /// The pages that requests younger than the blocked `id` may take, if they are now limited.
    fn surplus_beside(&self, id: RequestId, wait: Wait, now: Instant) -> Option<usize> {
        let since = self.requests[&id].queued_since;
        if !self.policy.deadlines.has_passed(Deadline::Overtaking, since, now) {
            return None;
        }
        let left = self.pages_left_beside(id, now)?;
        let younger = self.requests.range(id..).filter(|(_, request)| request.holds_blocks());
        let held: usize = younger.map(|(_, request)| self.pages_of(request) + 1).sum();
        Some(if wait == Wait::Snapshot { 0 } else { left.saturating_sub(held) })
    }

    /// Those that are to yield give up their blocks, and then those that it outranks, until this
    /// request has its own.
    fn admit_or_evict(&mut self, id: RequestId, now: Instant) -> Result<(), Obstacle> {
        loop {
            let outcome = self.try_admit(id, now);
            let has_preempted_others =
                self.requests.get(&id).is_some_and(|own| own.has_preempted_others);
            let refusal =
                outcome.map_err(|by| if has_preempted_others { Obstacle::Preempting } else { by });
            let lacks_blocks =
                matches!(outcome, Err(Obstacle::Cache(wait)) if wait != Wait::Sibling);
            if !lacks_blocks || id.is_background() || self.pages_left_beside(id, now).is_none() {
                return if lacks_blocks { outcome } else { refusal };
            }
            if let Some(stalled) = self.yielding_to(id) {
                self.preempt(stalled, now);
                continue;
            }
            let Some(outranked) = self.outranked_by(id) else { return refusal };
            if self.budget.expects_blocks(&self.policy, now) {
                return Err(Obstacle::Preempting);
            }
            if self.requests[&outranked].steps_in_flight > 0 {
                self.preempting = Some(outranked);
                return Err(Obstacle::Preempting);
            }
            self.preempt(outranked, now);
            self.requests.entry(outranked).and_modify(|request| request.was_preempted = true);
            self.requests.entry(id).and_modify(|request| request.has_preempted_others = true);
        }
    }

    /// A blocked request is not tried at every step, since looking up a long prefix takes a while.
    fn try_admit(&mut self, id: RequestId, now: Instant) -> Result<(), Obstacle> {
        let available = self.cache.available();
        let rooms = self.budget.rooms();
        if available.slots == 0 {
            return Err(Obstacle::Cache(Wait::Slot));
        }
        if let Phase::Queued(Some(blocked)) = self.requests[&id].phase
            && available.fits_in(blocked.available)
            && rooms >= blocked.rooms
            && !self.policy.deadlines.has_passed(Deadline::Retry, blocked.at, now)
        {
            return Err(blocked.by);
        }
        self.allocate(id, now).inspect_err(|&by| {
            // A sibling's pages are wanted as soon as they are cached.
            let is_lasting = by != Obstacle::Cache(Wait::Sibling);
            let blocked = is_lasting.then_some(Blocked { by, at: now, available, rooms });
            self.requests.entry(id).and_modify(|request| request.phase = Phase::Queued(blocked));
        })
    }

    fn allocate(&mut self, id: RequestId, now: Instant) -> Result<(), Obstacle> {
        let place = self.place(id, now).ok_or(Obstacle::Budget)?;
        let request = &self.requests[&id];
        let need = match &place {
            PrefillSite::Here(_) => &request.need,
            PrefillSite::Room { need, .. } => need,
        };
        // A page is kept for each that is running, so that a newcomer is not preempted at once.
        let spare_pages = self.requests.values().filter(|other| other.holds_blocks()).count();
        let prefix = self.cache.allocate(need, spare_pages, self.lookup(request, now));
        let prefix = prefix.map_err(Obstacle::Cache)?;

        let Some(request) = self.requests.get_mut(&id) else { return Ok(()) };
        if request.attempts == 0 {
            let queued = now.saturating_duration_since(request.queued_since);
            request.note(|origin| origin.queued = queued);
            metrics::histogram!("baton_queue_seconds").record(queued);
        }
        request.attempts += 1;
        request.has_preempted_others = false;
        let ticket = Ticket { request: id, attempt: request.attempts, rank: self.rank };
        request.enter(Phase::LoadingPrefix(ticket), now);
        match place {
            PrefillSite::Room { peer, blocks, .. } => self.budget.open(ticket, peer, blocks),
            PrefillSite::Here(None) => {}
            PrefillSite::Here(Some(reason)) => {
                metrics::counter!("baton_local_prefills_total", "reason" => reason).increment(1);
                request.remote = None;
                request.has_overflowed = reason == OVER_BUDGET;
                request.note(|origin| origin.local_reason = Some(reason));
                request.log_start(false);
            }
        }
        if prefix.is_cold() {
            self.prefix_loaded(ticket, prefix.load(), now);
        } else {
            self.tier_loads.extend(prefix.reads_tiers().then_some((ticket, now)));
            self.actions.push_back(Action::LoadPrefix(ticket, Box::new(prefix)));
        }
        Ok(())
    }

    /// How much of the cache a request looks at.
    fn lookup(&self, request: &Request, now: Instant) -> Lookup {
        let deadlines = &self.policy.deadlines;
        let is_late = |&since: &Instant| deadlines.has_passed(Deadline::PrefixLoad, since, now);
        // Resuming a prefix takes a second snapshot, and a stuck peer may have left only one.
        let lacks_snapshots = request.obstacle() == Some(Obstacle::Cache(Wait::Snapshot))
            && self.budget.stuck(&self.policy, now).snapshots > 0;
        if request.failed_loads >= MOST_FAILED_LOADS || lacks_snapshots {
            Lookup::Nothing
        } else if self.tier_loads.len() >= self.policy.most_tier_loads()
            || self.tier_loads.values().any(is_late)
        {
            Lookup::Device
        } else {
            Lookup::AllTiers
        }
    }

    /// `None` while the request should wait for the budget.
    fn place(&mut self, id: RequestId, now: Instant) -> Option<PrefillSite> {
        let Self { requests, cache, policy, budget, .. } = self;
        let key = &requests.get(&id)?.claim.key;
        let mut in_rooms = requests
            .values()
            .filter(|own| matches!(own.phase, Phase::AwaitingTransfer(_)))
            .peekable();
        let is_crowded_out = in_rooms.peek().is_some() && in_rooms.all(|own| own.claim.key != *key);
        let request = requests.get_mut(&id)?;
        let history = request.history().len();
        let Some(remote) = &mut request.remote else { return Some(PrefillSite::Here(None)) };
        let missing = history - cache.cached_tokens(&request.need);
        if missing < policy.local_prefill_below {
            return Some(PrefillSite::Here(Some("short_prompt")));
        }
        let need = AllocationRequest {
            tokens: history,
            purpose: Purpose::Receive,
            ..request.need.clone()
        };
        let blocks = Blocks {
            pages: cache.layout().pages_for(history - cache.cached_tokens(&need)),
            slots: 1,
            snapshots: usize::from(cache.layout().has_state() && !need.keys.is_empty()),
        };
        while let Some(peer) = remote.peers.front().cloned() {
            match budget.judge(&peer, blocks, policy, now) {
                Verdict::Fits => return Some(PrefillSite::Room { peer, need, blocks }),
                Verdict::Shunned => remote.give_up_peer(),
                Verdict::TooLarge => return Some(PrefillSite::Here(Some(OVER_BUDGET))),
                // Other keys have all the rooms, and one step here is sooner than their end.
                Verdict::Later if is_crowded_out && missing <= policy.chunk_tokens => {
                    return Some(PrefillSite::Here(Some(OVER_BUDGET)));
                }
                Verdict::Later => {
                    let deadline = match missing <= policy.chunk_tokens {
                        true => Deadline::ShortRoomBudget,
                        false => Deadline::RoomBudget,
                    };
                    let since = *remote.refused_since.get_or_insert(now);
                    let is_late = policy.deadlines.has_passed(deadline, since, now);
                    return is_late.then_some(PrefillSite::Here(Some(OVER_BUDGET)));
                }
            }
        }
        Some(PrefillSite::Here(Some(if remote.has_failed {
            "room_failed"
        } else {
            "no_prefill_worker"
        })))
    }
}

impl Request {
    fn obstacle(&self) -> Option<Obstacle> {
        if let Phase::Queued(blocked) = &self.phase { blocked.map(|own| own.by) } else { None }
    }
}
