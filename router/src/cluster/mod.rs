//! The workers, their health and their load.

mod generation;
mod holdings;
mod member;
mod placement;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use baton_prefix::Key;
use baton_proto::{ClusterToken, GenerateRequest, Role, WorkerStatus};
use baton_service::Settings;
pub use generation::Generation;
use member::{JOB_TOKENS, Lease};
pub use member::{Member, State};
use parking_lot::Mutex;
use placement::{Offer, Placer};
use tokio::{sync::watch, time::Instant};

use crate::error::{ApiError, StartError};

/// How long a request waits for a decode worker to come back when none is ready.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(10);

type Fingerprint = BTreeMap<String, String>;

#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    members: Vec<Arc<Member>>,
    /// Marked whenever a member has been probed.
    probed: watch::Sender<()>,
    /// For prefill and for decode. One is held while a worker is picked, so that a burst sees its
    /// own load.
    placers: [Mutex<Placer>; 2],
    local_prefill_below: usize,
}

/// What placement knows of a request.
struct Prompt {
    /// All the tokens but the last, which is always computed.
    history: Vec<u32>,
    salt: String,
    session: Option<u64>,
    /// For each fingerprint that has been asked about.
    keys: Vec<(Fingerprint, Arc<[Key]>)>,
}

/// A worker that has been given a request.
struct Pick {
    lease: Lease,
    missing_tokens: usize,
    /// Those of all that could have had it, best first.
    addresses: Vec<String>,
}

impl Prompt {
    fn new(request: &GenerateRequest, session: Option<u64>) -> Self {
        let mut history = [&request.prompt[..], &request.generated].concat();
        history.pop();
        Self { history, salt: request.cache_salt.clone(), session, keys: Vec::new() }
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

/// What every decode worker can take.
#[derive(Clone, Copy)]
pub struct Limits {
    pub context: usize,
    pub vocabulary: u32,
}

impl Cluster {
    /// Starts probing every worker that the settings name.
    pub fn watch(settings: &Settings, model_digest: String) -> Result<Self, StartError> {
        let token = ClusterToken::new(settings.cluster_token.as_deref())?;
        let (probed, mut members) = (watch::Sender::new(()), Vec::new());
        let named =
            [(Role::Prefill, &settings.prefill_workers), (Role::Decode, &settings.decode_workers)];
        for (role, addresses) in named {
            for address in addresses {
                let member = Arc::new(Member::new(role, address, &token, &model_digest)?);
                tokio::spawn(member.clone().keep_probing(probed.clone()));
                members.push(member);
            }
        }
        let placers = [(); 2].map(|()| Mutex::new(Placer::new(settings.placement)));
        let local_prefill_below = settings.local_prefill_below;
        Ok(Self(Arc::new(Shared { members, probed, placers, local_prefill_below })))
    }

    pub fn members(&self) -> &[Arc<Member>] {
        &self.0.members
    }

    /// Why the cluster is not healthy, if it is not.
    pub fn trouble(&self) -> Option<String> {
        let starting = self.members().iter().find(|m| m.health().state == State::Starting);
        let no_decode = || self.of(Role::Decode).all(|m| m.health().state != State::Ready);
        starting.map(|member| member.describe()).or_else(|| no_decode().then(|| self.outage()))
    }

    pub fn limits(&self) -> Result<Limits, ApiError> {
        let known = self.of(Role::Decode).filter_map(|member| member.health().status);
        let smallest = known.min_by_key(|status| status.max_context);
        let smallest = smallest.ok_or_else(|| ApiError::Unavailable(self.outage()))?;
        Ok(Limits { context: smallest.max_context as usize, vocabulary: smallest.vocabulary })
    }

    /// The best decode worker that computes the bits of `fingerprint`, if one is given.
    async fn decode(
        &self,
        prompt: &mut Prompt,
        fingerprint: Option<&Fingerprint>,
    ) -> Result<Pick, ApiError> {
        let (mut probed, deadline) = (self.0.probed.subscribe(), Instant::now() + OUTAGE_PATIENCE);
        loop {
            if let Some(pick) = self.pick(Role::Decode, prompt, fingerprint) {
                return Ok(pick);
            }
            if tokio::time::timeout_at(deadline, probed.changed()).await.is_err() {
                return Err(ApiError::Unavailable(self.outage()));
            }
        }
    }

    /// The best prefill worker for the request that `decode` has. One that will likely not be
    /// asked is only named.
    fn prefill(&self, prompt: &mut Prompt, decode: &Pick) -> (Option<Lease>, Vec<String>) {
        if decode.missing_tokens < self.0.local_prefill_below {
            let ready = self.of(Role::Prefill).filter_map(|member| member.lease());
            return (None, ready.map(|lease| lease.member.address.clone()).collect());
        }
        let pick = self.pick(Role::Prefill, prompt, Some(&decode.lease.status.fingerprint));
        // Workers that differ refuse each other and say how, which is more use than silence.
        let pick = pick.or_else(|| self.pick(Role::Prefill, prompt, None));
        pick.map_or((None, Vec::new()), |pick| (Some(pick.lease), pick.addresses))
    }

    fn pick(
        &self,
        role: Role,
        prompt: &mut Prompt,
        fingerprint: Option<&Fingerprint>,
    ) -> Option<Pick> {
        let mut fitting: Vec<_> = self.of(role).filter_map(|member| member.lease()).collect();
        fitting
            .retain(|lease| fingerprint.is_none_or(|wanted| *wanted == lease.status.fingerprint));
        let keys = Vec::from_iter(fitting.iter().map(|lease| prompt.keys(&lease.status)));
        let mut placer = self.0.placers[usize::from(role == Role::Decode)].lock();
        let offer = |(Lease { member, status, .. }, keys): (&Lease, Arc<[Key]>)| {
            Offer::new(status, &member.holdings.lock(), &keys, member.load())
        };
        let (offers, tokens) =
            (Vec::from_iter(fitting.iter().zip(keys).map(offer)), prompt.history.len());
        let order = placer.place(&offers, tokens, prompt.session, std::time::Instant::now());
        let addresses = order.iter().map(|&at| fitting[at].member.address.clone()).collect();
        let (mut lease, missing_tokens) =
            (fitting.swap_remove(*order.first()?), tokens - offers[order[0]].resumable_tokens);
        lease.set_load(JOB_TOKENS + missing_tokens);
        let labels =
            [("worker_role", role.name().to_owned()), ("placed_on", lease.status.id.clone())];
        metrics::counter!("baton_placements_total", &labels).increment(1);
        Some(Pick { lease, missing_tokens, addresses })
    }

    fn of(&self, role: Role) -> impl Iterator<Item = &Arc<Member>> {
        self.members().iter().filter(move |member| member.role == role)
    }

    fn outage(&self) -> String {
        self.of(Role::Decode).map(|member| member.describe()).collect::<Vec<_>>().join("; ")
    }
}
