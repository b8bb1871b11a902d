//! Has each request's rows of the host's tables fetched before a step takes its tokens, so that a
//! slow disk holds up only the requests that wait for it.

use std::time::Instant;

use baton_kernels::Batch;

use super::{Action, Deadline, Phase, Request, Scheduler, Update};
use crate::RequestError;

/// A prompt is fetched this many chunks ahead, so that the disk works while the device does.
const CHUNKS_AHEAD: usize = 2;

#[derive(Default)]
pub struct Fetches {
    done: Reach,
    under_way: Option<(Reach, Instant)>,
    /// Set for a model with tables: how many tokens the next step may take.
    pub ready: Option<usize>,
}

/// A sequence's tokens before `end`, and a guess at those after.
#[derive(Default)]
struct Reach {
    end: usize,
    guess: Vec<u32>,
}

impl Fetches {
    /// For a sequence that has new blocks.
    pub fn restart(&mut self) {
        self.done = Reach::default();
        self.ready = Some(0);
    }

    pub fn finish(&mut self) {
        self.done = self.under_way.take().map(|(reach, _)| reach).unwrap_or_default();
    }
}

impl Scheduler {
    /// Asks for what the next steps need. Says whether the next should wait a moment, since a reply
    /// would otherwise miss it although its rows may well be in memory.
    pub(super) fn fetch_rows(&mut self, now: Instant) -> bool {
        let Self { requests, policy, actions, .. } = self;
        let has_passed = |deadline, since| policy.deadlines.has_passed(deadline, since, now);
        let mut should_wait = false;
        let mut late = Vec::new();
        let knows_next_tokens = |own: &Request| match own.phase {
            Phase::Decode(_) if own.steps_in_flight > 0 => false,
            _ => own.feedable() > 0,
        };
        for (&id, request) in requests.iter_mut().filter(|(_, own)| knows_next_tokens(own)) {
            let guess = if policy.draft_rows > 0 { request.best_guess() } else { Vec::new() };
            if let Some((tokens, earlier)) =
                request.lacking(CHUNKS_AHEAD * policy.chunk_tokens, guess, now)
            {
                actions.push_back(Action::FetchRows { id, tokens, earlier });
            }
            if let Some((_, since)) = request.fetches.under_way {
                let is_reply = matches!(request.phase, Phase::Decode(_));
                should_wait |= is_reply && !has_passed(Deadline::FetchGrace, since);
                late.extend(has_passed(Deadline::Fetch, since).then_some(id));
            }
        }
        for id in late {
            let error = RequestError::SlowTables(self.policy.deadlines.duration(Deadline::Fetch));
            self.send(id, [Update::Failed(error)], now);
        }
        should_wait
    }

    pub(super) fn is_fetching(&self) -> bool {
        self.requests.values().any(|request| request.fetches.under_way.is_some())
    }
}

impl Request {
    /// Starts a fetch if one is due. Gives its tokens, and how many of them are only earlier ones.
    fn lacking(
        &mut self,
        ahead: usize,
        guess: Vec<u32>,
        now: Instant,
    ) -> Option<(Vec<u32>, usize)> {
        let next = self.phase.table()?.scheduled();
        let end = self.tokens.len().min(next + ahead);
        let Fetches { done, under_way, ready } = &mut self.fetches;
        let has_guess = done.guess.starts_with(&guess);
        *ready = Some(if has_guess { done.end.saturating_sub(next) } else { 0 });
        if under_way.is_some() || done.end >= end && has_guess {
            return None;
        }
        let first = done.end.clamp(next, end);
        let earlier = first.min(Batch::MOST_EARLIER_TOKENS);
        let tokens = [&self.tokens[first - earlier..end], &guess].concat();
        *under_way = Some((Reach { end, guess }, now));
        Some((tokens, earlier))
    }
}
