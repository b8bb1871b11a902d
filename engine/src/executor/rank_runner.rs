//! One rank's model on its device.

use baton_kernels::{Backend, BackendError, Batch, Draw};

use super::StepPlan;
use crate::models::{Model, Pass};

pub struct RankRunner<'a, B: Backend> {
    pub model: &'a mut Model<B>,
    pub backend: &'a mut B,
}

impl<B: Backend> RankRunner<'_, B> {
    /// Gives the device a step's edits and forward pass, and does not wait for them.
    pub fn submit(&mut self, plan: &StepPlan) -> Result<(), BackendError> {
        self.backend.edit(&plan.before)?;
        self.model.begin(self.backend, &plan.batch);
        if !self.backend.has_graph() {
            self.forward(&plan.batch);
        }
        self.backend.launch()
    }

    pub fn end_step(&mut self, plan: &StepPlan, draws: &[Draw]) -> Result<(), BackendError> {
        self.backend.draw(self.model.logits(), draws)?;
        self.backend.edit(&plan.after)?;
        self.backend.end_step()
    }

    pub fn capture(&mut self, batch: &Batch) -> Result<(), BackendError> {
        self.backend.begin(batch);
        self.forward(batch);
        self.backend.capture()
    }

    fn forward(&mut self, batch: &Batch) {
        self.model.forward(&mut Pass::of(self.backend, batch), batch.part);
    }
}
