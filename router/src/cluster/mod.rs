//! The workers, their health and their load.

mod agreement;
mod cache_index;
mod course;
mod health;
mod inquiry;
mod placement;
mod scoring;
mod token_stream;
mod worker;
mod worker_set;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use baton_prefix::Key;
use baton_proto::{Role, WorkerStatus};
use baton_service::Settings;
pub use course::Course;
use health::{Health, WorkerState};
use parking_lot::Mutex;
use placement::{Candidate, Placer};
pub use token_stream::{Job, TokenStream};
use tokio::time::Instant;
pub use worker::RemoteWorker;
use worker::{Assignment, JOB_TOKENS};
use worker_set::WorkerSet;

use crate::{
    error::{ApiError, StartError},
    proof::Recorder,
};

/// So many tokens from a room load a decode worker as one that it computes. Counted in full, a
/// prefill worker's queue would drive sessions off the decode workers that have their pages.
const RECEIVED_PER_COMPUTED: usize = 16;
/// How long a request waits for a decode worker to come back when none is ready.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(10);

/// How long a new router waits to hear from its workers before it takes requests.
const FIRST_PROBES: Duration = Duration::from_secs(1);

type Fingerprint = BTreeMap<String, String>;

#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    worker_set: Arc<WorkerSet>,
    /// Set once the cluster has been healthy. From then on, a worker that is still starting does
    /// not make it unhealthy.
    has_started: AtomicBool,
    /// The placers for prefill and for decode. Picks are made under the lock, so that each request
    /// of a burst sees the load of those before it.
    placers: [Mutex<Placer>; 2],
    local_prefill_below: usize,
    recorder: Recorder,
}

/// What placement knows of a request.
struct Prompt {
    /// All the tokens but the last, which is always computed.
    history: Vec<u32>,
    salt: String,
    session: Option<u64>,
    /// The prefix keys of `history`, computed once for each fingerprint.
    keys: Vec<(Fingerprint, Arc<[Key]>)>,
    /// The ids of workers to keep off, if any other of their role is ready.
    avoid: Vec<String>,
}

/// A worker that has been given a request.
struct Pick {
    assignment: Assignment,
    missing_tokens: usize,
    /// The addresses of all workers that could have had the request, best first.
    addresses: Vec<String>,
}

impl Prompt {
    fn of(mut history: Vec<u32>, salt: &str, session: Option<u64>) -> Self {
        history.pop();
        Self { history, salt: salt.into(), session, keys: Vec::new(), avoid: Vec::new() }
    }

    fn keys(&mut self, WorkerStatus { fingerprint, page_tokens, .. }: &WorkerStatus) -> Arc<[Key]> {
        let known = self.keys.iter().position(|(own, _)| own == fingerprint).unwrap_or_else(|| {
            let keys = Key::root(fingerprint, &self.salt)
                .chain(&self.history, (*page_tokens).max(1) as usize);
            self.keys.push((fingerprint.clone(), keys.into()));
            self.keys.len() - 1
        });
        self.keys[known].1.clone()
    }
}

/// The context length and the vocabulary size that every decode worker supports.
#[derive(Clone, Copy)]
pub struct Limits {
    pub context: usize,
    pub vocabulary: u32,
}

impl Cluster {
    /// Starts probing every worker that the settings name.
    pub async fn watch(
        settings: &Settings,
        model_digest: String,
        recorder: Recorder,
    ) -> Result<Self, StartError> {
        let worker_set = WorkerSet::new(settings.security.credentials()?, model_digest);
        let mut probed = worker_set.probed.subscribe();
        for (role, named) in [
            (Role::Prefill, &settings.cluster.prefill_workers),
            (Role::Decode, &settings.cluster.decode_workers),
        ] {
            for address in named {
                worker_set.follow(role, address).await.map_err(StartError::Address)?;
            }
        }
        let is_known = |worker: &Arc<RemoteWorker>| {
            worker.health().status.is_some() || worker.health().problem.is_some()
        };
        let all_known = probed.wait_for(|()| worker_set.workers().iter().all(is_known));
        let _ = tokio::time::timeout(FIRST_PROBES, all_known).await;
        let placers = [(); 2].map(|()| Mutex::new(Placer::new(settings.router.placement)));
        let has_started = false.into();
        let local_prefill_below = settings.scheduler.local_prefill_below;
        Ok(Self(Arc::new(Shared {
            worker_set,
            has_started,
            placers,
            local_prefill_below,
            recorder,
        })))
    }

