//! A request's sampling state, which its tokens alone determine.

use std::collections::BTreeMap;

use baton_kernels::{Adjustment, Draw, Filter};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::RequestError;

#[derive(Clone, Debug)]
pub struct Sampling {
    pub seed: u64,
    pub filter: Filter,
    /// For tokens of the reply so far.
    pub presence_penalty: f32,
    /// For each time that a token is in the reply so far.
    pub frequency_penalty: f32,
    /// For tokens of the prompt or the reply.
    pub repetition_penalty: f32,
    pub logit_bias: BTreeMap<u32, f32>,
    pub logprobs: Option<usize>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            seed: 0,
            filter: Filter::GREEDY,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: BTreeMap::new(),
            logprobs: None,
        }
    }
}

impl Sampling {
    const MAX_LOGPROBS: usize = 128;

    /// Refuses what the kernels could not compute. The router's limits are tighter.
    pub(crate) fn check(&self) -> Result<(), RequestError> {
        let Filter { temperature, min_p, top_p, .. } = self.filter;
        let rules = [
            ("temperature", (0.0..f32::MAX).contains(&temperature)),
            ("min_p", (0.0..=1.0).contains(&min_p)),
            ("top_p", (0.0..=1.0).contains(&top_p)),
            ("presence_penalty", self.presence_penalty.abs() < 1e6),
            ("frequency_penalty", self.frequency_penalty.abs() < 1e6),
            ("repetition_penalty", (1e-6..1e6).contains(&self.repetition_penalty)),
            ("logit_bias", self.logit_bias.values().all(|bias| bias.abs() < 1e6)),
            ("logprobs", self.logprobs.is_none_or(|count| count <= Self::MAX_LOGPROBS)),
        ];
        match rules.into_iter().find(|(_, holds)| !holds) {
            Some((field, _)) => Err(RequestError::Invalid(format!("{field} is out of range"))),
            None => Ok(()),
        }
    }
}

#[derive(Clone, Default)]
struct Seen {
    anywhere: bool,
    in_reply: u32,
}

#[derive(Clone)]
pub struct Sampler {
    sampling: Sampling,
    /// The seed, expanded once.
    key: [u8; 32],
    /// Only the tokens whose logits will change.
    tokens: BTreeMap<u32, Seen>,
}

impl Sampler {
    pub fn new(sampling: Sampling, prompt: &[u32], generated: &[u32]) -> Self {
        let mut tokens: BTreeMap<_, _> =
            sampling.logit_bias.keys().map(|&token| (token, Seen::default())).collect();
        if sampling.repetition_penalty != 1.0 {
            for &token in prompt {
                tokens.entry(token).or_default().anywhere = true;
            }
        }
        let key = ChaCha8Rng::seed_from_u64(sampling.seed).get_seed();
        let mut sampler = Self { sampling, key, tokens };
        for &token in generated {
            sampler.observe(token);
        }
        sampler
    }

    pub fn observe(&mut self, token: u32) {
        let Sampling { presence_penalty, frequency_penalty, repetition_penalty, .. } =
            self.sampling;
        if (presence_penalty, frequency_penalty, repetition_penalty) != (0.0, 0.0, 1.0) {
            let seen = self.tokens.entry(token).or_default();
            seen.anywhere = true;
            seen.in_reply += 1;
        }
    }

    /// How to choose the token at `position`.
    pub fn draw(&self, position: usize) -> Draw {
        let sampling = &self.sampling;
        let adjust = |(&token, seen): (&u32, &Seen)| Adjustment {
            token,
            bias: sampling.logit_bias.get(&token).copied().unwrap_or_default(),
            repetition: if seen.anywhere { sampling.repetition_penalty } else { 1.0 },
            penalty: sampling.frequency_penalty * seen.in_reply as f32
                + sampling.presence_penalty * seen.in_reply.min(1) as f32,
        };
        let mut random = ChaCha8Rng::from_seed(self.key);
        random.set_stream(position as u64);
        Draw {
            allowed: None,
            adjustments: self.tokens.iter().map(adjust).collect(),
            filter: sampling.filter,
            uniform: random.random(),
            logprobs: sampling.logprobs,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sampler(sampling: Sampling, generated: &[u32]) -> Sampler {
        Sampler::new(sampling, &[1], generated)
    }

    #[test]
    fn penalties_tell_the_prompt_from_the_reply() {
        let sampling = Sampling {
            presence_penalty: 0.5,
            frequency_penalty: 0.25,
            repetition_penalty: 2.0,
            logit_bias: [(3, -1.0)].into(),
            ..Sampling::default()
        };
        let adjustments = sampler(sampling, &[2, 2]).draw(3).adjustments;
        let seen: Vec<_> =
            adjustments.iter().map(|a| (a.token, a.bias, a.repetition, a.penalty)).collect();
        assert_eq!(seen, [(1, 0.0, 2.0, 0.0), (2, 0.0, 2.0, 1.0), (3, -1.0, 1.0, 0.0)]);
    }

    #[test]
    fn the_random_number_depends_on_seed_and_position_alone() {
        let uniform = |seed, generated: &[u32], position| {
            sampler(Sampling { seed, ..Sampling::default() }, generated).draw(position).uniform
        };
        assert_eq!(uniform(7, &[], 5), uniform(7, &[4, 4], 5));
        assert_ne!(uniform(7, &[], 5), uniform(7, &[], 6));
        assert_ne!(uniform(7, &[], 5), uniform(8, &[], 5));
    }
}
