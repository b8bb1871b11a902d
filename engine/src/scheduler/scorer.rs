//! A teacher-forced pass: every token is known, and each is scored by the logits before it.
//!
//! ```text
//!  tokens   0          next - 1   next                 the last, which is never fed
//!           | history  |  these rows' logits score the token after each  |
//! ```

use std::ops::Range;

use baton_kernels::Draw;

use crate::{ScoreKind, Scoring, sampler::Sampler};

pub struct Scorer {
    /// The position of the next token to be scored.
    next: usize,
    last_token: u32,
    judge: Judge,
}

#[derive(Clone)]
enum Judge {
    Logprobs(usize),
    Sampler(Box<Sampler>),
}

impl Scorer {
    /// Also gives the tokens to be fed.
    pub fn new(Scoring { mut tokens, first, kind, .. }: Scoring) -> (Self, Vec<u32>) {
        let judge = match kind {
            ScoreKind::Prompt { top } => Judge::Logprobs(top),
            ScoreKind::Reply(sampling) => {
                Judge::Sampler(Sampler::new(sampling, &tokens[..first], &[]).into())
            }
        };
        let last_token = tokens.pop().unwrap_or_default();
        (Self { next: first, last_token, judge }, tokens)
    }

    /// The first position whose logits are still wanted.
    pub(super) fn first_row(&self) -> usize {
        self.next - 1
    }

    /// How many of the tokens at `positions` need logits.
    pub(super) fn rows_among(&self, positions: Range<usize>) -> usize {
        (positions.start.max(self.first_row())..positions.end).len()
    }

    /// Adds the draws of the logits at `rows`. `fed` are all the tokens but the last.
    pub(super) fn add_draws(&self, fed: &[u32], rows: Range<usize>, draws: &mut Vec<Draw>) {
        let mut judge = self.judge.clone();
        for position in self.next..=rows.end {
            let token = self.token_at(fed, position);
            if position > rows.start {
                draws.push(match &judge {
                    Judge::Logprobs(top) => Draw::forced(token, *top),
                    Judge::Sampler(sampler) => sampler.draw(position),
                });
            }
            judge.observe(token);
        }
    }

    /// Moves past `count` tokens, and says whether they were the last.
    pub(super) fn advance(&mut self, fed: &[u32], count: usize) -> bool {
        for position in self.next..self.next + count {
            self.judge.observe(self.token_at(fed, position));
        }
        self.next += count;
        self.next > fed.len()
    }

    fn token_at(&self, fed: &[u32], position: usize) -> u32 {
        fed.get(position).copied().unwrap_or(self.last_token)
    }
}

impl Judge {
    fn observe(&mut self, token: u32) {
        if let Self::Sampler(sampler) = self {
            sampler.observe(token);
        }
    }
}
