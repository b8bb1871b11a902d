//! How a reply's tokens are chosen, and when it ends.

use std::{borrow::Cow, sync::Arc};

use baton_kernels::Draw;

use super::speculation::Guesses;
use crate::{Finish, Generation, RequestError, TokenMask, sampler::Sampler};

pub struct Reply {
    sampler: Sampler,
    stop_tokens: Vec<u32>,
    pub(super) mask: Option<TokenMask>,
    /// The most tokens of the prompt and the reply together.
    pub(super) most_tokens: usize,
    pub(super) prompt_tokens: usize,
    pub(super) guesses: Guesses,
}

/// Tokens that may come next, which a step feeds along with the known one.
#[derive(Default)]
pub struct Draft {
    pub tokens: Vec<u32>,
    /// What the constraint allows after each of them, if there is one.
    masks: Vec<Arc<[u32]>>,
}

impl Reply {
    pub fn new(generation: &Generation, mask: Option<TokenMask>, max_context: usize) -> Self {
        let prompt_tokens = generation.prompt.len();
        Self {
            sampler: Sampler::new(
                generation.sampling.clone(),
                &generation.prompt,
                &generation.generated,
            ),
            stop_tokens: generation.stop_tokens.clone(),
            mask,
            most_tokens: max_context.min(prompt_tokens.saturating_add(generation.max_tokens)),
            prompt_tokens,
            guesses: Guesses::default(),
        }
    }

    /// Keeps `tokens` as far as the reply could go on after them.
    pub(super) fn vet(&self, mut tokens: Vec<u32>) -> Draft {
        tokens.truncate(tokens.iter().take_while(|own| !self.stop_tokens.contains(own)).count());
        let Some(mask) = self.mask.as_ref().filter(|_| !tokens.is_empty()) else {
            return Draft { tokens, masks: Vec::new() };
        };
        let masks = mask.look_ahead(&tokens);
        tokens.truncate(masks.len());
        Draft { tokens, masks }
    }

    /// Adds the draw of the token at `position` and one after each token of `draft`, each as it
    /// would be in a step of its own.
    pub(super) fn add_draws(&self, position: usize, draft: &Draft, draws: &mut Vec<Draw>) {
        let allowed = self.mask.as_ref().map(|mask| mask.allowed.clone());
        draws.push(Draw { allowed, ..self.sampler.draw(position) });
        let mut ahead = Cow::Borrowed(&self.sampler);
        for (at, &token) in draft.tokens.iter().enumerate() {
            ahead.to_mut().observe(token);
            let allowed = draft.masks.get(at).cloned();
            draws.push(Draw { allowed, ..ahead.draw(position + 1 + at) });
        }
    }

    /// Why the reply ends with `token`, which makes the sequence `length` long, if it does.
    pub(super) fn finish(&self, token: u32, length: usize) -> Option<Finish> {
        match self.stop_tokens.contains(&token) {
            true => Some(Finish::Stop),
            false => (length >= self.most_tokens).then_some(Finish::Length),
        }
    }

    /// Prepares for the token after `token`.
    pub(super) fn observe(&mut self, token: u32) -> Result<(), RequestError> {
        self.sampler.observe(token);
        match &mut self.mask {
            Some(mask) => mask.observe(token).map_err(RequestError::Constraint),
            None => Ok(()),
        }
    }
}
