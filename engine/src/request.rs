//! What the engine is asked for, and what it answers.

use baton_kernels::Sampled;

use crate::{Sampling, Sealed};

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Stop,
    Length,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub sampled: Sampled,
    pub finish: Option<Finish>,
    /// With a reply's first token, how many of those before it came from a cache.
    pub reused_tokens: usize,
}

/// The pages that a step of a prefill finished. The last chunk also has the unfinished page, the
/// snapshot before it and the request's state.
pub struct Chunk {
    pub sealed: Vec<Sealed>,
    /// How many of the prompt's tokens came from the cache.
    pub reused_tokens: usize,
    pub is_last: bool,
}
