//! Lets a queued request take the blocks of one that it outranks, and keeps the outranked from
//! starving.

use std::{cmp::Ordering, time::Instant};

use super::{Deadline, Phase, Request, RequestId, Scheduler, Update, fairness::holdings};
use crate::{Claim, RequestError};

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
        let can_preempt = |request: &Request| {
            !request.was_preempted
                && !matches!(
                    request.phase,
                    Phase::Queued(_) | Phase::LoadingPrefix(_) | Phase::Ending(_)
                )
        };
        let others =
            self.requests.iter().filter(|(_, other)| can_preempt(other) && yields(&other.claim));
        // One that awaits a room would keep its blocks until the peer had let go of them.
        let worst = others.max_by_key(|&(id, Request { claim, phase, .. })| {
            (claim.class, held(claim, 0), claim.priority, phase.table().is_some(), id)
        });
        worst.map(|(&id, _)| id)
    }

    /// A preempted prompt's room holds the pages that it was sent, and waits for the rest. If such
    /// pages leave too few for an overdue request, which may be that prompt, the youngest room ends.
    pub(super) fn break_deadlock(&mut self, now: Instant) {
        let pins = self.requests.iter().map(|(&id, own)| (id, own.pages_pinned_while_queued()));
        let pins = pins.filter(|&(_, pages)| pages > 0);
        let Some((youngest, _)) = pins.clone().next_back() else { return };
        let pinned: usize = pins.map(|(_, pages)| pages).sum();
        let is_shut_out = |own: &Request| {
            self.policy.deadlines.has_passed(Deadline::Overtaking, own.queued_since, now)
                && self.pages_of(own) + pinned > self.policy.capacity.pages
        };
        if self.queued().any(|(_, own)| is_shut_out(own)) {
            self.send(youngest, [Update::Failed(RequestError::Displaced)], now);
        }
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
