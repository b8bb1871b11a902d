//! The tensor-parallel ranks of one worker. The first runs on the caller's thread, and each other
//! on its own. Only the first has logits.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread,
};

use baton_kernels::{Backend, BackendError, Batch, Draw, ModelPart, Profiling, Timing};

use super::{
    Executor, ModelRunner, RankRunner, StepOutput, StepPlan, weight_digests::WeightDigests,
};
use crate::{
    Blueprint, LoadError,
    loader::Loader,
    models::{Model, ModelBackend},
    rank::Rank,
};

/// A follower is never more than a step and a wait behind, for each step in flight.
const QUEUED_ORDERS: usize = 4;

pub struct TpGroup<B: Backend> {
    model: Model<B>,
    backend: B,
    digests: WeightDigests,
    followers: Vec<Follower>,
    in_flight: VecDeque<Arc<StepPlan>>,
    most_in_flight: usize,
}

struct Follower {
    orders: SyncSender<Order>,
    /// One for each order but `Submit`, and any failure at once.
    results: Receiver<Result<(), BackendError>>,
}

#[derive(Clone)]
enum Order {
    Submit(Arc<StepPlan>),
    SubmitAndWait(Arc<StepPlan>),
    Wait,
    Capture(Arc<Batch>),
    Profile(Profiling),
    CheckWeights,
}

impl<B: Backend> TpGroup<B> {
    /// Loads each rank's share at once, and gives the digest of them all. `progress` is told how
    /// many bytes the first rank has read.
    pub fn load(
        blueprint: &Blueprint,
        backends: Vec<B>,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(Self, blake3::Hash), LoadError>
    where
        B: ModelBackend,
    {
        let Blueprint { source, architecture, layout, options, .. } = blueprint;
        let load = |index, mut backend: B, progress: &mut dyn FnMut(u64)| {
            let rank = Rank { index, count: options.tensor_parallelism() };
            let mut loader = Loader::new(source, &mut backend, rank, Some(progress));
            let model = architecture.load(&mut loader, layout, options.capacity())?;
            let digest = loader.digest();
            backend.finish()?;
            Ok::<_, LoadError>((digest, model, backend))
        };
        let mut backends = backends.into_iter();
        let first = backends.next().ok_or(BackendError::RankLost)?;
        thread::scope(|scope| {
            let start = |(index, backend)| scope.spawn(move || load(index, backend, &mut |_| ()));
            let others = Vec::from_iter((1..).zip(backends).map(start));
            let (own, model, backend) = load(0, first, progress)?;
            let mut digest = blake3::Hasher::new();
            let mut followers = Vec::new();
            digest.update(own.as_bytes());
            for (rank, other) in (1..).zip(others) {
                let (own, model, backend) = other.join().or(Err(BackendError::RankLost))??;
                digest.update(own.as_bytes());
                followers.push(Follower::start(rank, model, backend)?);
            }
            let group = Self {
                model,
                backend,
                digests: WeightDigests::of_rank(0),
                followers,
                in_flight: VecDeque::new(),
                most_in_flight: options.steps_in_flight(),
            };
            Ok((group, digest.finalize()))
        })
    }

    fn leader(&mut self) -> RankRunner<'_, B> {
        RankRunner { model: &mut self.model, backend: &mut self.backend }
    }

    fn tell_followers(&self, order: Order) -> Result<(), BackendError> {
        let tell = |follower: &Follower| follower.orders.send(order.clone());
        self.followers.iter().try_for_each(tell).or(Err(BackendError::RankLost))
    }

    fn hear_followers(&self) -> Result<(), BackendError> {
        let hear = |follower: &Follower| follower.results.recv().or(Err(BackendError::RankLost))?;
        self.followers.iter().try_for_each(hear)
    }

    /// Then the next call can only be a wait, so the followers are told of it with the step.
    fn is_full(&self) -> bool {
        self.in_flight.len() == self.most_in_flight
    }
}

impl<B: Backend> Executor for TpGroup<B> {
    fn submit(&mut self, plan: StepPlan) -> Result<(), BackendError> {
        let plan = Arc::new(plan);
        self.in_flight.push_back(plan.clone());
        let order = if self.is_full() { Order::SubmitAndWait } else { Order::Submit };
        self.tell_followers(order(plan.clone()))?;
        self.leader().submit(&plan)
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<(), BackendError> {
        let plan = self.in_flight.back().cloned().unwrap_or_default();
        self.leader().end_step(&plan, draws)
    }

    fn wait(&mut self) -> Result<StepOutput, BackendError> {
        if !self.is_full() {
            self.tell_followers(Order::Wait)?;
        }
        let plan = self.in_flight.pop_front().unwrap_or_default();
        let drawn = self.backend.wait_for_step()?;
        let checksums = self.backend.checksums(&plan.seal)?;
        let drafted = match plan.batch.part {
            ModelPart::BlockDraft => self.backend.drafted(plan.batch.tokens()),
            ModelPart::Main | ModelPart::Draft => Vec::new(),
        };
        self.hear_followers()?;
        Ok(StepOutput { drawn, drafted, checksums })
    }

    fn check_weights(&mut self) -> Result<(), BackendError> {
        self.tell_followers(Order::CheckWeights)?;
        self.digests.check(&mut self.backend)?;
        self.hear_followers()
    }
}

impl<B: Backend> ModelRunner for TpGroup<B> {
    fn capture(&mut self, batch: Batch) -> Result<(), BackendError> {
        let batch = Arc::new(batch);
        self.tell_followers(Order::Capture(batch.clone()))?;
        self.leader().capture(&batch)?;
        self.hear_followers()
    }

    fn profile(&mut self, profiling: Profiling) -> Result<Vec<Timing>, BackendError> {
        self.tell_followers(Order::Profile(profiling))?;
        self.hear_followers()?;
        Ok(self.backend.profile(profiling))
    }
}

impl Follower {
    fn start<B: Backend>(
        rank: usize,
        mut model: Model<B>,
        mut backend: B,
    ) -> Result<Self, BackendError> {
        let (orders, inbox) = sync_channel(QUEUED_ORDERS);
        let (outbox, results) = sync_channel(QUEUED_ORDERS);
        let run = move || {
            let mut runner = RankRunner { model: &mut model, backend: &mut backend };
            let mut digests = WeightDigests::of_rank(rank);
            for order in inbox {
                let is_awaited = !matches!(order, Order::Submit(_));
                let result = obey(&mut runner, &mut digests, order);
                if is_awaited || result.is_err() {
                    let _ = outbox.send(result);
                }
            }
        };
        crate::threads::spawn("rank", run)?;
        Ok(Self { orders, results })
    }
}

fn obey<B: Backend>(
    runner: &mut RankRunner<'_, B>,
    digests: &mut WeightDigests,
    order: Order,
) -> Result<(), BackendError> {
    match order {
        Order::Submit(plan) => runner.submit(&plan).and_then(|()| runner.end_step(&plan, &[])),
        Order::SubmitAndWait(plan) => {
            obey(runner, digests, Order::Submit(plan))?;
            obey(runner, digests, Order::Wait)
        }
        Order::Wait => runner.backend.wait_for_step().map(drop),
        Order::Capture(batch) => runner.capture(&batch),
        Order::CheckWeights => digests.check(runner.backend),
        Order::Profile(profiling) => {
            runner.backend.profile(profiling);
            Ok(())
        }
    }
}
