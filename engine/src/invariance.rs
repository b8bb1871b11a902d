//! Checks on a real device that a sequence's bits do not depend on how its steps are formed.

use baton_kernels::{BackendError, Batch, Draw, Replicas};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{
    Layout, LoadError, Options, Provision, Target,
    executor::{Drawn, ModelRunner},
};

/// The sequence's last tokens, whose logprobs are compared.
const COMPARED_TOKENS: usize = 3;
const COMPARED_LOGPROBS: usize = 128;
/// Each takes another tile of the products on a GPU.
const CHUNKS: [usize; 3] = [7, 33, 97];
const NEIGHBOURS: [usize; 3] = [0, 10, 100];

/// How one way of computing the sequence compares with computing it in one step.
pub struct Comparison {
    pub way: String,
    pub same_logprobs: bool,
    pub same_pages: bool,
}

/// How the sequence is fed.
#[derive(Clone, Copy)]
enum Way {
    Chunks(usize),
    /// Its last tokens are decode steps, beside so many other streams.
    Decode {
        neighbours: usize,
    },
}

struct Trial<'a> {
    executor: &'a mut dyn ModelRunner,
    cache: &'a Replicas,
    layout: &'a Layout,
    tokens: &'a [u32],
}

impl Options {
    /// For [`Provision::check_invariance`] with a sequence of `tokens`.
    pub fn for_invariance(tokens: usize, target: Target) -> Self {
        const LARGEST_PAGE: usize = 256;
        let max_running = NEIGHBOURS[2] + 1;
        Self {
            chunk_tokens: tokens,
            max_running,
            ..Self::for_one_sequence(tokens + (max_running + 1) * LARGEST_PAGE, target)
        }
    }
}

impl Provision {
    /// Computes one random sequence in several ways. The options must be those of
    /// [`Options::for_invariance`].
    pub fn check_invariance(self, report: &mut dyn FnMut(Comparison)) -> Result<(), LoadError> {
        let mut loaded = self.load(None, None, &mut |_| ())?;
        let mut random = ChaCha8Rng::seed_from_u64(1);
        let vocabulary = loaded.blueprint.architecture.outline.vocab_size as u32;
        let length = loaded.blueprint.options.chunk_tokens.max(COMPARED_TOKENS);
        let tokens = Vec::from_iter((0..length).map(|_| random.random_range(0..vocabulary)));
        let run = |loaded: &mut crate::provision::Loaded, way| {
            let cache = &loaded.caches[0];
            let layout = &loaded.blueprint.layout;
            Trial { executor: &mut *loaded.executor, cache, layout, tokens: &tokens }.run(way)
        };
        let expected = run(&mut loaded, Way::Chunks(length))?;
        let mut compare = |way: String, found| report(Comparison::of(way, &found, &expected));

        for chunk in CHUNKS {
            compare(format!("in chunks of {chunk}"), run(&mut loaded, Way::Chunks(chunk))?);
        }
        let has_graphs = matches!(loaded.blueprint.options.target, Target::Cuda(_));
        for in_graph in [false].into_iter().chain(has_graphs.then_some(true)) {
            if in_graph {
                loaded.capture_graphs()?;
            }
            for neighbours in NEIGHBOURS {
                let graph = if in_graph { ", as a graph" } else { "" };
                let way = format!("decoded beside {neighbours} other streams{graph}");
                compare(way, run(&mut loaded, Way::Decode { neighbours })?);
            }
        }
        Ok(())
    }
}

impl Comparison {
    /// Results that are not finite, and CRCs that a device failed to give, are never the same.
    fn of(way: String, found: &(Drawn, Vec<u32>), expected: &(Drawn, Vec<u32>)) -> Self {
        Self {
            way,
            same_logprobs: found.0 == expected.0 && found.0.iter().all(Result::is_ok),
            same_pages: found.1 == expected.1 && !found.1.is_empty(),
        }
    }
}

impl Trial<'_> {
    /// Gives the logprobs after the last tokens, and the CRC of each of the sequence's pages.
    fn run(mut self, way: Way) -> Result<(Drawn, Vec<u32>), BackendError> {
        self.cache.fill(0..self.layout.bytes(), 0xFF);
        let length = self.tokens.len();
        let mut drawn = Drawn::new();
        match way {
            Way::Chunks(chunk) => {
                for first in (0..length).step_by(chunk) {
                    drawn.extend(self.step(first..length.min(first + chunk), 0)?);
                }
            }
            Way::Decode { neighbours } => {
                let prompt = length - COMPARED_TOKENS;
                drawn.extend(self.step(0..prompt, 0)?);
                for position in prompt..length {
                    drawn.extend(self.step(position..position + 1, neighbours)?);
                }
            }
        }
        let pages = 0..self.layout.pages_for(length) as u32;
        let ranges = Vec::from_iter(self.layout.page_ranges(pages).map(|(_, range)| range));
        Ok((drawn, self.cache.checksums(&ranges)))
    }

    /// The neighbours come first, each with the first token of a sequence of its own.
    fn step(
        &mut self,
        positions: std::ops::Range<usize>,
        neighbours: usize,
    ) -> Result<Drawn, BackendError> {
        let pages = self.layout.pages_for(self.tokens.len()) as u32;
        let mut batch = Batch::default();
        for (nth, token) in (0..).zip(self.tokens.iter().cycle().take(neighbours)) {
            batch.push([token], 0, 1 + nth, &[pages + nth]);
            batch.want_logits();
        }
        let first_compared = positions.start.max(self.tokens.len() - COMPARED_TOKENS);
        let compared = positions.end.saturating_sub(first_compared);
        batch.push(&self.tokens[positions.clone()], positions.start, 0, &Vec::from_iter(0..pages));
        batch.follow(&self.tokens[..positions.start]);
        batch.want_logits_after_last(compared);
        let draw = Draw { logprobs: Some(COMPARED_LOGPROBS), ..Draw::default() };
        self.executor.start(vec![batch], vec![vec![draw; neighbours + compared]])?;
        Ok(self.executor.wait()?.remove(0).drawn.split_off(neighbours))
    }
}

#[cfg(test)]
mod tests {
    use baton_kernels::{NotFinite, Sampled};

    use super::*;

    #[test]
    fn one_bit_a_nan_or_a_missing_crc_is_a_difference() {
        let result = |logprob: f32, crcs: &[u32]| {
            (
                vec![Ok(Sampled { token: 1, logprob: Some(logprob), ..Sampled::default() })],
                crcs.into(),
            )
        };
        let verdict = |found, expected| {
            let Comparison { same_logprobs, same_pages, .. } =
                Comparison::of("".into(), &found, &expected);
            [same_logprobs, same_pages]
        };
        assert_eq!(verdict(result(-1.0, &[5]), result(-1.0, &[5])), [true; 2]);
        assert_eq!(verdict(result((-1f32).next_up(), &[4]), result(-1.0, &[5])), [false; 2]);
        let spoilt = || (vec![Err(NotFinite)], Vec::new());
        assert_eq!(verdict(spoilt(), spoilt()), [false; 2]);
    }
}
