//! Shares a worker among keys by weight, counted in the tokens that it computes for each.
//!
//! This is start-time fair queueing. Each key has an account of its tokens over its weight, and the
//! lowest goes first. A key that wants for nothing is moved up to the lowest of those that wait, so
//! nobody saves up. Below, a *contest* is a time in which more than one key has requests.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Request, RequestId, knee::Knee};
use crate::Claim;

/// After a step with a key's prompt, other keys' replies have so many times as long without one.
const REST_FACTOR: u32 = 2;
/// When blocks are handed out, each request that has some counts as so many tokens to come.
const TOKENS_TO_COME: usize = 64;

type Requests = BTreeMap<RequestId, Request>;

#[derive(Default)]
pub struct Fairness {
    accounts: BTreeMap<Arc<str>, Account>,
    /// Where a new account starts.
    clock: u64,
    /// The key that last had the worker to itself. A newcomer goes before it.
    incumbent: Arc<str>,
    pub knee: Knee,
}

#[derive(Clone, Copy)]
struct Account {
    served: u64,
    rests_until: Option<Instant>,
}

/// A request's place in line. The least goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Standing {
    is_background: bool,
    class: i32,
    served: u64,
    key: Arc<str>,
    priority: i32,
    id: RequestId,
}

impl Claim {
    /// What `tokens` add to the key's account, in 65,536ths of a token.
    pub(super) fn cost(&self, tokens: usize) -> u64 {
        (tokens as f64 * 65_536.0 / self.weight) as u64
    }
}

fn foreground(requests: &Requests) -> impl Iterator<Item = (RequestId, &Request)> {
    requests.iter().filter(|(id, _)| !id.is_background()).map(|(&id, request)| (id, request))
}

pub fn is_contest(requests: &Requests) -> bool {
    let mut keys = foreground(requests).map(|(_, request)| &request.claim.key);
    keys.next().is_some_and(|first| keys.any(|key| key != first))
}

/// Gives what a claim's key would hold for its weight, with so many more requests that have blocks.
pub fn holdings(requests: &Requests) -> impl Fn(&Claim, usize) -> u64 {
    let holders = holders(requests);
    move |claim, more| claim.cost(holders.get(&*claim.key).copied().unwrap_or(0) + more)
}

/// How many requests of each key have blocks.
fn holders(requests: &Requests) -> BTreeMap<&str, usize> {
    let mut counts = BTreeMap::new();
    for (_, request) in foreground(requests).filter(|(_, request)| request.holds_blocks()) {
        *counts.entry(&*request.claim.key).or_default() += 1;
    }
    counts
}

impl Fairness {
    pub fn served(&self, claim: &Claim) -> u64 {
        let new = || self.clock + u64::from(claim.key == self.incumbent);
        self.accounts.get(&claim.key).map_or_else(new, |account| account.served)
    }

    /// As it would be if the key had been served `more` tokens.
    pub fn standing(&self, id: RequestId, claim: &Claim, more: usize) -> Standing {
        let served = self.served(claim).saturating_add(claim.cost(more));
        let Claim { class, priority, .. } = *claim;
        Standing {
            is_background: id.is_background(),
            class,
            served,
            key: claim.key.clone(),
            priority,
            id,
        }
    }

    /// Puts requests without blocks in the order in which they are to get them.
    pub fn line_up(&self, queued: &mut [RequestId], requests: &Requests) {
        if queued.len() < 2 {
            return;
        }
        queued.sort_by_cached_key(|id| self.standing(*id, &requests[id].claim, 0));
        let mut ahead = holders(requests);
        let mut place = |id: &RequestId| {
            let claim = &requests[id].claim;
            let count = ahead.entry(&claim.key).or_default();
            *count += 1;
            self.standing(*id, claim, (*count - 1) * TOKENS_TO_COME)
        };
        let mut places = Vec::from_iter(queued.iter().map(&mut place));
        places.sort();
        queued.iter_mut().zip(places).for_each(|(id, place)| *id = place.id);
    }

    /// Leaves out of a step the replies that would slow another key's unfairly. The key with the
    /// fewest for its weight keeps all, the others as many for theirs, and all as many as are cheap.
    /// Among N keys, a step is cheap if it takes at most N times as long as the smallest.
    pub fn thin(&self, replies: &mut Vec<(RequestId, usize)>, requests: &Requests) {
        if self.accounts.is_empty() || replies.len() <= self.cheap_rows() {
            return;
        }
        replies.sort_by_key(|(id, _)| requests[id].last_step);
        let mut keys = BTreeMap::<&str, (usize, f64)>::new();
        let mut places = Vec::from_iter(replies.iter().map(|(id, _)| {
            let claim = &requests[id].claim;
            let (count, _) = keys.entry(&claim.key).or_insert((0, claim.weight));
            *count += 1;
            (self.served(claim).saturating_add(claim.cost(*count)), Reverse(*id))
        }));
        let levels = keys.values().map(|&(count, weight)| count as f64 / weight);
        let level = levels.fold(f64::INFINITY, f64::min);
        let fair = level * keys.values().map(|(_, weight)| weight).sum::<f64>();
        places.sort();
        places.truncate(self.cheap_rows().max(fair.round() as usize));
        *replies = places.into_iter().map(|(_, Reverse(id))| (id, 1)).collect();
        replies.sort();
    }

    pub fn cheap_rows(&self) -> usize {
        self.knee.rows(self.accounts.len().max(2))
    }

    /// Whether the key's prompts are to wait, if another key has replies in the step.
    pub fn rests(&self, claim: &Claim, now: Instant) -> bool {
        self.accounts.get(&claim.key).and_then(|own| own.rests_until).is_some_and(|end| now < end)
    }

    /// For a step that had a piece of the key's prompt.
    pub fn rest(&mut self, claim: &Claim, took: Duration, now: Instant) {
        if let Some(account) = self.accounts.get_mut(&claim.key) {
            account.rests_until = Some(now + REST_FACTOR * took);
        }
    }

    /// Books a step that is about to be scheduled.
    pub fn charge(
        &mut self,
        shares: impl Iterator<Item = (RequestId, usize)>,
        requests: &Requests,
    ) {
        if !is_contest(requests) {
            self.accounts.clear();
            self.clock = 0;
            if let Some((_, request)) = foreground(requests).next() {
                self.incumbent = request.claim.key.clone();
            }
            return;
        }
        let shares = BTreeMap::from_iter(shares);
        let share = |id| shares.get(&id).copied().unwrap_or(0);
        let waits = |&(id, request): &(RequestId, &Request)| {
            request.is_ready_for_blocks() || request.feedable() > share(id)
        };
        let waiting = foreground(requests).filter(waits);
        let first = waiting.map(|(_, own)| (own.claim.class, self.served(&own.claim))).min();
        let all_served = || self.accounts.values().map(|account| account.served).max();
        let clock = first.map(|(_, served)| served).or_else(all_served).unwrap_or(self.clock);
        self.clock = clock;
        for account in self.accounts.values_mut() {
            account.served = account.served.max(clock);
        }
        for (id, Request { claim, .. }) in foreground(requests) {
            let new = Account { served: clock, rests_until: None };
            let account = self.accounts.entry(claim.key.clone()).or_insert(new);
            account.served = account.served.saturating_add(claim.cost(share(id)));
        }
        let is_present = |key: &Arc<str>| requests.values().any(|own| own.claim.key == *key);
        self.accounts.retain(|key, account| account.served > clock || is_present(key));
    }
}
