//! What the engine is asked for, and what it answers.

use std::{sync::Arc, time::Duration};

use baton_kernels::Sampled;

use crate::{Dispute, Reuse, Sampling, Sealed};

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

/// Known tokens, of which those from position `first` on are to be scored.
pub struct Scoring {
    pub tokens: Vec<u32>,
    pub first: usize,
    pub cache_salt: String,
    pub kind: ScoreKind,
    /// It is given only the time and the pages that other requests leave.
    pub is_background: bool,
}

pub enum ScoreKind {
    /// Gives each token's logprob, with the `top` likeliest in its place.
    Prompt { top: usize },
    /// Gives the token that would have been drawn in the place of each.
    Reply(Sampling),
}

/// The next scores, in the order of their tokens.
pub struct Scores {
    pub scores: Vec<Sampled>,
    pub is_last: bool,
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
    /// With a reply's first token.
    pub origin: Option<Box<Origin>>,
}

/// Where a prompt's pages came from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    /// Of the worker that computed the prompt.
    pub reuse: Reuse,
    /// That worker, if it was a peer, and the tokens whose pages it did not have to send.
    pub peer: Option<Arc<str>>,
    pub skipped_tokens: usize,
    /// Otherwise why no peer did.
    pub local_reason: Option<&'static str>,
    /// How long the request waited for its first blocks.
    pub queued: Duration,
}

/// The pages that a step of a prefill finished. The last chunk also has the unfinished page, the
/// snapshot before it and the request's state.
pub struct Chunk {
    pub sealed: Vec<Sealed>,
    pub reuse: Reuse,
    /// With the last chunk, if the peer has one of the pages that it skips with another CRC.
    pub dispute: Option<Dispute>,
    pub is_last: bool,
}