    pub fn recorder(&self) -> &Recorder {
        &self.0.recorder
    }

    pub fn worker_set(&self) -> &WorkerSet {
        &self.0.worker_set
    }

    pub fn workers(&self) -> Arc<[Arc<RemoteWorker>]> {
        self.worker_set().workers()
    }

    /// How many decode workers are neither down nor mismatched.
    pub fn decode_workers(&self) -> usize {
        let is_used = |health: Health| health.state != WorkerState::Down && !health.is_mismatched();
        self.of(Role::Decode).filter(|worker| is_used(worker.health())).count()
    }

    /// Why the cluster is not healthy, if it is not.
    pub fn trouble(&self) -> Option<String> {
        let workers = self.workers();
        let starting = workers.iter().find(|worker| {
            !self.0.has_started.load(Relaxed) && worker.health().state == WorkerState::Starting
        });
        let no_decode = || self.of(Role::Decode).all(|worker| !worker.health().takes_requests());
        let trouble =
            starting.map(|worker| worker.describe()).or_else(|| no_decode().then(|| self.outage()));
        self.0.has_started.fetch_or(trouble.is_none(), Relaxed);
        trouble
    }

    /// What is amiss with the workers, although others may serve.
    pub fn shortfalls(&self) -> Vec<String> {
        let has_none = |role| {
            self.of(role).next().is_some()
                && self.of(role).all(|own| !own.health().takes_requests())
        };
        let roles = [Role::Prefill, Role::Decode].into_iter().filter(|&role| has_none(role));
        let is_unfit =
            |health: Health| health.state == WorkerState::Down || health.problem().is_some();
        let workers = self.workers();
        let unfit = workers.iter().filter(|own| is_unfit(own.health())).map(|own| own.describe());
        roles.map(|role| format!("no {} worker is ready", role.name())).chain(unfit).collect()
    }

    pub async fn healthy(&self) {
        let _ = self.worker_set().probed.subscribe().wait_for(|()| self.trouble().is_none()).await;
    }

    /// Returns once the worker of `assignment` is leaving, and another could go on with its reply.
    async fn wait_for_replacement(&self, assignment: &Assignment) {
        let is_alike =
            |other: Assignment| other.status.fingerprint == assignment.status.fingerprint;
        loop {
            assignment.leaving().await;
            let mut probed = self.worker_set().probed.subscribe();
            if self.of(Role::Decode).filter_map(|worker| worker.assign()).any(is_alike) {
                return;
            }
            let _ = probed.changed().await;
        }
    }

    pub fn limits(&self) -> Result<Limits, ApiError> {
        let all = self.of(Role::Decode).map(|worker| worker.health());
        let known = all.filter(|health| !health.is_mismatched()).filter_map(|health| health.status);
        let smallest = known.min_by_key(|status| status.max_context);
        let smallest = smallest.ok_or_else(|| ApiError::Unavailable(self.outage()))?;
        Ok(Limits { context: smallest.max_context as usize, vocabulary: smallest.vocabulary })
    }

    /// Picks the best decode worker, among those with `fingerprint` if one is given.
    async fn decode(
        &self,
        prompt: &mut Prompt,
        fingerprint: Option<&Fingerprint>,
    ) -> Result<Pick, ApiError> {
        self.when_ready(|| self.pick(Role::Decode, prompt, fingerprint, |_| true)).await
    }

