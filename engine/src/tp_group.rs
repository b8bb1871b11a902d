//! The ranks of one worker. The first runs on the caller's thread, and each other on its own.

use std::{
    sync::{
        Arc,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread,
};

use baton_kernels::{Backend, BackendError, Batch, Draw, NotFinite, Profiling, Sampled, Timing};

use crate::{
    Blueprint, LoadError,
    loader::Loader,
    models::{Model, ModelBackend, Pass},
    rank::Rank,
};

/// What of a model a step runs.
#[derive(Clone, Copy)]
pub enum Part {
    Whole,
    Mtp,
}

/// A token for each draw.
pub type Drawn = Vec<Result<Sampled, NotFinite>>;

/// Runs a model, on whatever devices. Each call returns when every rank has finished it.
pub trait Executor: Send {
    fn step(&mut self, part: Part, batch: &Batch, draws: &[Draw]) -> Result<Drawn, BackendError>;

    /// Keeps a decode step as a CUDA graph, and runs none of it.
    fn capture(&mut self, part: Part, batch: &Batch) -> Result<(), BackendError>;

    /// Sets what is timed from now on, and gives the first rank's timings since the last call.
    fn profile(&mut self, profiling: Profiling) -> Result<Vec<Timing>, BackendError>;
}

pub struct TpGroup<B: Backend> {
    model: Model<B>,
    backend: B,
    followers: Vec<Follower>,
}

/// One rank's model and device.
pub struct Member<'a, B: Backend> {
    pub model: &'a mut Model<B>,
    pub backend: &'a mut B,
}

struct Follower {
    orders: SyncSender<Order>,
    results: Receiver<Result<(), BackendError>>,
}

#[derive(Clone)]
enum Order {
    Step(Part, Arc<Batch>),
    Capture(Part, Arc<Batch>),
    Profile(Profiling),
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
            let (mut digest, mut followers) = (blake3::Hasher::new(), Vec::new());
            digest.update(own.as_bytes());
            for other in others {
                let (own, model, backend) = other.join().or(Err(BackendError::RankLost))??;
                digest.update(own.as_bytes());
                followers.push(Follower::start(model, backend)?);
            }
            Ok((Self { model, backend, followers }, digest.finalize()))
        })
    }

    /// Has the other ranks obey an order while the first does `own`.
    fn together<T>(
        &mut self,
        order: impl FnOnce() -> Order,
        own: impl FnOnce(Member<'_, B>) -> Result<T, BackendError>,
    ) -> Result<T, BackendError> {
        if !self.followers.is_empty() {
            let order = order();
            let tell = |follower: &Follower| follower.orders.send(order.clone());
            self.followers.iter().try_for_each(tell).or(Err(BackendError::RankLost))?;
        }
        let result = own(Member { model: &mut self.model, backend: &mut self.backend })?;
        let hear = |follower: &Follower| follower.results.recv().or(Err(BackendError::RankLost))?;
        self.followers.iter().try_for_each(hear).map(|()| result)
    }
}

impl<B: Backend> Executor for TpGroup<B> {
    fn step(&mut self, part: Part, batch: &Batch, draws: &[Draw]) -> Result<Drawn, BackendError> {
        let order = || Order::Step(part, batch.clone().into());
        self.together(order, |mut member| member.step(part, batch, draws))
    }

    fn capture(&mut self, part: Part, batch: &Batch) -> Result<(), BackendError> {
        let order = || Order::Capture(part, batch.clone().into());
        self.together(order, |mut member| member.capture(part, batch))
    }

    fn profile(&mut self, profiling: Profiling) -> Result<Vec<Timing>, BackendError> {
        self.together(|| Order::Profile(profiling), |member| Ok(member.backend.profile(profiling)))
    }
}

impl<B: Backend> Member<'_, B> {
    pub fn step(
        &mut self,
        part: Part,
        batch: &Batch,
        draws: &[Draw],
    ) -> Result<Drawn, BackendError> {
        let logits = forward(self.model, self.backend, part, batch);
        self.backend.sample(logits, draws)
    }

    pub fn capture(&mut self, part: Part, batch: &Batch) -> Result<(), BackendError> {
        forward(self.model, self.backend, part, batch);
        self.backend.capture()
    }

    fn obey(&mut self, order: Order) -> Result<(), BackendError> {
        match order {
            Order::Step(part, batch) => self.step(part, &batch, &[]).map(drop),
            Order::Capture(part, batch) => self.capture(part, &batch),
            Order::Profile(profiling) => {
                self.backend.profile(profiling);
                Ok(())
            }
        }
    }
}

/// Gives the logits.
fn forward<'a, B: Backend>(
    model: &'a mut Model<B>,
    backend: &mut B,
    part: Part,
    batch: &Batch,
) -> &'a B::Rows {
    backend.begin(batch);
    let pass = &mut Pass::new(backend, batch.wants_logits(), None);
    match part {
        Part::Whole => model.forward(pass),
        Part::Mtp => model.forward_mtp(pass),
    }
}

impl Follower {
    fn start<B: Backend>(mut model: Model<B>, mut backend: B) -> Result<Self, BackendError> {
        let (orders, inbox) = sync_channel(1);
        let (outbox, results) = sync_channel(1);
        let run = move || {
            let mut member = Member { model: &mut model, backend: &mut backend };
            for order in inbox {
                let _ = outbox.send(member.obey(order));
            }
        };
        crate::step_loop::spawn("rank", run)?;
        Ok(Self { orders, results })
    }
}
