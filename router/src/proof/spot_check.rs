//! Has a share of replies computed again by another worker, in one teacher-forced pass.

use std::{sync::Arc, time::Duration};

use baton_proto::{Sampling, ScoreRequest, WorkerStatus, describe, score_request::Kind};
use baton_records::{Capture, CheckKind, CheckOutcome, CheckRecord, ChoiceRecord, Drawn, Order};
use futures::{StreamExt, stream};
use tokio::{
    sync::mpsc::{Receiver, Sender, channel},
    time::timeout,
};
use tonic::Code;

use super::allowance::{Allowance, Grant};
use crate::cluster::{Cluster, Course};

/// Under a load that leaves no time for checks, a longer queue would only hold stale ones.
const MOST_WAITING: usize = 256;
const WAITING_BYTES: usize = 128 << 20;
const AT_ONCE: usize = 4;
/// Replies that look wrong are checked before their turn, by up to this many checks.
const MOST_DEBT: f64 = 16.0;
/// A busy worker may never get to a check.
const PATIENCE: Duration = Duration::from_secs(600);

/// Chooses the replies to be checked.
pub struct Picker {
    turns: Turns,
    allowance: Allowance,
    suspicious: Sender<Due>,
    ordinary: Sender<Due>,
}

/// Each reply earns its share of a check. Unlike a draw, that bounds the cost of any stretch.
struct Turns {
    share: f64,
    credit: f64,
}

pub struct SpotChecks {
    suspicious: Receiver<Due>,
    ordinary: Receiver<Due>,
}

struct Due {
    request_id: String,
    course: Course,
    _grant: Grant,
}

impl Turns {
    fn is_due(&mut self, looks_wrong: bool) -> bool {
        self.credit += self.share;
        let least = if looks_wrong { 1.0 - MOST_DEBT } else { 1.0 };
        let is_due = self.share > 0.0 && self.credit >= least;
        self.credit -= f64::from(u8::from(is_due));
        is_due
    }
}

impl Picker {
    /// Gives the record of a check that is due, and for which the queue has no space.
    pub fn offer(
        &mut self,
        request_id: &str,
        choice: &ChoiceRecord,
        course: Course,
    ) -> Option<CheckRecord> {
        let looks_wrong = choice.has_loop || choice.has_leak;
        if choice.logits_hash.is_none() || !self.turns.is_due(looks_wrong) {
            return None;
        }
        let queue = if looks_wrong { &self.suspicious } else { &self.ordinary };
        let grant = self.allowance.take(course.held_bytes());
        let due = grant.map(|_grant| Due { request_id: request_id.into(), course, _grant });
        let is_queued = due.is_some_and(|due| queue.try_send(due).is_ok());
        (!is_queued).then(|| skipped(request_id, "too many checks were waiting".into()))
    }
}

impl SpotChecks {
    pub fn new(share: f64) -> (Picker, Self) {
        let [suspicious, ordinary] = [(); 2].map(|()| channel(MOST_WAITING));
        let picker = Picker {
            turns: Turns { share, credit: 0.0 },
            allowance: Allowance::of(WAITING_BYTES),
            suspicious: suspicious.0,
            ordinary: ordinary.0,
        };
        (picker, Self { suspicious: suspicious.1, ordinary: ordinary.1 })
    }

    pub async fn run(mut self, cluster: Cluster) {
        let due = stream::poll_fn(|context| match self.suspicious.poll_recv(context) {
            std::task::Poll::Pending => self.ordinary.poll_recv(context),
            ready => ready,
        });
        due.for_each_concurrent(AT_ONCE, |due| check(&cluster, due)).await;
    }
}

async fn check(cluster: &Cluster, Due { request_id, course, _grant }: Due) {
    let Course { capture: Capture { order, reply }, authors, cache_salt, .. } = course;
    let Order { prompt, seed, rules } = order;
    let request = ScoreRequest {
        request_id: request_id.clone(),
        first: prompt.len() as u64,
        tokens: [prompt, Drawn::tokens(&reply)].concat(),
        cache_salt,
        kind: Some(Kind::Sampling(Sampling { seed, ..rules.sampling.clone() })),
        background: true,
        claim: None,
    };
    let is_impartial = |other: &WorkerStatus| {
        authors.iter().all(|own| own.id != other.id && own.fingerprint == other.fingerprint)
    };
    let skip = |why| cluster.recorder().record_check(skipped(&request_id, why));
    let Some(scorer) = cluster.scorer(&request, is_impartial) else {
        return skip("no other worker with its fingerprint was ready".into());
    };
    let workers = Vec::from_iter(authors.iter().chain([scorer.status()]).map(Arc::clone));
    let id = &scorer.status().id;

    let difference = match timeout(PATIENCE, scorer.score(request)).await {
        Ok(Ok(forced)) => {
            let forced = Vec::from_iter(forced.iter().map(Drawn::from));
            let first = Drawn::first_unconfirmed(&reply, &forced, &rules);
            first.map(|at| format!("{id} computes token {at} of the reply otherwise"))
        }
        Ok(Err(status)) if status.code() == Code::DataLoss => {
            Some(format!("{id} found that {}", describe(&status)))
        }
        Ok(Err(status)) => return skip(format!("{id} gave it up: {}", describe(&status))),
        Err(_) => return skip(format!("{id} had no time for it")),
    };
    match difference {
        Some(detail) => {
            cluster.investigate(&request_id, CheckKind::SpotCheck, workers, detail).await
        }
        None => cluster.recorder().record_check(CheckRecord::new(
            &request_id,
            CheckKind::SpotCheck,
            CheckOutcome::Match,
            workers.iter().map(|worker| worker.id.clone()).collect(),
            format!("{id} computes the same logits for all {} tokens", reply.len()),
        )),
    }
}

fn skipped(request_id: &str, why: String) -> CheckRecord {
    CheckRecord::new(request_id, CheckKind::SpotCheck, CheckOutcome::Skipped, Vec::new(), why)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_that_look_wrong_come_first_and_within_the_share() {
        let due = |share, looks_wrong: fn(&usize) -> bool| {
            let mut turns = Turns { share, credit: 0.0 };
            Vec::from_iter((0..4096).filter(|at| turns.is_due(looks_wrong(at))))
        };
        assert_eq!(due(1.0 / 1024.0, |_| false), [1023, 2047, 3071, 4095]);
        assert_eq!(due(1.0 / 1024.0, |at| [5, 6].contains(at)), [5, 6, 3071, 4095]);
        assert_eq!(due(1.0 / 1024.0, |_| true).len(), 16 + 4);
        assert_eq!([0.0, 1.0].map(|share| due(share, |at| at % 2 == 0).len()), [0, 4096]);
    }
}