    /// Waits a while for `pick` to find a worker.
    async fn when_ready<T>(&self, mut pick: impl FnMut() -> Option<T>) -> Result<T, ApiError> {
        let mut probed = self.worker_set().probed.subscribe();
        let deadline = Instant::now() + OUTAGE_PATIENCE;
        loop {
            if let Some(pick) = pick() {
                self.worker_set().note_serving();
                return Ok(pick);
            }
            if tokio::time::timeout_at(deadline, probed.changed()).await.is_err() {
                return Err(ApiError::Unavailable(self.outage()));
            }
        }
    }

    /// Picks a prefill worker for the request that `decode` has, and lists the addresses for decode
    /// to try. If decode will likely compute the prompt itself, no prefill worker is charged for
    /// it.
    fn prefill(&self, prompt: &mut Prompt, decode: &mut Pick) -> (Option<Assignment>, Vec<String>) {
        let fingerprint = &decode.assignment.status.fingerprint;
        let is_linked = |prefill: &Assignment| {
            let link = decode.assignment.status.link(&prefill.worker.address, &prefill.status);
            link.is_none_or(|link| link.problem.is_none())
        };
        if decode.missing_tokens < self.0.local_prefill_below {
            let ready =
                self.of(Role::Prefill).filter_map(|worker| worker.assign()).filter(is_linked);
            return (None, ready.map(|assignment| assignment.worker.address.clone()).collect());
        }
        let pick = self.pick(Role::Prefill, prompt, Some(fingerprint), is_linked);
        let Some(pick) = pick else { return (None, Vec::new()) };
        decode.assignment.set_load(JOB_TOKENS + decode.missing_tokens / RECEIVED_PER_COMPUTED);
        (Some(pick.assignment), pick.addresses)
    }

    fn pick(
        &self,
        role: Role,
        prompt: &mut Prompt,
        fingerprint: Option<&Fingerprint>,
        fits: impl Fn(&Assignment) -> bool,
    ) -> Option<Pick> {
        let mut fitting: Vec<_> =
            self.of(role).filter_map(|worker| worker.assign()).filter(fits).collect();
        fitting.retain(|assignment| {
            fingerprint.is_none_or(|wanted| *wanted == assignment.status.fingerprint)
        });
        let is_welcome = |assignment: &Assignment| !prompt.avoid.contains(&assignment.status.id);
        if fitting.iter().any(is_welcome) {
            fitting.retain(is_welcome);
        }
        let keys = Vec::from_iter(fitting.iter().map(|assignment| prompt.keys(&assignment.status)));
        let mut placer = self.0.placers[usize::from(role == Role::Decode)].lock();
        let candidate = |(Assignment { worker, status, .. }, keys): (&Assignment, Arc<[Key]>)| {
            Candidate::new(status, &worker.cache_index.lock(), &keys, worker.load())
        };
        let candidates = Vec::from_iter(fitting.iter().zip(keys).map(candidate));
        let tokens = prompt.history.len();
        let order = placer.place(&candidates, tokens, prompt.session, std::time::Instant::now());
        let addresses = order.iter().map(|&at| fitting[at].worker.address.clone()).collect();
        let mut assignment = fitting.swap_remove(*order.first()?);
        let missing_tokens = tokens - candidates[order[0]].resumable_tokens;
        assignment.set_load(JOB_TOKENS + missing_tokens);
        let labels =
            [("worker_role", role.name().to_owned()), ("placed_on", assignment.status.id.clone())];
        metrics::counter!("baton_placements_total", &labels).increment(1);
        Some(Pick { assignment, missing_tokens, addresses })
    }

    fn of(&self, role: Role) -> impl Iterator<Item = Arc<RemoteWorker>> {
        let workers = self.workers();
        (0..workers.len())
            .map(move |at| workers[at].clone())
            .filter(move |worker| worker.role == role)
    }

    fn status_at(&self, address: &str) -> Option<Arc<WorkerStatus>> {
        self.workers().iter().find(|worker| worker.address == address)?.health().status
    }

    fn outage(&self) -> String {
        let each = Vec::from_iter(self.of(Role::Decode).map(|worker| worker.describe()));
        if each.is_empty() { "there is no decode worker".into() } else { each.join("; ") }
    }
}
