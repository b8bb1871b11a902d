//! The ranks of one worker, which live and fail together.
//!
//! An NCCL gather waits for its peers for ever, and a thread that waits for it is stuck in the
//! driver. So a watchdog gives each step a deadline, and at any failure all ranks are aborted.

use std::{
    io::{self, Write},
    sync::{Arc, Weak, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use super::{exchange::Transfer, gpu::Result, nccl::Communicator, stream::Stream};
use crate::BackendError;

const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// NCCL may take this many times a step's deadline to find its way between the GPUs.
const SETUP_FACTOR: u32 = 3;
const ADVICE: &str = "if the cards cannot reach each other over PCIe, turn off ACS and the IOMMU \
                      (or boot with iommu=pt), or set NCCL_P2P_DISABLE=1";

/// One rank's place in its group.
pub struct GroupRank {
    group: Arc<Group>,
    rank: usize,
}

struct Group {
    ordinals: Vec<i32>,
    deadline: Duration,
    /// Each is taken when it is aborted.
    communicators: Vec<Arc<Mutex<Option<Communicator>>>>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// For each rank that has not seen its gathers end, when it began to launch them.
    busy_since: Vec<Option<Instant>>,
    /// How many times each rank has come to [`GroupRank::meet`].
    arrivals: Vec<u64>,
    failure: Option<(String, Instant)>,
    aborts: Vec<JoinHandle<()>>,
}

impl GroupRank {
    /// One for each GPU. A step with gathers may last as long as `deadline`.
    pub fn among(ordinals: Vec<i32>, deadline: Duration) -> Result<Vec<Self>> {
        let ranks = ordinals.len();
        let communicators = connect(ordinals.clone(), deadline.saturating_mul(SETUP_FACTOR))?;
        let communicators = communicators.into_iter().map(|own| Arc::new(Some(own).into()));
        let state =
            State { busy_since: vec![None; ranks], arrivals: vec![0; ranks], ..State::default() };
        let group = Arc::new(Group {
            ordinals,
            deadline,
            communicators: communicators.collect(),
            state: state.into(),
            changed: Condvar::new(),
        });
        let watched = Arc::downgrade(&group);
        spawn("nccl-watchdog", move || watch(&watched))?;
        Ok((0..ranks).map(|rank| Self { group: group.clone(), rank }).collect())
    }

    pub fn ranks(&self) -> usize {
        self.group.ordinals.len()
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Waits for all ranks. A driver call that allocates or loads may wait for another GPU's
    /// gather, which waits for this rank's, so none may be under way once a gather is launched.
    pub fn meet(&self) -> Result<()> {
        let group = &self.group;
        let mut state = group.state.lock();
        state.arrivals[self.rank] += 1;
        group.changed.notify_all();
        let absent =
            |state: &State| state.arrivals.iter().position(|&n| n < state.arrivals[self.rank]);
        let must_wait = |state: &mut State| state.failure.is_none() && absent(state).is_some();
        group.changed.wait_while_for(&mut state, must_wait, group.deadline);
        if let Some(rank) = absent(&state) {
            let gpu = group.ordinals[rank];
            let deadline = group.deadline;
            group.fail(&mut state, format!("card {gpu} did not reach a gather in {deadline:?}"));
        }
        state.check()
    }

    /// Starts the deadline of the gathers that are about to be launched.
    pub fn begin_gathers(&self) -> Result<()> {
        let mut state = self.group.state.lock();
        state.check()?;
        state.busy_since[self.rank].get_or_insert_with(Instant::now);
        Ok(())
    }

    /// Aborted gathers end without an error and without their data, so this must follow each wait.
    pub fn end_gathers(&self) -> Result<()> {
        let mut state = self.group.state.lock();
        state.busy_since[self.rank] = None;
        state.check()
    }

    pub fn transfer(&self, transfer: Transfer, stream: &Stream) -> Result<()> {
        match &*self.group.communicators[self.rank].lock() {
            Some(communicator) => communicator.transfer(transfer, stream),
            None => Err(BackendError::RankLost),
        }
    }

    /// Aborts all ranks, and gives the first reason that any of them had.
    pub fn fail(&self, error: &BackendError) -> BackendError {
        let mut state = self.group.state.lock();
        let gpu = self.group.ordinals[self.rank];
        self.group.fail(&mut state, format!("card {gpu} failed: {error}"));
        state.check().err().unwrap_or(BackendError::RankLost)
    }
}

impl State {
    fn check(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |(why, _)| Err(BackendError::Cuda(why.clone())))
    }
}

impl Group {
    fn fail(&self, state: &mut State, why: String) {
        if state.failure.is_some() {
            return;
        }
        state.failure = Some((why, Instant::now()));
        self.changed.notify_all();
        // Each abort waits for the others, so each has a thread. If one cannot be had, or its rank
        // is stuck inside NCCL, the watchdog ends the process.
        for communicator in &self.communicators {
            let communicator = communicator.clone();
            let abort = move || {
                let taken = communicator.lock().take();
                taken.into_iter().for_each(Communicator::abort);
            };
            state.aborts.extend(spawn("nccl-abort", abort));
        }
    }

    fn check_deadline(&self) {
        let mut state = self.state.lock();
        let is_late = |since: &Instant| since.elapsed() > self.deadline;
        if !state.busy_since.iter().flatten().any(is_late) {
            return;
        }
        if let Some((why, _)) = state.failure.as_ref().filter(|(_, since)| is_late(since)) {
            // A thread that is stuck in the driver can be neither woken nor joined.
            let _ = writeln!(io::stderr(), "NCCL cannot be aborted, so the process ends: {why}");
            std::process::abort();
        }
        let gpus = &self.ordinals;
        let deadline = self.deadline;
        let why = format!("a step on cards {gpus:?} did not end in {deadline:?}; {ADVICE}");
        self.fail(&mut state, why);
    }
}

impl Drop for Group {
    /// The process must not exit while NCCL is still freeing its memory.
    fn drop(&mut self) {
        let start = Instant::now();
        let aborts = &self.state.get_mut().aborts;
        while !aborts.iter().all(JoinHandle::is_finished) && start.elapsed() < self.deadline {
            thread::sleep(Duration::from_millis(5));
        }
    }
}

fn watch(group: &Weak<Group>) {
    while group.upgrade().inspect(|group| group.check_deadline()).is_some() {
        thread::sleep(WATCH_INTERVAL);
    }
}

fn connect(ordinals: Vec<i32>, deadline: Duration) -> Result<Vec<Communicator>> {
    let late = format!("NCCL did not connect cards {ordinals:?} in {deadline:?}; {ADVICE}");
    let (sender, connected) = mpsc::sync_channel(1);
    spawn("nccl-init", move || drop(sender.send(Communicator::among(&ordinals))))?;
    connected.recv_timeout(deadline).unwrap_or(Err(BackendError::Cuda(late)))
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(work).map_err(BackendError::Thread)
}
