//! The schedulers of a worker's data-parallel ranks, which take their steps together.
//!
//! Each has a cache and requests of its own. Any other layout has just one.

use std::{
    cmp::Reverse,
    collections::VecDeque,
    time::{Duration, Instant},
};

use baton_kernels::{Draw, ModelPart};

use super::{Action, Event, Load, Phase, Policy, Request, Scheduler};
use crate::{
    KvCache,
    executor::{StepOutput, StepPlan},
};

/// A cached session is drawn to its rank while that has at most so many more requests than another.
const MOST_IMBALANCE: usize = 4;

pub struct SchedulerGroup {
    ranks: Vec<Scheduler>,
    /// For each step in flight, which ranks have rows in it.
    in_flight: VecDeque<Vec<bool>>,
    /// Equal ranks take turns, so that new sessions do not all evict from one cache.
    next_in_turn: usize,
}

impl SchedulerGroup {
    /// There must be a cache.
    pub fn new(caches: Vec<KvCache>, policy: &Policy) -> Self {
        let ranks = caches
            .into_iter()
            .enumerate()
            .map(|(rank, cache)| Scheduler::new(rank, cache, policy.clone()));
        Self { ranks: ranks.collect(), in_flight: VecDeque::new(), next_in_turn: 0 }
    }

    pub fn load(&self) -> Load {
        self.ranks.iter().map(Scheduler::load).fold(Load::default(), |sum, more| Load {
            waiting: sum.waiting + more.waiting,
            running: sum.running + more.running,
            queued_tokens: sum.queued_tokens + more.queued_tokens,
        })
    }

    pub fn policy(&self) -> &Policy {
        &self.ranks[0].policy
    }

    pub fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// Whether [`plan`](Self::plan) may give a step before the oldest one has been committed.
    pub fn can_overlap(&self) -> bool {
        self.in_flight.len() < self.policy().steps_in_flight
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.ranks.iter_mut().find_map(Scheduler::poll_action)
    }

    pub fn handle(&mut self, event: Event, now: Instant) {
        let rank = match &event {
            Event::Arrived(_, request) => self.place(request),
            Event::Cancelled(id) | Event::Read(id, _) | Event::RowsFetched(id) => {
                self.ranks.iter().position(|rank| rank.requests.contains_key(id)).unwrap_or(0)
            }
            Event::PrefixLoaded(ticket, _)
            | Event::RoomFilled { ticket, .. }
            | Event::RoomFailed(ticket, _)
            | Event::RoomClosed(ticket) => ticket.rank,
            Event::Purge => {
                return self.ranks.iter_mut().for_each(|rank| rank.handle(Event::Purge, now));
            }
        };
        self.ranks[rank].handle(event, now);
    }

    /// A rank with nothing to do gets an empty plan, since its experts still serve the others.
    pub fn plan(&mut self, now: Instant) -> Option<Vec<StepPlan>> {
        if !self.can_overlap() || self.fetch_rows(now) {
            return None;
        }
        self.move_a_blocked_request();
        let mut plan_all = |plan: fn(&mut Scheduler, Instant) -> Option<StepPlan>| {
            Some(Vec::from_iter(self.ranks.iter_mut().map(|rank| plan(rank, now))))
                .filter(|all| all.iter().any(Option::is_some))
        };
        let plans = plan_all(Scheduler::plan_drafts).or_else(|| plan_all(Scheduler::plan));
        // For those that have just been admitted, and for the chunks after this step's.
        self.fetch_rows(now);
        let plans = plans?;
        self.in_flight.push_back(plans.iter().map(Option::is_some).collect());
        let plans = Vec::from_iter(plans.into_iter().map(Option::unwrap_or_default));
        if plans.iter().all(|plan| plan.batch.part == ModelPart::Main) {
            metrics::counter!("baton_steps_total").increment(1);
        }
        Some(plans)
    }

    /// Says whether any rank wants the next step to wait.
    fn fetch_rows(&mut self, now: Instant) -> bool {
        let ranks = self.ranks.iter_mut().filter(|rank| rank.policy.fetches_rows);
        ranks.fold(false, |should_wait, rank| rank.fetch_rows(now) | should_wait)
    }

    /// Whether time alone may give it a step soon.
    pub fn is_holding_back(&self) -> bool {
        self.ranks.iter().any(|rank| rank.is_resting || rank.is_fetching())
    }

    pub fn set_gap_per_prompt(&mut self, gap: Duration) {
        self.ranks.iter_mut().for_each(|rank| rank.gap_per_prompt = gap);
    }

    /// Those of the step that was planned last.
    pub fn draws(&self) -> Vec<Vec<Draw>> {
        let ranks = self.ranks.iter().zip(self.in_flight.back().into_iter().flatten());
        ranks.map(|(rank, &has_rows)| if has_rows { rank.draws() } else { Vec::new() }).collect()
    }

    /// Takes the outputs of the oldest step in flight.
    pub fn commit(&mut self, outputs: Vec<StepOutput>, now: Instant) {
        let have_rows = self.in_flight.pop_front().unwrap_or_default();
        for ((rank, output), has_rows) in self.ranks.iter_mut().zip(outputs).zip(have_rows) {
            if has_rows {
                rank.commit(output, now);
            }
        }
    }

    /// A session goes back to the rank that has its pages. A prefix that a running request uses is
    /// no session's own, so it draws nobody, or one system prompt would draw them all.
    fn place(&mut self, request: &Request) -> usize {
        let ranks = self.ranks.len();
        if ranks == 1 {
            return 0;
        }
        let fewest = self.ranks.iter().map(|rank| rank.requests.len()).min().unwrap_or(0);
        let appeal = |rank: &&Scheduler| {
            let (pages, is_in_use) = rank.cache.pages_on_device(&request.need);
            let requests = rank.requests.len();
            let session = if is_in_use || requests > fewest + MOST_IMBALANCE { 0 } else { pages };
            (
                rank.has_space_for(request),
                session,
                Reverse(requests),
                pages,
                rank.cache.available().pages,
                Reverse((rank.rank + ranks - self.next_in_turn) % ranks),
            )
        };
        let chosen = self.ranks.iter().max_by_key(appeal).map_or(0, |own| own.rank);
        self.next_in_turn = (chosen + 1) % ranks;
        chosen
    }

    /// Nobody waits on a full rank while another has space and no queue.
    fn move_a_blocked_request(&mut self) {
        if self.ranks.len() == 1 {
            return;
        }
        let found = self.ranks.iter().find_map(|from| {
            let (id, request) = from.queued().next()?;
            let is_free =
                |to: &&Scheduler| to.queued().next().is_none() && to.has_space_for(request);
            let to = self.ranks.iter().find(is_free).filter(|_| !from.has_space_for(request))?;
            Some((id, from.rank, to.rank))
        });
        if let Some((id, from, to)) = found
            && let Some(request) = self.ranks[from].requests.remove(&id)
        {
            self.ranks[to].requests.insert(id, Request { phase: Phase::Queued(None), ..request });
        }
    }
}

impl Scheduler {
    fn has_space_for(&self, request: &Request) -> bool {
        let available = self.cache.available();
        if available.slots == 0 {
            return false;
        }
        let running = self.policy.capacity.slots - available.slots;
        let (cached, is_in_use) = self.cache.pages_on_device(&request.need);
        let pages = self.cache.layout().pages_for(request.tokens.len())
            - if is_in_use { cached } else { 0 };
        available.pages >= pages + running
    }
}
