//! Tries a decode worker's link to each prefill worker, before any request depends on it.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use baton_proto::{Link, Peer};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared, join_all},
};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::peers::Peers;

/// A status waits this long for a first trial, so that a router knows a new worker's links at once.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(2);
const FORGET_AFTER: Duration = Duration::from_secs(60);
const MOST_PEERS: usize = 1024;

/// `None` if the peer was silent, which says nothing of the link.
pub type Outcome = Option<Result<(), String>>;

/// The link trials of each prefill worker, by its address and incarnation.
#[derive(Default)]
pub struct Links(Mutex<HashMap<(String, u64), Trials>>);

struct Trials {
    latest: Shared<BoxFuture<'static, Outcome>>,
    began: Instant,
    /// What counts while the latest trial is under way.
    earlier: Outcome,
    asked_for: Instant,
}

impl Links {
    /// What is known of the links to `named`. One that has not worked yet is tried again.
    pub async fn to(&self, named: &[Peer], peers: &Arc<Peers>) -> Vec<Link> {
        self.0.lock().retain(|_, trials| trials.asked_for.elapsed() < FORGET_AFTER);
        let link = async |Peer { address, incarnation }: &Peer| {
            let (latest, earlier, patience) = self.renew(address, *incarnation, peers)?;
            let outcome = timeout(patience, latest).await.unwrap_or(earlier)?;
            Some(Link {
                address: address.clone(),
                incarnation: *incarnation,
                problem: outcome.err(),
            })
        };
        join_all(named.iter().take(MOST_PEERS).map(link)).await.into_iter().flatten().collect()
    }

    /// The latest trial, the outcome before it, and how long to wait for it.
    fn renew(
        &self,
        address: &str,
        incarnation: u64,
        peers: &Arc<Peers>,
    ) -> Option<(Shared<BoxFuture<'static, Outcome>>, Outcome, Duration)> {
        let start = |earlier| {
            let task = tokio::spawn(peers.clone().try_link(address.into()));
            let latest = task.map(|outcome| outcome.ok().flatten()).boxed().shared();
            Trials { latest, began: Instant::now(), earlier, asked_for: Instant::now() }
        };
        let mut all = self.0.lock();
        let key = (address.into(), incarnation);
        if all.len() >= MOST_PEERS && !all.contains_key(&key) {
            return None;
        }
        let mut patience = Duration::ZERO;
        let trials = all.entry(key).or_insert_with(|| {
            patience = FIRST_PATIENCE;
            start(None)
        });
        trials.asked_for = Instant::now();
        let failed =
            trials.latest.clone().now_or_never().filter(|outcome| *outcome != Some(Ok(())));
        if let Some(outcome) = failed.filter(|_| trials.began.elapsed() > RETRY_AFTER) {
            *trials = start(outcome);
        }
        Some((trials.latest.clone(), trials.earlier.clone(), patience))
    }
}
