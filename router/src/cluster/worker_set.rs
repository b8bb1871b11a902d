//! The router's workers: those that the settings name, directly or through DNS, and those that an
//! administrator adds.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use baton_proto::{Credentials, Peer, Role};
use parking_lot::Mutex;
use tokio::{net::lookup_host, sync::watch, time::timeout};

use super::{
    RemoteWorker,
    agreement::{Agreement, Member, Standing},
    health::Health,
};

const MOST_WORKERS: usize = 1024;
const RESOLVE_EVERY: Duration = Duration::from_secs(2);
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct WorkerSet {
    workers: Mutex<Arc<[Arc<RemoteWorker>]>>,
    /// Notified whenever a worker has been probed.
    pub probed: watch::Sender<()>,
    agreement: Mutex<Agreement>,
    credentials: Credentials,
    model_digest: String,
    own: Weak<Self>,
}

impl WorkerSet {
    pub fn new(credentials: Credentials, model_digest: String) -> Arc<Self> {
        Arc::new_cyclic(|own| Self {
            own: own.clone(),
            agreement: Mutex::default(),
            workers: Mutex::default(),
            probed: watch::Sender::new(()),
            credentials,
            model_digest,
        })
    }

    pub fn workers(&self) -> Arc<[Arc<RemoteWorker>]> {
        self.workers.lock().clone()
    }

    /// Adding a worker that is already in the set changes nothing.
    pub fn add(&self, role: Role, address: &str) -> Result<Arc<RemoteWorker>, String> {
        let mut workers = self.workers.lock();
        match workers.iter().find(|worker| worker.address == address) {
            Some(known) if known.role == role => return Ok(known.clone()),
            Some(known) => {
                return Err(format!("{address} is listed as a {} worker", known.role.name()));
            }
            None if workers.len() >= MOST_WORKERS => {
                return Err(format!("a router takes at most {MOST_WORKERS} workers"));
            }
            None => {}
        }
        let worker = Arc::new(RemoteWorker::new(
            role,
            address,
            &self.credentials,
            &self.model_digest,
            self.own.clone(),
        )?);
        tokio::spawn(worker.clone().keep_probing(self.probed.clone()));
        *workers = workers.iter().chain([&worker]).cloned().collect();
        Ok(worker)
    }

    pub fn remove(&self, address: &str) {
        let mut workers = self.workers.lock();
        let (gone, kept): (Vec<_>, Vec<_>) =
            workers.iter().cloned().partition(|worker| worker.address == address);
        *workers = kept.into();
        drop(workers);
        for worker in gone {
            tracing::info!("{} worker {} is no longer used", worker.role.name(), worker.id());
            worker.remove();
        }
        self.judge(&mut self.agreement.lock(), None);
    }

    pub fn set_retired(&self, worker: &RemoteWorker, is_retired: bool) {
        self.update(worker, |health| health.set_retired(is_retired));
    }

    pub(super) fn note_serving(&self) {
        self.agreement.lock().has_served = true;
    }

    /// The prefill workers that decode workers are to try their links to.
    pub(super) fn prefill_peers(&self) -> Vec<Peer> {
        let peer = |worker: &Arc<RemoteWorker>| {
            let Health { state, status, .. } = worker.health();
            let status = status.filter(|_| worker.role == Role::Prefill && state.answers())?;
            Some(Peer { address: worker.address.clone(), incarnation: status.incarnation })
        };
        self.workers().iter().filter_map(peer).collect()
    }

    /// Changes a worker's health together with its standing, so that it is never ready unjudged.
    pub(super) fn update(&self, worker: &RemoteWorker, change: impl Fn(&mut Health)) {
        let mut agreement = self.agreement.lock();
        let before = worker.health();
        let mut after = before.clone();
        change(&mut after);
        let [before, after] = [before, after].map(|health| health.member(&worker.address));
        let standing = if before == after { None } else { self.judge(&mut agreement, after) };
        worker.change(|health| {
            change(health);
            if let Some(standing) = standing {
                health.set_standing(standing);
            }
        });
    }

    /// Sets each worker's standing, but for that of the worker that is `changing`, which it gives.
    fn judge(&self, agreement: &mut Agreement, changing: Option<Member>) -> Option<Standing> {
        let is_changing = |worker: &RemoteWorker| {
            changing.as_ref().is_some_and(|own| own.address == worker.address)
        };
        let member = |worker: &Arc<RemoteWorker>| {
            let member = if is_changing(worker) {
                changing.clone()
            } else {
                worker.health().member(&worker.address)
            };
            Some((worker.clone(), member?))
        };
        let (workers, members): (Vec<_>, Vec<_>) = self.workers().iter().filter_map(member).unzip();
        let mut own = None;
        for (worker, standing) in workers.iter().zip(agreement.judge(&members)) {
            match is_changing(worker) {
                true => own = Some(standing),
                false => worker.change(|health| health.set_standing(standing)),
            }
        }
        own
    }

    /// Adds the worker at `address`. If that is a DNS name, the set follows its addresses from now
    /// on.
    pub async fn follow(self: &Arc<Self>, role: Role, address: &str) -> Result<(), String> {
        if address.parse::<SocketAddr>().is_ok() {
            return self.add(role, address).map(drop);
        }
        baton_proto::connect(address, &self.credentials)
            .map_err(|error| error.message().to_owned())?;
        let worker_set = self.clone();
        let name = address.to_owned();
        let mut listed = BTreeSet::new();
        if let Err(error) = worker_set.resolve(role, &name, &mut listed).await {
            tracing::warn!(name, error, "a name of workers has no address yet");
        }
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(RESOLVE_EVERY).await;
                let _ = worker_set.resolve(role, &name, &mut listed).await;
            }
        });
        Ok(())
    }

    /// Resolves `name`, and acts only on changes to its addresses, so that a worker that an
    /// administrator removed stays out.
    async fn resolve(
        &self,
        role: Role,
        name: &str,
        listed: &mut BTreeSet<String>,
    ) -> Result<(), String> {
        let answer = timeout(RESOLVE_TIMEOUT, lookup_host(name))
            .await
            .unwrap_or_else(|late| Err(late.into()));
        let (now, result) = match answer.map(Vec::from_iter) {
            Ok(found) => {
                // A host with both IPv4 and IPv6 addresses is one worker.
                let wants_v4 = found.iter().any(SocketAddr::is_ipv4);
                (
                    found
                        .iter()
                        .filter(|own| own.is_ipv4() == wants_v4)
                        .map(SocketAddr::to_string)
                        .collect(),
                    Ok(()),
                )
            }
            // The name may have gone, or only the DNS server. Workers that still answer are kept.
            Err(error) => {
                let silent = |address: &String| {
                    self.workers().iter().any(|worker| {
                        worker.address == *address && !worker.health().state.answers()
                    })
                };
                (
                    BTreeSet::from_iter(listed.iter().filter(|address| !silent(address)).cloned()),
                    Err(error.to_string()),
                )
            }
        };
        for address in listed.difference(&now) {
            self.remove(address);
        }
        for refusal in now.difference(listed).filter_map(|address| self.add(role, address).err()) {
            tracing::warn!(name, "{refusal}");
        }
        *listed = now;
        result
    }
}
