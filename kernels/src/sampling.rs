//! What goes into and comes out of the choice of one token.

use std::sync::Arc;

/// Shapes a distribution, in the order of its fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Filter {
    /// Zero takes the likeliest token.
    pub temperature: f32,
    pub min_p: f32,
    /// Zero keeps every token.
    pub top_k: usize,
    pub top_p: f32,
}

impl Filter {
    pub const GREEDY: Self = Self { temperature: 0.0, min_p: 0.0, top_k: 0, top_p: 1.0 };
}

/// A change to one token's logit, in the order of its fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adjustment {
    pub token: u32,
    pub bias: f32,
    /// Divides a positive logit and multiplies a negative one.
    pub repetition: f32,
    pub penalty: f32,
}

#[derive(Clone, Debug)]
pub struct Draw {
    pub adjustments: Vec<Adjustment>,
    /// One bit for each token that may be chosen, the lowest bit first. At least one is set.
    pub allowed: Option<Arc<[u32]>>,
    pub filter: Filter,
    /// The draw's one random number, in `[0, 1)`.
    pub uniform: f64,
    /// Asks for the token's logprob and this many of the likeliest.
    pub logprobs: Option<usize>,
}

impl Default for Draw {
    /// The likeliest token, and no logprobs.
    fn default() -> Self {
        let filter = Filter::GREEDY;
        Self { adjustments: Vec::new(), allowed: None, filter, uniform: 0.0, logprobs: None }
    }
}

impl Draw {
    /// Takes `token` whatever its logit, for its logprob and the `top` likeliest.
    pub fn forced(token: u32, top: usize) -> Self {
        let lift = Adjustment { token, bias: f32::MAX, repetition: 1.0, penalty: 0.0 };
        Self { adjustments: vec![lift], logprobs: Some(top), ..Self::default() }
    }
}

/// A chosen token. Logprobs are of the raw logits, before any adjustment or filter.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sampled {
    pub token: u32,
    /// `Σ bits(logits[i]) * (2 i + 1)` modulo 2³², which shows a change in any one logit.
    pub logits_checksum: u32,
    pub logprob: Option<f32>,
    /// With a logprob, one more than the number of likelier tokens.
    pub rank: u32,
    pub top: Vec<(u32, f32)>,
}

/// A token that a block drafter has chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Drafted {
    pub token: u32,
    /// The logit of its chance to be accepted, if the tokens before it are.
    pub confidence: f32,
}

/// The logits of one row held a NaN or an infinity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotFinite;
