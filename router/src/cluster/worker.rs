//! One worker, as the router sees it.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use baton_proto::{
    AdjustRequest, CacheChanges, Connection, Credentials, DiagnoseRequest, Diagnosis,
    FlushCacheRequest, MESSAGE_BYTES, MetricsRequest, Role, StatusRequest, WatchCacheRequest,
    WorkerStatus, check_client::CheckClient, worker_client::WorkerClient,
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};
use tonic::{Response, Status, Streaming};

use super::{
    cache_index::CacheIndex,
    health::{Health, WorkerState},
    worker_set::WorkerSet,
};

const PROBE_READY: Duration = Duration::from_millis(1000);
const PROBE_OTHERS: Duration = Duration::from_millis(100);
/// A worker that takes this long to answer is frozen or out of reach.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(120);
/// The load of a running request in tokens, besides the prompt tokens that it still needs computed.
pub const JOB_TOKENS: usize = 16;

pub struct RemoteWorker {
    pub role: Role,
    pub address: String,
    credentials: Credentials,
    model_digest: String,
    set: Weak<WorkerSet>,
    /// One for replies, and one for probes, which must not wait behind a flood of tokens.
    connections: Mutex<[Connection; 2]>,
    health: watch::Sender<Health>,
    probe_now: Notify,
    pub(super) cache_index: Mutex<CacheIndex>,
    /// The load in tokens that this router has assigned to the worker.
    load: AtomicUsize,
    /// The load in tokens that it had from other routers at the last probe.
    foreign_load: AtomicUsize,
}

/// A request's share of a worker's load, given back when this is dropped.
pub struct Assignment {
    pub worker: Arc<RemoteWorker>,
    pub status: Arc<WorkerStatus>,
    outages: u64,
    load: usize,
}

fn connect(address: &str, credentials: &Credentials) -> Result<[Connection; 2], Status> {
    Ok([baton_proto::connect(address, credentials)?, baton_proto::connect(address, credentials)?])
}

impl RemoteWorker {
    pub(super) fn new(
        role: Role,
        address: &str,
        credentials: &Credentials,
        model_digest: &str,
        set: Weak<WorkerSet>,
    ) -> Result<Self, String> {
        let connections =
            connect(address, credentials).map_err(|error| error.message().to_owned())?;
        Ok(Self {
            role,
            address: address.into(),
            credentials: credentials.clone(),
            model_digest: model_digest.into(),
            set,
            connections: Mutex::new(connections),
            health: watch::Sender::default(),
            probe_now: Notify::new(),
            load: AtomicUsize::new(0),
            foreign_load: AtomicUsize::new(0),
            cache_index: Mutex::default(),
        })
    }

    pub fn health(&self) -> Health {
        self.health.borrow().clone()
    }

    /// The worker's id, or its address until it has reported one.
    pub fn id(&self) -> String {
        self.health().status.map_or_else(|| self.address.clone(), |status| status.id.clone())
    }

    pub fn describe(&self) -> String {
        let health = self.health();
        let state = health.state_name();
        let why = health.problem().map(|problem| format!(": {problem}")).unwrap_or_default();
        format!("{} worker {} is {state}{why}", self.role.name(), self.id())
    }

    /// Probes the worker now, if it is up. One that is not is probed often anyway.
    pub async fn refresh(&self) {
        if self.health().state.answers() {
            self.probe(true).await;
        }
    }

    pub async fn metrics(&self) -> Option<String> {
        if !self.health().state.answers() {
            return None;
        }
        let mut client = self.prober();
        Some(self.ask(client.get_metrics(MetricsRequest {})).await.ok()?.text)
    }

    pub(super) fn connection(&self) -> Connection {
        self.connections.lock()[0].clone()
    }

    fn prober(&self) -> WorkerClient<Connection> {
        WorkerClient::new(self.connections.lock()[1].clone())
    }

    pub(super) fn assign(self: &Arc<Self>) -> Option<Assignment> {
        let health = self.health();
        let status =
            health.status.clone().filter(|_| health.takes_requests() && !health.suspect)?;
        Some(Assignment { worker: self.clone(), status, outages: health.outages, load: 0 })
    }

    pub(super) fn load(&self) -> usize {
        self.load.load(Relaxed).saturating_add(self.foreign_load.load(Relaxed))
    }

    pub async fn flush_cache(&self) -> Result<(), String> {
        self.flush(FlushCacheRequest { ends_requests: false }).await
    }

    /// Empties its cache, and has its running replies begin again without their pages.
    pub(super) async fn purge(&self) -> Result<(), String> {
        self.flush(FlushCacheRequest { ends_requests: true }).await
    }

    async fn flush(&self, request: FlushCacheRequest) -> Result<(), String> {
        let mut client = WorkerClient::new(self.connection());
        within(FLUSH_TIMEOUT, client.flush_cache(request)).await.map(drop)
    }

    pub(super) async fn diagnose(&self) -> Result<Diagnosis, String> {
        let mut client = CheckClient::new(self.connection());
        let diagnosis = within(DIAGNOSIS_TIMEOUT, client.diagnose(DiagnoseRequest {})).await?;
        if diagnosis.fault.is_some() {
            self.suspect();
        }
        Ok(diagnosis)
    }

    pub async fn adjust(&self, request: AdjustRequest) -> Result<(), String> {
        self.ask(WorkerClient::new(self.connection()).adjust(request)).await?;
        self.refresh().await;
        Ok(())
    }

