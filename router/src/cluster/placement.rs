//! Chooses among the workers of one role. It does no I/O and reads no clock.
//!
//! The cheapest worker wins. Its cost, in tokens, is its queue, plus its recent requests, plus a
//! multiple of the tokens that it would evict or compute although another worker has them cached.

use std::{collections::HashMap, time::Instant};

use baton_prefix::Key;
use baton_proto::WorkerStatus;
use baton_service::Placement;

use super::cache_index::CacheIndex;

const WASTE_FACTOR: f64 = 8.0;
/// The cost in tokens of a request that a worker was given recently, and its half-life.
const RECENT_TOKENS: f64 = 32.0;
const RECENT_HALF_LIFE_SECONDS: f64 = 60.0;
/// The discount in tokens for the worker that had the session's last request.
const HINT_TOKENS: f64 = 256.0;
const MOST_REMEMBERED: usize = 1 << 15;

/// One worker that could take the request.
#[derive(Clone, Copy)]
pub struct Candidate {
    /// Names the worker's incarnation.
    pub id: u64,
    /// The length of the worker's prefix match, and the key of that prefix.
    pub resumable_tokens: usize,
    pub resumed: Option<Key>,
    /// Whether the match covers all of the request's whole pages.
    pub is_whole: bool,
    pub queued_tokens: usize,
    /// The tokens that its KV cache could take without preempting a request.
    pub available_tokens: usize,
}

pub struct Placer {
    policy: Placement,
    picks: u64,
    workers: RecentMap<RecentPicks>,
    /// How many requests have branched off at each prefix.
    branches: RecentMap<u32>,
    /// The worker that each session last went to.
    sessions: RecentMap<u64>,
}

#[derive(Clone, Copy)]
struct RecentPicks {
    last_pick: u64,
    requests: f64,
    time: Instant,
}

/// A bounded map that forgets its older half when the newer is full.
struct RecentMap<T> {
    new: HashMap<u64, T>,
    old: HashMap<u64, T>,
}

impl<T: Copy> RecentMap<T> {
    fn new() -> Self {
        Self { new: HashMap::new(), old: HashMap::new() }
    }

    fn get(&self, key: u64) -> Option<T> {
        self.new.get(&key).or_else(|| self.old.get(&key)).copied()
    }

    fn put(&mut self, key: u64, value: T) {
        if self.new.len() >= MOST_REMEMBERED {
            self.old = std::mem::take(&mut self.new);
        }
        self.new.insert(key, value);
    }
}

impl Candidate {
    pub fn new(
        status: &WorkerStatus,
        cache_index: &CacheIndex,
        keys: &[Key],
        queued_tokens: usize,
    ) -> Self {
        let pages = cache_index.resumable(keys, status.needs_snapshots);
        let page_tokens = status.page_tokens as usize;
        let available_pages =
            status.pages.map_or(0, |pages| pages.free.saturating_add(pages.cached)) as usize;
        Self {
            id: status.incarnation,
            resumable_tokens: pages * page_tokens,
            resumed: keys[..pages].last().copied(),
            is_whole: pages == keys.len(),
            queued_tokens,
            available_tokens: available_pages.saturating_mul(page_tokens),
        }
    }
}

impl RecentPicks {
    fn requests_at(self, now: Instant) -> f64 {
        self.requests
            * (-now.duration_since(self.time).as_secs_f64() / RECENT_HALF_LIFE_SECONDS).exp2()
    }
}

impl Placer {
    pub fn new(policy: Placement) -> Self {
        Self {
            policy,
            picks: 0,
            workers: RecentMap::new(),
            branches: RecentMap::new(),
            sessions: RecentMap::new(),
        }
    }

    /// The candidates' indices, best first. The request is counted as given to the first.
    pub fn place(
        &mut self,
        candidates: &[Candidate],
        tokens: usize,
        session: Option<u64>,
        now: Instant,
    ) -> Vec<usize> {
        let Some(warmest) = candidates.iter().max_by_key(|candidate| candidate.resumable_tokens)
        else {
            return Vec::new();
        };
        // A prefix that many requests branch from, such as a system prompt, is worth a second copy,
        // so the cost of computing it again is divided among them.
        let fork = warmest.resumed.filter(|_| !warmest.is_whole).map(Key::page_tag);
        let sharers = fork.and_then(|tag| self.branches.get(tag)).unwrap_or(0).saturating_add(1);
        let hinted = session.and_then(|session| self.sessions.get(session));
        let rank = |candidate: &Candidate| {
            let given = self.workers.get(candidate.id);
            let recent = given.map_or(0.0, |given| given.requests_at(now));
            let repeated =
                (warmest.resumable_tokens - candidate.resumable_tokens) as f64 / f64::from(sharers);
            let evicted = tokens
                .saturating_sub(candidate.resumable_tokens)
                .saturating_sub(candidate.available_tokens) as f64;
            let cost = match self.policy {
                Placement::RoundRobin => 0.0,
                Placement::LeastLoaded => candidate.queued_tokens as f64,
                Placement::CacheAware => {
                    let hint = if hinted == Some(candidate.id) { HINT_TOKENS } else { 0.0 };
                    WASTE_FACTOR * (repeated + evicted)
                        + candidate.queued_tokens as f64
                        + RECENT_TOKENS * recent
                        - hint
                }
            };
            (cost as i64, given.map_or(0, |given| given.last_pick))
        };
        let mut order = Vec::from_iter(0..candidates.len());
        order.sort_by_cached_key(|&at| rank(&candidates[at]));

        let chosen = candidates[order[0]].id;
        let requests = self.workers.get(chosen).map_or(0.0, |given| given.requests_at(now)) + 1.0;
        self.picks += 1;
        self.workers.put(chosen, RecentPicks { last_pick: self.picks, requests, time: now });
        if let Some(tag) = fork {
            self.branches.put(tag, sharers);
        }
        if let Some(session) = session {
            self.sessions.put(session, chosen);
        }
        order
    }
}

