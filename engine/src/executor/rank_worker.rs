//! One rank of a running worker, and the orders that it takes.

use std::{collections::VecDeque, sync::Arc};

use baton_kernels::{Backend, BackendError, Batch, Draw, ModelPart, Profiling, Timing};

use super::{RankRunner, StepOutput, StepPlan, weight_digests::WeightDigests};
use crate::models::Model;

#[derive(Clone)]
pub enum Order {
    Submit(Arc<StepPlan>),
    /// Ends the step that was submitted last.
    Sample(Vec<Draw>),
    /// Finishes all steps but so many `later` ones.
    Finish {
        later: usize,
    },
    Capture(Arc<Batch>),
    Profile(Profiling),
    CheckWeights,
}

/// Each step is answered as soon as it is known to have finished. `Capture`, `Profile` and
/// `CheckWeights` are answered with an empty output.
pub struct RankWorker<B: Backend> {
    model: Model<B>,
    backend: B,
    digests: WeightDigests,
    /// Whether it computes the CRCs of what its steps fill, and not only a copy of those bytes.
    seals: bool,
    unfinished: VecDeque<Arc<StepPlan>>,
    /// The timings from before the last [`Order::Profile`].
    pub timings: Vec<Timing>,
}

impl<B: Backend> RankWorker<B> {
    pub fn new(index: usize, model: Model<B>, backend: B, seals: bool) -> Self {
        let digests = WeightDigests::of_rank(index);
        Self { model, backend, digests, seals, unfinished: VecDeque::new(), timings: Vec::new() }
    }

    fn runner(&mut self) -> RankRunner<'_, B> {
        RankRunner { model: &mut self.model, backend: &mut self.backend }
    }

    pub fn obey(
        &mut self,
        order: Order,
        answer: &mut impl FnMut(StepOutput),
    ) -> Result<(), BackendError> {
        match order {
            // A device has space for the inputs of two steps, and for the draws of one.
            Order::Submit(plan) => {
                self.finish(1, answer)?;
                self.unfinished.push_back(plan.clone());
                return self.runner().submit(&plan);
            }
            Order::Sample(draws) => {
                self.finish(if draws.is_empty() { usize::MAX } else { 1 }, answer)?;
                let plan = self.unfinished.back().cloned().unwrap_or_default();
                self.runner().end_step(&plan, &draws)?;
                return self.finish(if B::IS_ASYNCHRONOUS { usize::MAX } else { 0 }, answer);
            }
            Order::Finish { later } => return self.finish(later, answer),
            Order::Capture(batch) => self.runner().capture(&batch)?,
            Order::Profile(profiling) => self.timings = self.backend.profile(profiling),
            Order::CheckWeights => self.digests.check(&mut self.backend)?,
        }
        answer(StepOutput::default());
        Ok(())
    }

    fn finish(
        &mut self,
        later: usize,
        answer: &mut impl FnMut(StepOutput),
    ) -> Result<(), BackendError> {
        while self.unfinished.len() > later
            && let Some(plan) = self.unfinished.pop_front()
        {
            let drawn = self.backend.wait_for_step()?;
            let has_drafted =
                plan.batch.part == ModelPart::BlockDraft && self.model.computes_logits();
            let drafted = self.backend.drafted(if has_drafted { plan.batch.tokens() } else { 0 });
            let checksums =
                if self.seals { self.backend.checksums(&plan.seal)? } else { Vec::new() };
            answer(StepOutput { drawn, drafted, checksums });
        }
        Ok(())
    }
}
