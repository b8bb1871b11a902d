//! A worker's state, as its probes and the comparison with the others have found it.

use std::sync::Arc;

use baton_proto::WorkerStatus;

use super::agreement::{Member, Standing};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WorkerState {
    /// The worker has never been ready.
    #[default]
    Starting,
    Ready,
    /// The worker is given no new request, and its replies move to others if they can.
    Draining,
    Down,
}

impl WorkerState {
    fn name(self) -> &'static str {
        ["starting", "ready", "draining", "down"][self as usize]
    }

    pub fn answers(self) -> bool {
        matches!(self, Self::Ready | Self::Draining)
    }
}

#[derive(Clone, Default)]
pub struct Health {
    pub state: WorkerState,
    /// Why the worker is not ready.
    pub problem: Option<String>,
    /// How it compares with the other workers.
    standing: Standing,
    /// An administrator has drained it through this router.
    is_retired: bool,
    /// The status that the worker gave when it was last ready.
    pub status: Option<Arc<WorkerStatus>>,
    /// An RPC to the worker has failed since the last probe.
    pub(super) suspect: bool,
    /// The worker has left the set, and only replies that cannot move still use it.
    pub(super) removed: bool,
    /// How often the worker has gone down.
    pub(super) outages: u64,
}

impl Health {
    pub fn is_mismatched(&self) -> bool {
        self.state == WorkerState::Ready && matches!(self.standing, Standing::Mismatched(_))
    }

    pub fn takes_requests(&self) -> bool {
        self.state == WorkerState::Ready && !self.is_mismatched()
    }

    pub fn state_name(&self) -> &'static str {
        if self.is_mismatched() { "mismatched" } else { self.state.name() }
    }

    pub fn problem(&self) -> Option<&str> {
        match &self.standing {
            Standing::Impaired(why) | Standing::Mismatched(why)
                if self.state == WorkerState::Ready =>
            {
                Some(why)
            }
            _ => self.problem.as_deref(),
        }
    }

    pub(super) fn set_retired(&mut self, is_retired: bool) {
        self.is_retired = is_retired;
    }

    pub(super) fn set_standing(&mut self, standing: Standing) {
        self.standing = standing;
    }

    pub(super) fn member(&self, address: &str) -> Option<Member> {
        let status = self.status.clone()?;
        Some(Member {
            address: address.into(),
            status,
            answers: self.state.answers(),
            is_retired: self.is_retired,
        })
    }

    pub(super) fn take(&mut self, answer: Result<Arc<WorkerStatus>, String>) {
        match answer {
            Ok(status) => {
                self.state =
                    if status.draining { WorkerState::Draining } else { WorkerState::Ready };
                self.is_retired &= status.draining;
                self.problem = None;
                self.suspect = false;
                self.status = Some(status);
            }
            Err(problem) => {
                self.problem = Some(problem);
                if self.state.answers() {
                    self.state = WorkerState::Down;
                    self.outages += 1;
                }
            }
        }
    }
}
