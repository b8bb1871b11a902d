//! What the engine is asked for, and what it answers.

use baton_kernels::Sampled;
use tokio::sync::mpsc;

use crate::{RequestError, Sampling, Sealed};

/// A job's results, which end with a last one or an error. Dropping it cancels the job.
pub type Updates<T> = mpsc::Receiver<Result<T, RequestError>>;

/// A reply to generate, or to continue.
#[derive(Clone, Debug)]
pub struct Generation {
    pub prompt: Vec<u32>,
    /// What another worker has already generated. It counts towards `max_tokens` and penalties.
    pub generated: Vec<u32>,
    /// Only requests with the same salt share cached pages.
    pub cache_salt: String,
    pub max_tokens: usize,
    pub stop_tokens: Vec<u32>,
    pub sampling: Sampling,
}

impl Generation {
    /// The tokens that must be cached before the first step: all but the last.
    pub fn history(&self) -> Vec<u32> {
        let mut tokens = [&self.prompt[..], &self.generated].concat();
        tokens.pop();
        tokens
    }
}

/// Narrows a reply's choices. An error says why it cannot go on.
pub trait Constraint: Send {
    /// One bit for each token that may come next, the lowest bit first. At least one must be set.
    fn allowed(&mut self) -> Result<Vec<u32>, String>;

    fn observe(&mut self, token: u32) -> Result<(), String>;

    /// A copy that guesses can be tried on.
    fn fork(&self) -> Box<dyn Constraint>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Stop,
    Length,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub sampled: Sampled,
    pub finish: Option<Finish>,
    /// With a job's first token, how many of those before it came from a cache.
    pub reused_tokens: usize,
}

/// The pages that a step of a prefill finished. The last chunk also has the unfinished page, the
/// snapshot before it and the request's state.
pub struct Chunk {
    pub sealed: Vec<Sealed>,
    /// How many of the prompt's tokens came from the cache.
    pub reused_tokens: usize,
}
