//! What the engine is asked for, and what it answers.

use std::{sync::Arc, time::Duration};

use baton_kernels::Sampled;

use crate::{Dispute, Reuse, Sampling, Sealed};

/// Whose a request is, and how urgent. None of it changes a bit.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    /// The name of the client's key.
    pub key: Arc<str>,
    /// The key's share of a busy worker. It is positive and finite.
    pub weight: f64,
    /// The lower goes first: `class` among all requests, and `priority` among the key's.
    pub class: i32,
    pub priority: i32,
    /// The span that the request's rooms belong to, as W3C's `traceparent`.
    pub traceparent: Arc<str>,
}

impl Default for Claim {
    fn default() -> Self {
        Self { key: "".into(), weight: 1.0, class: 0, priority: 0, traceparent: "".into() }
    }
}

/// A reply to generate, or to continue.
#[derive(Clone, Debug)]
pub struct Generation {
    pub claim: Claim,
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
    pub claim: Claim,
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
