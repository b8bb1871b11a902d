//! The ranks of one worker. The first runs on the caller's thread, and each other on its own.

use std::{
    sync::{
        Arc,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread,
};

use baton_kernels::{Backend, BackendError, Batch, Draw, NotFinite, Sampled};

use crate::{
    Blueprint, LoadError,
    loader::Loader,
    models::{Model, Pass},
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

pub struct Team<B: Backend> {
    leader: Member<B>,
    followers: Vec<Follower>,
}

struct Member<B: Backend> {
    model: Model<B>,
    backend: B,
}

struct Follower {
    batches: SyncSender<(Part, Arc<Batch>)>,
    results: Receiver<Result<(), BackendError>>,
}

impl<B: Backend> Team<B> {
    /// Loads each rank's share at once, and gives the digest of them all. `progress` is told how
    /// many bytes the first rank has read.
    pub fn load(
        blueprint: &Blueprint,
        backends: Vec<B>,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(Self, blake3::Hash), LoadError> {
        let (count, mut backends) = (backends.len(), backends.into_iter());
        let load = |index, mut backend: B, progress: &mut dyn FnMut(u64)| {
            let mut loader = Loader::new(
                &blueprint.checkpoint,
                &mut backend,
                Rank { index, count },
                Some(progress),
            );
            let model = blueprint.architecture.load(
                &mut loader,
                &blueprint.layout,
                blueprint.options.capacity(),
            )?;
            Ok::<_, LoadError>((loader.digest(), Member { model, backend }))
        };
        let first = backends.next().ok_or(BackendError::RankLost)?;
        thread::scope(|scope| {
            let start = |(index, backend)| scope.spawn(move || load(index, backend, &mut |_| ()));
            let others = Vec::from_iter((1..).zip(backends).map(start));
            let (own, leader) = load(0, first, progress)?;
            let (mut digest, mut followers) = (blake3::Hasher::new(), Vec::new());
            digest.update(own.as_bytes());
            for other in others {
                let (own, member) = other.join().or(Err(BackendError::RankLost))??;
                digest.update(own.as_bytes());
                followers.push(member.follow()?);
            }
            Ok((Self { leader, followers }, digest.finalize()))
        })
    }

    /// Returns when every rank has finished the step.
    pub fn step(
        &mut self,
        part: Part,
        batch: &Batch,
        draws: &[Draw],
    ) -> Result<Drawn, BackendError> {
        if !self.followers.is_empty() {
            let shared = Arc::new(batch.clone());
            let tell = |follower: &Follower| follower.batches.send((part, shared.clone()));
            self.followers.iter().try_for_each(tell).or(Err(BackendError::RankLost))?;
        }
        let drawn = self.leader.step(part, batch, draws)?;
        let hear = |follower: &Follower| follower.results.recv().or(Err(BackendError::RankLost))?;
        self.followers.iter().try_for_each(hear).map(|()| drawn)
    }
}

impl<B: Backend> Member<B> {
    fn step(&mut self, part: Part, batch: &Batch, draws: &[Draw]) -> Result<Drawn, BackendError> {
        self.backend.begin(batch);
        let pass = &mut Pass::new(&mut self.backend, batch.wants_logits(), None);
        let logits = match part {
            Part::Whole => self.model.forward(pass),
            Part::Mtp => self.model.guess(pass),
        };
        self.backend.sample(logits, draws)
    }

    fn follow(mut self) -> Result<Follower, BackendError> {
        let ((batches, inbox), (outbox, results)) =
            (sync_channel::<(_, Arc<Batch>)>(1), sync_channel(1));
        let run = move || {
            for (part, batch) in inbox {
                // The leader may be waiting on its card for this rank, and never read the result.
                let result = self
                    .step(part, &batch, &[])
                    .inspect_err(|error| tracing::error!("a rank failed: {error}"));
                let _ = outbox.send(result.map(drop));
            }
        };
        crate::step_loop::spawn("rank", run)?;
        Ok(Follower { batches, results })
    }
}