#[cfg(test)]
mod tests {
    use baton_proto::CacheChanges;

    use super::*;

    fn candidate(id: u64, resumable_tokens: usize, queued_tokens: usize) -> Candidate {
        let resumed = Some(Key([1; 32]).then(&[resumable_tokens as u32]));
        Candidate {
            id,
            resumable_tokens,
            resumed,
            is_whole: false,
            queued_tokens,
            available_tokens: 1 << 20,
        }
    }

    fn first(policy: Placement, candidates: [Candidate; 2]) -> usize {
        Placer::new(policy).place(&candidates, 5000, None, Instant::now())[0]
    }

    #[test]
    fn a_prefix_outweighs_a_queue_of_its_size_but_not_a_far_longer_one_or_a_full_pool() {
        assert_eq!(first(Placement::CacheAware, [candidate(0, 0, 0), candidate(1, 1000, 2000)]), 1);
        assert_eq!(first(Placement::CacheAware, [candidate(0, 0, 0), candidate(1, 1000, 9000)]), 0);
        assert_eq!(
            first(
                Placement::CacheAware,
                [Candidate { available_tokens: 0, ..candidate(0, 1000, 0) }, candidate(1, 0, 0)]
            ),
            1
        );
        assert_eq!(first(Placement::LeastLoaded, [candidate(0, 1000, 1), candidate(1, 0, 0)]), 1);
    }

    #[test]
    fn a_conversation_stays_where_it_is_and_a_system_prompt_spreads() {
        let mut placer = Placer::new(Placement::CacheAware);
        let now = Instant::now();
        let mut place = |held| {
            placer.place(&[candidate(0, held, 0), candidate(1, 0, 0)], held + 100, None, now)[0]
        };
        assert!((0..200).all(|turn| place(2000 + 100 * turn) == 0));
        let mut placer = Placer::new(Placement::CacheAware);
        let mut place =
            || placer.place(&[candidate(0, 512, 0), candidate(1, 0, 0)], 600, None, now)[0];
        assert!(place() == 0 && (0..15).any(|_| place() == 1));
    }

    #[test]
    fn a_hint_settles_a_tie_and_yields_to_a_prefix() {
        let mut placer = Placer::new(Placement::CacheAware);
        let now = Instant::now();
        let mut place = |held, session| {
            placer.place(&[candidate(0, 0, 0), candidate(1, held, 0)], 900, session, now)[0]
        };
        assert_eq!(
            [place(0, Some(7)), place(0, Some(7)), place(0, None), place(800, Some(7))],
            [0, 0, 1, 1]
        );
    }

    #[test]
    fn round_robin_takes_turns_whatever_is_offered() {
        let mut placer = Placer::new(Placement::RoundRobin);
        let candidates = [candidate(0, 900, 0), candidate(1, 0, 9), candidate(2, 0, 0)];
        assert_eq!(
            [(); 4].map(|()| placer.place(&candidates, 900, Some(1), Instant::now())[0]),
            [0, 1, 2, 0]
        );
    }

    #[test]
    fn a_worker_can_resume_only_where_it_has_all_the_pages_and_a_snapshot() {
        let keys = Key([1; 32]).chain(&[0; 9], 1);
        let added = keys[..6]
            .iter()
            .map(|key| key.page_tag())
            .chain([2, 7].map(|at| keys[at].snapshot_tag()));
        let mut cache_index = CacheIndex::default();
        cache_index.apply(CacheChanges { replaces: true, added: added.collect(), removed: vec![] });
        assert_eq!([false, true].map(|needs| cache_index.resumable(&keys, needs)), [6, 3]);
    }

    /// Every worker has a million tokens cached, and a different share of the prompt.
    #[test]
    #[ignore = "a benchmark: run it with `make bench-caching`"]
    fn time_to_place_80_000_tokens_among_64_workers() {
        let tokens = Vec::from_iter(0..80_000);
        for (page_tokens, needs_snapshots) in [(16, false), (64, false), (128, true)] {
            let status = WorkerStatus { page_tokens, needs_snapshots, ..WorkerStatus::default() };
            let keys = || Key::root(&status.fingerprint, "").chain(&tokens, page_tokens as usize);
            let worker = |id: usize| {
                let own = keys();
                let mut cache_index = CacheIndex::default();
                let others = (0..1_000_000 / page_tokens)
                    .map(|_| rand::random())
                    .chain([own[0].snapshot_tag()]);
                let added = own[..own.len() * (id + 1) / 64]
                    .iter()
                    .map(|key| key.page_tag())
                    .chain(others)
                    .collect();
                cache_index.apply(CacheChanges { replaces: true, added, removed: vec![] });
                cache_index
            };
            let workers = Vec::from_iter((0..64).map(worker));
            let mut placer = Placer::new(Placement::CacheAware);
            let time = |_| {
                let start = Instant::now();
                let keys = keys();
                let candidates = workers.iter().zip(0..).map(|(own, id)| {
                    Candidate::new(
                        &WorkerStatus { incarnation: id, ..status.clone() },
                        own,
                        &keys,
                        0,
                    )
                });
                let first =
                    placer.place(&Vec::from_iter(candidates), tokens.len(), Some(1), start)[0];
                assert!(needs_snapshots || first == 63);
                start.elapsed()
            };
            let mut times = Vec::from_iter((0..201).map(time));
            times.sort();
            println!(
                "pages of {page_tokens}: median {:.0?}, 99th percentile {:.0?}",
                times[100], times[198]
            );
        }
    }
}
