//! The ranks of one worker. The first runs on the caller's thread, and each other on its own.

use std::{
    collections::VecDeque,
    iter::repeat_n,
    mem,
    ops::Range,
    sync::{
        Arc,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread,
};

use baton_kernels::{
    Backend, BackendError, Batch, Draw, Parallelism, Profiling, Shard, Split, Timing,
};

use super::{
    Executor, ModelRunner, StepOutput, StepPlan,
    rank_worker::{Order, RankWorker},
};
use crate::{Blueprint, LoadError, models::ModelBackend};

pub struct RankGroup<B: Backend> {
    all: Parallelism,
    leader: RankWorker<B>,
    leader_outputs: VecDeque<StepOutput>,
    followers: Vec<Follower>,
    shards: Vec<Shard>,
    /// What a pipeline's steps in flight seal, in the whole cache. Other layouts leave it empty.
    in_flight: VecDeque<Vec<Range<usize>>>,
    most_in_flight: usize,
}

struct Follower {
    /// Orders go in bundles, since each one wakes a thread.
    orders: SyncSender<Vec<Order>>,
    /// A failure comes at once.
    outputs: Receiver<Result<StepOutput, BackendError>>,
}

impl<B: Backend> RankGroup<B> {
    /// Loads each rank's share at once. `progress` is told how many bytes the first rank has read.
    pub fn load(
        blueprint: &Blueprint,
        backends: Vec<B>,
        progress: &mut dyn FnMut(u64),
    ) -> Result<Self, LoadError>
    where
        B: ModelBackend,
    {
        let all = Parallelism::new(blueprint.options.split, backends.len());
        let most_in_flight = blueprint.options.steps_in_flight();
        let load = |index, mut backend: B, progress: &mut dyn FnMut(u64)| {
            let model = blueprint.load_rank(&mut backend, index, Some(progress))?;
            backend.finish()?;
            Ok::<_, LoadError>(RankWorker::new(
                index,
                model,
                backend,
                index == 0 || all.split != Split::Tensor,
            ))
        };
        let mut backends = backends.into_iter();
        let first = backends.next().ok_or(BackendError::RankLost)?;
        thread::scope(|scope| {
            let start = |(index, backend)| scope.spawn(move || load(index, backend, &mut |_| ()));
            let others = Vec::from_iter((1..).zip(backends).map(start));
            let leader = load(0, first, progress)?;
            let mut followers = Vec::new();
            for other in others {
                followers.push(Follower::start(
                    other.join().or(Err(BackendError::RankLost))??,
                    most_in_flight,
                )?);
            }
            Ok(Self {
                all,
                leader,
                leader_outputs: VecDeque::new(),
                followers,
                shards: blueprint.rank_caches()?.into_iter().map(|own| own.shard).collect(),
                in_flight: VecDeque::new(),
                most_in_flight,
            })
        })
    }

    /// The followers are told first, since the leader's work may wait for theirs.
    fn tell(&mut self, mut orders_of: impl FnMut(usize) -> Vec<Order>) -> Result<(), BackendError> {
        for (rank, follower) in (1..).zip(&self.followers) {
            let orders = orders_of(rank);
            if !orders.is_empty() && follower.orders.send(orders).is_err() {
                let failure = follower.outputs.try_iter().find_map(Result::err);
                return Err(failure.unwrap_or(BackendError::RankLost));
            }
        }
        let answer = &mut |output| self.leader_outputs.push_back(output);
        orders_of(0).into_iter().try_for_each(|order| self.leader.obey(order, answer))
    }

    fn hear(&mut self) -> Result<Vec<StepOutput>, BackendError> {
        let own = self.leader_outputs.pop_front().ok_or(BackendError::RankLost);
        let hear = |follower: &Follower| follower.outputs.recv().or(Err(BackendError::RankLost))?;
        [own].into_iter().chain(self.followers.iter().map(hear)).collect()
    }

    fn ask_all(&mut self, order: Order) -> Result<(), BackendError> {
        self.tell(|_| vec![order.clone()])?;
        self.hear().map(drop)
    }

    /// Whether a follower is told of the next wait together with its step. That is so if it has no
    /// draws to wait for, and no further step may be submitted.
    fn waits_at_once(&self) -> impl Fn(usize) -> bool + use<B> {
        let (all, is_full) = (self.all, self.in_flight.len() == self.most_in_flight);
        move |rank| is_full && ends_at_once(all, rank)
    }

    /// Each rank's own plan.
    fn deal(&self, mut plans: Vec<StepPlan>) -> Vec<Arc<StepPlan>> {
        match self.all.split {
            Split::Tensor => repeat_n(Arc::new(plans.remove(0)), self.all.ranks).collect(),
            Split::Data => {
                Batch::align(plans.iter_mut().map(|plan| &mut plan.batch));
                plans.into_iter().map(Arc::new).collect()
            }
            Split::Pipeline => {
                self.shards.iter().map(|shard| Arc::new(plans[0].on(shard))).collect()
            }
        }
    }
}

/// Whether a rank ends its step without waiting for the draws. The leader never does, since it
/// would wait for the drawn tokens on the very thread that must hand out the draws.
fn ends_at_once(all: Parallelism, rank: usize) -> bool {
    rank > 0 && !all.computes_logits(rank)
}

impl StepPlan {
    fn on(&self, shard: &Shard) -> Self {
        Self {
            before: shard.translate(&self.before),
            batch: self.batch.clone(),
            after: shard.translate(&self.after),
            seal: shard.locate(&self.seal),
        }
    }
}

impl<B: Backend> Executor for RankGroup<B> {
    fn submit(&mut self, plans: Vec<StepPlan>) -> Result<(), BackendError> {
        let is_spread = self.all.split == Split::Pipeline;
        self.in_flight.push_back(if is_spread { plans[0].seal.clone() } else { Vec::new() });
        let plans = self.deal(plans);
        let (all, waits_at_once, later) =
            (self.all, self.waits_at_once(), self.in_flight.len() - 1);
        self.tell(|rank| {
            let mut orders = vec![Order::Submit(plans[rank].clone())];
            orders.extend(ends_at_once(all, rank).then(|| Order::Sample(Vec::new())));
            orders.extend(waits_at_once(rank).then_some(Order::Finish { later }));
            orders
        })
    }

    fn sample(&mut self, mut draws: Vec<Vec<Draw>>) -> Result<(), BackendError> {
        let all = self.all;
        let mut sample = |rank: usize| match all.computes_logits(rank) {
            true => Order::Sample(mem::take(&mut draws[rank % all.data_ranks()])),
            false => Order::Sample(Vec::new()),
        };
        self.tell(|rank| Vec::from_iter((!ends_at_once(all, rank)).then(|| sample(rank))))
    }

    fn wait(&mut self) -> Result<Vec<StepOutput>, BackendError> {
        let is_told = self.waits_at_once();
        let seal = self.in_flight.pop_front().unwrap_or_default();
        let later = self.in_flight.len();
        self.tell(|rank| Vec::from_iter((!is_told(rank)).then_some(Order::Finish { later })))?;
        let mut outputs = self.hear()?;
        if self.all.split == Split::Pipeline {
            let found = outputs.iter_mut().map(|own| mem::take(&mut own.checksums));
            let joined = Shard::join_checksums(&seal, self.shards.iter().zip(found));
            let checksums = joined.iter().filter_map(|copies| copies.first().copied()).collect();
            return Ok(vec![StepOutput { checksums, ..outputs.pop().unwrap_or_default() }]);
        }
        outputs.truncate(self.all.data_ranks());
        Ok(outputs)
    }

    fn check_weights(&mut self) -> Result<(), BackendError> {
        self.ask_all(Order::CheckWeights)
    }
}

impl<B: Backend> ModelRunner for RankGroup<B> {
    fn capture(&mut self, batch: Batch) -> Result<(), BackendError> {
        self.ask_all(Order::Capture(batch.into()))
    }

    fn profile(&mut self, profiling: Profiling) -> Result<Vec<Timing>, BackendError> {
        self.ask_all(Order::Profile(profiling))?;
        Ok(mem::take(&mut self.leader.timings))
    }
}

impl Follower {
    fn start<B: Backend>(
        mut worker: RankWorker<B>,
        steps_in_flight: usize,
    ) -> Result<Self, BackendError> {
        // A step is at most three bundles.
        let (orders, inbox) = sync_channel::<Vec<Order>>(3 * steps_in_flight);
        let (outbox, outputs) = sync_channel(steps_in_flight + 1);
        let run = move || {
            for order in inbox.into_iter().flatten() {
                if let Err(error) = worker.obey(order, &mut |output| drop(outbox.send(Ok(output))))
                {
                    return drop(outbox.send(Err(error)));
                }
            }
        };
        crate::threads::spawn("rank", run)?;
        Ok(Self { orders, outputs })
    }
}
