//! The seam between the scheduler and the devices: plain data goes in, and plain data comes out.
//!
//! With two steps in flight the calls go as below. A step's draws are given only once the step
//! before it has ended, so grammars and penalties know every earlier token, while the device
//! already has the forward pass to work on.
//!
//! ```text
//!  host     submit 1, sample 1, submit 2, wait 1 ...... sample 2, submit 3, wait 2 ......
//!  device   | forward 1                     | sample 1 | forward 2             | sample 2 |
//! ```

mod rank_group;
mod rank_runner;
mod rank_worker;
mod weight_digests;

use std::ops::Range;

use baton_kernels::{
    BackendError, Batch, Drafted, Draw, Edit, NotFinite, Profiling, Sampled, Timing,
};
pub(crate) use rank_group::RankGroup;
pub(crate) use rank_runner::RankRunner;

/// One forward pass, and all that is done to the cache around it, in the order of the fields.
#[derive(Clone, Debug, Default)]
pub struct StepPlan {
    pub before: Vec<Edit>,
    pub batch: Batch,
    /// These see the state as far as the step's drafts were accepted.
    pub after: Vec<Edit>,
    /// The bytes of the cache whose CRCs are wanted. No later step writes them.
    pub seal: Vec<Range<usize>>,
}

/// A token for each draw.
pub type Drawn = Vec<Result<Sampled, NotFinite>>;

#[derive(Debug, Default)]
pub struct StepOutput {
    pub drawn: Drawn,
    /// One for each row of a block draft.
    pub drafted: Vec<Drafted>,
    /// One for each range of [`StepPlan::seal`].
    pub checksums: Vec<u32>,
}

/// Runs steps in the order in which they are submitted. Plans, draws and outputs come as
/// lists, with an item for each data-parallel rank.
pub trait Executor: Send {
    /// Starts a step. It may not be done with the plan's pages until its output has come.
    fn submit(&mut self, plans: Vec<StepPlan>) -> Result<(), BackendError>;

    /// Says how the tokens of the step submitted last are chosen, one draw for each row of its
    /// logits. It is called once for each step, before the next is submitted. A
    /// draft is accepted, and its state committed, as far as it has the drawn tokens. A block
    /// draft has no draws.
    fn sample(&mut self, draws: Vec<Vec<Draw>>) -> Result<(), BackendError>;

    /// Waits until every rank has finished the oldest step.
    fn wait(&mut self) -> Result<Vec<StepOutput>, BackendError>;

    /// Fails if any weight is not as it was at the first call. No step may be in flight.
    fn check_weights(&mut self) -> Result<(), BackendError>;
}

/// The executor of a real model.
pub(crate) trait ModelRunner: Executor {
    /// Keeps a decode step as a CUDA graph, and runs none of it.
    fn capture(&mut self, batch: Batch) -> Result<(), BackendError>;

    /// Sets what is timed from now on, and gives the first rank's timings since the last call.
    fn profile(&mut self, profiling: Profiling) -> Result<Vec<Timing>, BackendError>;

    /// Starts a step that edits and seals nothing.
    fn start(&mut self, batches: Vec<Batch>, draws: Vec<Vec<Draw>>) -> Result<(), BackendError> {
        self.submit(
            batches.into_iter().map(|batch| StepPlan { batch, ..StepPlan::default() }).collect(),
        )?;
        self.sample(draws)
    }
}
