//! Finds the worker to blame when two have computed the same thing differently.

use std::sync::Arc;

use baton_proto::{Diagnosis, Role, WorkerStatus};
use baton_records::{CheckKind, CheckOutcome, CheckRecord, Verdict};
use futures::future::join_all;

use super::{Cluster, RemoteWorker};

impl Cluster {
    /// Has the workers of a mismatch tested, and audits what came of it. Returns once a faulty one
    /// is out of service. The inquiry goes on if its caller is cancelled.
    pub async fn investigate(
        &self,
        request_id: &str,
        kind: CheckKind,
        workers: Vec<Arc<WorkerStatus>>,
        detail: String,
    ) {
        let ids = workers.iter().map(|worker| worker.id.clone()).collect();
        let mut record = CheckRecord::new(request_id, kind, CheckOutcome::Mismatch, ids, detail);
        let cluster = self.clone();
        let inquiry = tokio::spawn(async move {
            record.verdicts = cluster.examine(workers).await;
            tracing::error!(
                request_id = record.request_id,
                kind = kind.name(),
                detail = record.detail,
                "a check has mismatched: {}",
                record.conclusion()
            );
            cluster.recorder().record_check(record);
        });
        let _ = inquiry.await;
    }

    /// Whether a worker that met a logit that is not finite, or one that computed its pages, has
    /// turned out faulty. Otherwise the model is to blame.
    pub(super) async fn finds_fault(&self, worker: Arc<WorkerStatus>) -> bool {
        let cluster = self.clone();
        let verdicts = tokio::spawn(async move { cluster.examine(vec![worker]).await }).await;
        verdicts.is_ok_and(|all| all.iter().any(|verdict| verdict.fault.is_some()))
    }

    /// Any prefill worker may have computed a decode worker's pages, so all are suspects.
    async fn examine(&self, mut suspects: Vec<Arc<WorkerStatus>>) -> Vec<Verdict> {
        let ready = self.of(Role::Prefill).filter_map(|worker| worker.assign());
        suspects.extend(ready.map(|assignment| assignment.status.clone()));
        suspects.sort_by_key(|worker| (worker.id.clone(), worker.incarnation));
        suspects.dedup_by_key(|worker| worker.incarnation);
        let verdicts = join_all(suspects.iter().map(|suspect| self.test(suspect))).await;

        let mut judged = suspects.iter().zip(&verdicts);
        if judged.any(|(worker, own)| worker.role() == Role::Prefill && own.fault.is_some()) {
            join_all(self.of(Role::Decode).map(purge)).await;
        }
        verdicts
    }

    async fn test(&self, suspect: &WorkerStatus) -> Verdict {
        let is_suspect = |worker: &&Arc<RemoteWorker>| {
            worker.health().status.is_some_and(|own| own.incarnation == suspect.incarnation)
        };
        let diagnosis = match self.workers().iter().find(is_suspect) {
            Some(worker) => worker.diagnose().await,
            None => Err("it has restarted or left since".into()),
        };
        let Diagnosis { fault, doubt } =
            diagnosis.unwrap_or_else(|why| Diagnosis { fault: None, doubt: Some(why) });
        Verdict { worker: suspect.id.clone(), fault, doubt }
    }
}

/// Drops what a faulty prefill worker may have sent. The replies go on from nothing.
async fn purge(decode: Arc<RemoteWorker>) {
    if let Err(error) = decode.purge().await {
        let worker = decode.id();
        tracing::error!(worker, error, "pages of a faulty prefill worker may be left; flush it");
    }
}
