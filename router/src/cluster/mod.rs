//! The workers, their health and their load.

mod generation;
mod member;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use baton_proto::{ClusterToken, Role};
use baton_service::Settings;
pub use generation::Generation;
use member::Lease;
pub use member::{Member, State};
use parking_lot::Mutex;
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
    /// Held while a worker is picked, so that a burst sees its own load. It breaks ties in turn.
    picks: Mutex<usize>,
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
        Ok(Self(Arc::new(Shared { members, probed, picks: Mutex::default() })))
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

    /// The least loaded decode worker that computes the bits of `fingerprint`, if one is given.
    async fn decode(&self, fingerprint: Option<&Fingerprint>) -> Result<Lease, ApiError> {
        let (mut probed, deadline) = (self.0.probed.subscribe(), Instant::now() + OUTAGE_PATIENCE);
        loop {
            if let Some((lease, _)) = self.pick(Role::Decode, fingerprint, 1) {
                return Ok(lease);
            }
            if tokio::time::timeout_at(deadline, probed.changed()).await.is_err() {
                return Err(ApiError::Unavailable(self.outage()));
            }
        }
    }

    /// Adds `load` to the least loaded worker that fits, and gives the addresses of all, best first.
    fn pick(
        &self,
        role: Role,
        fingerprint: Option<&Fingerprint>,
        load: usize,
    ) -> Option<(Lease, Vec<String>)> {
        let mut picks = self.0.picks.lock();
        let mut fitting: Vec<_> = self.of(role).filter_map(|member| member.lease()).collect();
        fitting
            .retain(|lease| fingerprint.is_none_or(|wanted| *wanted == lease.status.fingerprint));
        fitting.sort_by_cached_key(|lease| lease.member.rank());
        let addresses = fitting.iter().map(|lease| lease.member.address.clone()).collect();
        *picks += 1;
        Some((fitting.into_iter().next()?.loaded(load, *picks), addresses))
    }

    fn of(&self, role: Role) -> impl Iterator<Item = &Arc<Member>> {
        self.members().iter().filter(move |member| member.role == role)
    }

    fn outage(&self) -> String {
        self.of(Role::Decode).map(|member| member.describe()).collect::<Vec<_>>().join("; ")
    }
}