    /// Changes its health, and logs that if it shows.
    pub(super) fn change(&self, change: impl FnOnce(&mut Health)) {
        let before = self.health();
        self.health.send_modify(change);
        let now = self.health();
        let has_new_problem =
            now.problem() != before.problem() && now.problem().is_some() && now.state.answers();
        if has_new_problem || before.state == WorkerState::Ready && now.state == WorkerState::Down {
            tracing::warn!("{}", self.describe());
        } else if before.state_name() != now.state_name() && before.state != WorkerState::Starting {
            tracing::info!(target: baton_service::EVENT, "{}", self.describe());
        }
    }

    pub(super) fn remove(&self) {
        self.health.send_modify(|health| health.removed = true);
    }

    /// Gives the worker no new request until it has answered a probe.
    pub(super) fn suspect(&self) {
        self.health.send_modify(|health| health.suspect = true);
        self.probe_now.notify_one();
    }

    /// Probes the worker and follows its cache, until nothing else holds it.
    pub(super) async fn keep_probing(self: Arc<Self>, probed: watch::Sender<()>) {
        let mut changes = None;
        while Arc::strong_count(&self) > 1 {
            // A worker is given requests only once the router has its cache index.
            changes = match changes {
                None => self.watch_cache().await,
                open => open,
            };
            self.probe(changes.is_some()).await;
            probed.send_replace(());
            let is_ready = self.health().state.answers();
            changes = changes.filter(|_| is_ready);
            tokio::select! {
                () = self.probe_now.notified() => {}
                () = tokio::time::sleep(if is_ready { PROBE_READY } else { PROBE_OTHERS }) => {}
                () = self.follow(&mut changes), if changes.is_some() => {}
            }
        }
    }

    async fn watch_cache(&self) -> Option<Streaming<CacheChanges>> {
        let mut client =
            WorkerClient::new(self.connection()).max_decoding_message_size(4 * MESSAGE_BYTES);
        let mut changes = self.ask(client.watch_cache(WatchCacheRequest {})).await.ok()?;
        let all = timeout(FLUSH_TIMEOUT, changes.message()).await.ok()?.ok()??;
        self.cache_index.lock().apply(all);
        Some(changes)
    }

    /// Applies changes to the cache index until their stream ends.
    async fn follow(&self, changes: &mut Option<Streaming<CacheChanges>>) {
        while let Some(stream) = changes {
            match stream.message().await {
                Ok(Some(change)) => self.cache_index.lock().apply(change),
                _ => *changes = None,
            }
        }
    }

    async fn probe(&self, has_cache_index: bool) {
        let mut client = self.prober();
        let own_load = self.load.load(Relaxed);
        let Some(set) = self.set.upgrade() else { return };
        let prefill_workers =
            if self.role == Role::Decode { set.prefill_peers() } else { Vec::new() };
        let answer = self.ask(client.get_status(StatusRequest { prefill_workers })).await;
        if let Ok(WorkerStatus { jobs, queued_tokens, .. }) = answer {
            if !has_cache_index && !self.health().state.answers() {
                return;
            }
            let all =
                (jobs as usize).saturating_mul(JOB_TOKENS).saturating_add(queued_tokens as usize);
            self.foreign_load
                .store(all.saturating_sub(own_load.max(self.load.load(Relaxed))), Relaxed);
        }
        let answer = answer.and_then(|status| self.usable(status)).map(Arc::new);
        set.update(self, |health| health.take(answer.clone()));
    }

    fn usable(&self, status: WorkerStatus) -> Result<WorkerStatus, String> {
        if status.role() != self.role {
            Err(format!("it is a {} worker", status.role().name()))
        } else if status.model_digest != self.model_digest {
            Err("its model's config.json or tokenizer.json is not the router's".into())
        } else {
            status.fault.clone().map_or(Ok(status), Err)
        }
    }

    async fn ask<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, String> {
        let Ok(answer) = timeout(ANSWER_TIMEOUT, call).await else {
            // TCP may never notice that a host was cut off, so the connections are replaced.
            if let Ok(fresh) = connect(&self.address, &self.credentials) {
                *self.connections.lock() = fresh;
            }
            return Err(format!("it did not answer within {} s", ANSWER_TIMEOUT.as_secs()));
        };
        answer.map(Response::into_inner).map_err(|status| baton_proto::describe(&status))
    }
}

/// For calls that take long even on a sound worker.
async fn within<T>(
    patience: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, String> {
    let answer = timeout(patience, call).await.or(Err("it did not answer in time"))?;
    answer.map(Response::into_inner).map_err(|status| baton_proto::describe(&status))
}

impl Assignment {
    pub(super) fn set_load(&mut self, load: usize) {
        self.worker.load.fetch_add(load, Relaxed);
        self.worker.load.fetch_sub(std::mem::replace(&mut self.load, load), Relaxed);
    }

    /// Resolves once the worker is draining or has been removed.
    pub(super) async fn leaving(&self) {
        let is_leaving = |health: &Health| health.removed || health.state == WorkerState::Draining;
        let _ = self.worker.health.subscribe().wait_for(is_leaving).await;
    }

    /// Waits for `call`, unless the worker goes down first.
    pub(super) async fn while_up<T>(
        &self,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let mut health = self.worker.health.subscribe();
        tokio::select! {
            biased;
            answer = call => answer,
            _ = health.wait_for(|health| health.outages != self.outages) => {
                Err(Status::unavailable("the worker went down"))
            }
        }
    }
}

impl Drop for Assignment {
    fn drop(&mut self) {
        self.worker.load.fetch_sub(self.load, Relaxed);
    }
}
