//! One worker, as the router sees it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use baton_proto::{
    ClusterToken, Connection, MetricsRequest, Role, StatusRequest, WorkerStatus,
    worker_client::WorkerClient,
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};
use tonic::{Response, Status};

use crate::error::StartError;

const PROBE_READY: Duration = Duration::from_millis(1000);
const PROBE_OTHERS: Duration = Duration::from_millis(100);
/// A worker that takes this long to answer is frozen or out of reach.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Member {
    pub role: Role,
    pub address: String,
    token: ClusterToken,
    model_digest: String,
    connection: Mutex<Connection>,
    health: watch::Sender<Health>,
    probe_now: Notify,
    /// Replies on a decode worker, and prompt tokens on a prefill worker.
    load: AtomicUsize,
    last_pick: AtomicUsize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It has never been ready.
    Starting,
    Ready,
    Down,
}

#[derive(Clone)]
pub struct Health {
    pub state: State,
    /// Why it is not ready.
    pub problem: Option<String>,
    /// From when it was last ready.
    pub status: Option<Arc<WorkerStatus>>,
    /// A call to it has failed since the last probe.
    suspect: bool,
    outages: u64,
}

/// A share of a worker's load, given back when this is dropped.
pub struct Lease {
    pub member: Arc<Member>,
    pub status: Arc<WorkerStatus>,
    outages: u64,
    load: usize,
}

impl Member {
    pub(super) fn new(
        role: Role,
        address: &str,
        token: &ClusterToken,
        model_digest: &str,
    ) -> Result<Self, StartError> {
        let connection = baton_proto::connect(address, token);
        let connection = connection.map_err(|error| StartError::Address(error.message().into()))?;
        let health = Health {
            state: State::Starting,
            problem: None,
            status: None,
            suspect: false,
            outages: 0,
        };
        Ok(Self {
            role,
            address: address.into(),
            token: token.clone(),
            model_digest: model_digest.into(),
            connection: Mutex::new(connection),
            health: watch::Sender::new(health),
            probe_now: Notify::new(),
            load: AtomicUsize::new(0),
            last_pick: AtomicUsize::new(0),
        })
    }

    pub fn health(&self) -> Health {
        self.health.borrow().clone()
    }

    /// Its address stands in until it has told its name.
    pub fn id(&self) -> String {
        self.health().status.map_or_else(|| self.address.clone(), |status| status.id.clone())
    }

    pub fn describe(&self) -> String {
        let Health { state, problem, .. } = self.health();
        let state = match state {
            State::Starting => "starting",
            State::Ready => "ready",
            State::Down => "down",
        };
        let why = problem.map(|problem| format!(": {problem}")).unwrap_or_default();
        format!("{} worker {} is {state}{why}", self.role.name(), self.id())
    }

    /// Asks a worker that is ready for its present status. Others are being asked anyway.
    pub async fn refresh(&self) {
        if self.health().state == State::Ready {
            self.probe().await;
        }
    }

    pub async fn metrics(&self) -> Option<String> {
        (self.health().state == State::Ready).then_some(())?;
        let mut client = WorkerClient::new(self.connection());
        Some(self.ask(client.get_metrics(MetricsRequest {})).await.ok()?.text)
    }

    pub(super) fn connection(&self) -> Connection {
        self.connection.lock().clone()
    }

    pub(super) fn lease(self: &Arc<Self>) -> Option<Lease> {
        let Health { state, status, suspect, outages, .. } = self.health();
        let status = status.filter(|_| state == State::Ready && !suspect)?;
        Some(Lease { member: self.clone(), status, outages, load: 0 })
    }

    /// Lower is better.
    pub(super) fn rank(&self) -> (usize, usize) {
        (self.load.load(Relaxed), self.last_pick.load(Relaxed))
    }

    /// Gives it no new work until it has answered a probe.
    pub(super) fn suspect(&self) {
        self.health.send_modify(|health| health.suspect = true);
        self.probe_now.notify_one();
    }

    pub(super) async fn keep_probing(self: Arc<Self>, probed: watch::Sender<()>) {
        loop {
            self.probe().await;
            probed.send_replace(());
            let pause =
                if self.health().state == State::Ready { PROBE_READY } else { PROBE_OTHERS };
            let _ = timeout(pause, self.probe_now.notified()).await;
        }
    }

    async fn probe(&self) {
        let mut client = WorkerClient::new(self.connection());
        let answer = self.ask(client.get_status(StatusRequest {})).await;
        let before = self.health().state;
        self.health.send_modify(|health| match answer.and_then(|status| self.usable(status)) {
            Ok(status) => {
                (health.state, health.problem, health.suspect) = (State::Ready, None, false);
                health.status = Some(Arc::new(status));
            }
            Err(problem) => {
                health.problem = Some(problem);
                if health.state == State::Ready {
                    (health.state, health.outages) = (State::Down, health.outages + 1);
                }
            }
        });
        match (before, self.health().state) {
            (State::Ready, State::Down) => tracing::warn!("{}", self.describe()),
            (State::Down, State::Ready) => tracing::info!("{}", self.describe()),
            _ => {}
        }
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
            // A connection to a host that was cut off may never notice.
            if let Ok(fresh) = baton_proto::connect(&self.address, &self.token) {
                *self.connection.lock() = fresh;
            }
            return Err(format!("it did not answer within {} s", ANSWER_TIMEOUT.as_secs()));
        };
        answer.map(Response::into_inner).map_err(|status| baton_proto::describe(&status))
    }
}

impl Lease {
    pub(super) fn loaded(mut self, load: usize, pick: usize) -> Self {
        self.member.load.fetch_add(load, Relaxed);
        self.member.last_pick.store(pick, Relaxed);
        self.load += load;
        self
    }

    /// Waits for `call`, unless the worker goes down first.
    pub(super) async fn while_up<T>(
        &self,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let mut health = self.member.health.subscribe();
        tokio::select! {
            biased;
            answer = call => answer,
            _ = health.wait_for(|health| health.outages != self.outages) => {
                Err(Status::unavailable("the worker went down"))
            }
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.member.load.fetch_sub(self.load, Relaxed);
    }
}
