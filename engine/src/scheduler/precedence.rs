//! Lets a queued request take the blocks of one that it outranks, and keeps the outranked from
//! starving.

use std::{cmp::Ordering, time::Instant};

use super::{Deadline, Phase, Request, RequestId, Scheduler, fairness::holdings};
use crate::Claim;

impl Claim {
    /// Priorities count within a key, and classes between keys.
    fn outranks(&self, other: &Self) -> bool {
        self.class < other.class || self.key == other.key && self.priority < other.priority
    }
}

impl Scheduler {
    /// Who is to give its blocks to the queued request `id`: one that it outranks, or one of a key
    /// that has had more tokens and would still hold more for its weight. No key loses its last.
    pub(super) fn outranked_by(&self, id: RequestId) -> Option<RequestId> {
        let own = &self.requests[&id].claim;
        let held = holdings(&self.requests);
        let yields = |other: &Claim| match own.class.cmp(&other.class) {
            Ordering::Equal if own.key != other.key => {
                held(own, 1) < held(other, 0)
                    && held(other, 0) > other.cost(1)
                    && self.fairness.served(own) <= self.fairness.served(other)
            }
            _ => own.outranks(other),
        };
        let can_make_way = self.can_make_way_for(id);
        let can_preempt = |request: &Request| {
            !request.was_preempted
                && !matches!(
                    request.phase,
                    Phase::Queued(_) | Phase::LoadingPrefix(_) | Phase::Ending(_)
                )
                && can_make_way(request)
        };
        let others =
            self.requests.iter().filter(|(_, other)| yields(&other.claim) && can_preempt(other));
        // One that awaits a room would keep its blocks until the peer had let go of them.
        let worst = others.max_by_key(|&(id, Request { claim, phase, .. })| {
            (claim.class, held(claim, 0), claim.priority, phase.table().is_some(), id)
        });
        worst.map(|(&id, _)| id)
    }

    /// The pages that the rooms of preempted prompts hold, until those prompts are finished.
    pub(super) fn pinned_pages(&self) -> usize {
        self.preempted_prompts().map(Request::pages_in_room).sum()
    }

    /// Tells whether the queued `id` and every preempted prompt would fit beside the pinned pages,
    /// if a running request joined those. Otherwise they could wait for ever for pages that only
    /// their own end frees.
    fn can_make_way_for(&self, id: RequestId) -> impl Fn(&Request) -> bool {
        let pinned = self.pinned_pages();
        let preempted = self.preempted_prompts().map(|own| self.pages_of(own));
        let largest = preempted.fold(self.pages_of(&self.requests[&id]), usize::max);
        move |running| {
            let needed = largest.max(self.pages_of(running)) + pinned + running.pages_in_room();
            running.pages_in_room() == 0 || needed <= self.policy.capacity.pages
        }
    }

    /// The youngest of those that are to give their blocks to any queued request.
    pub(super) fn yielding_to(&self, id: RequestId) -> Option<RequestId> {
        let can_make_way = self.can_make_way_for(id);
        self.yielding.iter().copied().rfind(|own| self.requests.get(own).is_none_or(&can_make_way))
    }

    fn preempted_prompts(&self) -> impl Iterator<Item = &Request> {
        self.requests.values().filter(|own| own.phase.table().is_none() && own.pages_in_room() > 0)
    }

    /// Now and then the oldest outranked request that has no token yet goes before all others.
    pub(super) fn promote(&mut self, now: Instant) {
        let deadlines = &self.policy.deadlines;
        let is_late = |since| deadlines.has_passed(Deadline::Promotion, since, now);
        if !is_late(*self.promoted_at.get_or_insert(now)) {
            return;
        }
        self.promoted_at = Some(now);
        let all = || self.requests.iter().filter(|(id, _)| !id.is_background());
        let waiting =
            || all().filter(|(_, own)| matches!(own.phase, Phase::Queued(_) | Phase::Prefill(_)));
        if waiting().any(|(_, own)| own.claim.class == i32::MIN) {
            return;
        }
        let is_starved = |own: &Request| {
            is_late(own.queued_since) && all().any(|(_, other)| other.claim.outranks(&own.claim))
        };
        let starved = waiting().find(|(_, own)| is_starved(own)).map(|(&id, _)| id);
        if let Some(Request { claim, .. }) = starved.and_then(|id| self.requests.get_mut(&id)) {
            [claim.class, claim.priority] = [i32::MIN; 2];
        }
    }
}
