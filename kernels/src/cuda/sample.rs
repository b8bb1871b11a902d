//! Launches the sampler, and reads what it drew.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::{
    arguments::{Address, Argument, NOWHERE},
    exchange::Transfer,
    gpu::Result,
    kernel::Grid,
    module::{LOGIT_CHUNK, MOST_LOGPROBS, Module},
    queue::{COUNTERS, Queue},
    rows::Rows,
    stream::{Buffer, Stream},
    workspace::{Readback, Upload},
};
use crate::{Draw, Filter, NotFinite, Parallelism, Sampled};

const ADJUSTMENT_WORDS: usize = 4;
/// The sizes of `Summary` and of `Tally` in `cuda/sample.cu`.
const SUMMARY_BYTES: usize = 16;
const TALLY_WORDS: usize = 3;

/// As `Draw` in `cuda/sample.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Order {
    uniform: f64,
    filter: [f32; 3],
    top_k: u32,
    /// Where each begins among the words, and its count.
    adjustments: [u32; 2],
    allowed: [u32; 2],
    logprobs: u32,
    unused: u32,
}

/// As `Sampled` in `cuda/sample.cu`. Each token has the bits of its logprob.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Drawn {
    chosen: [u32; 2],
    logits_checksum: u32,
    rank: u32,
    top: [[u32; 2]; MOST_LOGPROBS],
}

type Outcome = std::result::Result<Sampled, NotFinite>;

pub struct Sampler {
    orders: Upload,
    results: Readback,
    /// The draws whose results have not been taken, and the width of their logits.
    started: Vec<Order>,
    vocabulary: usize,
    kept: Option<KeptTokens>,
}

/// The tokens of the last draws, on the GPU, for the next step to take as inputs, or for this
/// step to judge its drafts by.
struct KeptTokens {
    /// The sampler writes these, on a rank that has logits.
    own: Buffer,
    /// Every rank's `own`, and where among them the drawn ones are. A rank that draws for itself
    /// needs none.
    gathered: Option<(Buffer, Address)>,
}

impl Sampler {
    pub fn new(stream: &Arc<Stream>) -> Self {
        Self {
            orders: Upload::new(stream),
            results: Readback::new(stream),
            started: Vec::new(),
            vocabulary: 0,
            kept: None,
        }
    }

    pub fn keep_tokens(&mut self, draws: usize, queue: &Queue) -> Result<()> {
        if draws == 0 {
            self.kept = None;
            return Ok(());
        }
        let all = Parallelism::new(queue.exchange.split, queue.exchange.ranks());
        let own = queue.stream.upload(&vec![0u32; draws])?;
        let gathered =
            (all.ranks > all.data_ranks()).then(|| queue.stream.allocate(all.ranks * own.bytes));
        let before = (0..all.ranks).take_while(|&rank| !all.computes_logits(rank)).count();
        let gathered = gathered.transpose()?.map(|buffer| {
            let drawn = buffer.start + before * own.bytes;
            (buffer, drawn)
        });
        self.kept = Some(KeptTokens { own, gathered });
        Ok(())
    }

    /// Where the kernels find the last draws' tokens, after [`Self::share_tokens`].
    pub fn kept_tokens(&self) -> Address {
        let start = |kept: &KeptTokens| kept.gathered.as_ref().map_or(kept.own.start, |all| all.1);
        self.kept.as_ref().map(start).unwrap_or_default()
    }

    /// Gives the other ranks the drawn tokens.
    pub fn share_tokens(&self, queue: &mut Queue) {
        if let Some(KeptTokens { own, gathered: Some((all, _)) }) = &self.kept {
            queue.transfer(Transfer::Gather { from: own.start, to: all.start, bytes: own.bytes });
        }
    }

    /// Takes all the memory that it has been asked for so far.
    pub fn reserve(&mut self) -> Result<()> {
        self.orders.reserve(0).and(self.results.reserve(0)).map(drop)
    }

    /// The step must have been issued. This waits for it only if the draws take several launches.
    pub fn start(&mut self, logits: &Rows, draws: &[Draw], queue: &mut Queue) -> Result<()> {
        if draws.is_empty() {
            return Ok(());
        }
        let vocabulary = logits.width;
        // Every draw may have a mask, and one may adjust every token. More take several launches.
        let most_words = draws.len() * vocabulary.div_ceil(32) + ADJUSTMENT_WORDS * vocabulary;
        self.orders.reserve(draws.len() * size_of::<Order>() + 4 * most_words)?;
        let results = self.results.reserve(draws.len() * size_of::<Drawn>())?;
        let chunks = vocabulary.div_ceil(LOGIT_CHUNK);
        let [summaries, candidates] =
            queue.scratch([SUMMARY_BYTES * chunks, 8 * vocabulary].map(|row| draws.len() * row));
        assert!(self.kept.as_ref().is_none_or(|kept| 4 * draws.len() <= kept.own.bytes));

        self.vocabulary = vocabulary;
        self.started.clear();
        while self.started.len() < draws.len() {
            let first = self.started.len();
            if first > 0 {
                queue.wait()?;
            }
            let mut words = Vec::new();
            for draw in draws[first..].iter().take(COUNTERS / TALLY_WORDS) {
                if self.started.len() > first && words.len() + words_of(draw) > most_words {
                    break;
                }
                self.started.push(order(draw, vocabulary, &mut words));
            }
            let orders = &self.started[first..];
            let orders_at =
                self.orders.send(&[bytemuck::cast_slice(orders), bytemuck::cast_slice(&words)])?;
            let words_at = orders_at + size_of_val(orders);
            let rows = logits.floats() + 4 * first * vocabulary;
            let results = results + first * size_of::<Drawn>();
            let kept =
                self.kept.as_ref().map(|kept| kept.own.start + 4 * first).unwrap_or_default();
            let tallies = queue.counters(TALLY_WORDS * orders.len());
            let grid = Grid::large([orders.len(), chunks, 1], vocabulary / 8);
            let grid = Grid { shared_bytes: 4 * vocabulary.min(LOGIT_CHUNK), ..grid };
            let given: [&dyn Argument; 5] = [&rows, &vocabulary, &orders_at, &words_at, &summaries];
            queue.launch(Module::Sample, "survey_logits", grid, &given);
            let given = [&given[..], &[&tallies, &candidates, &results, &kept]].concat();
            queue.launch(Module::Sample, "sample", grid, &given);
            queue.issue(None)?;
        }
        if queue.stream.is_surveying() {
            self.started.clear();
        }
        Ok(())
    }

    /// The draws must have been waited for.
    pub fn take_outcomes(&mut self) -> Vec<Outcome> {
        let drawn = self.results.read::<Drawn>(self.started.len()).iter();
        let outcomes = drawn.zip(self.started.drain(..));
        outcomes.map(|(drawn, order)| outcome(drawn, &order, self.vocabulary)).collect()
    }
}

fn outcome(drawn: &Drawn, order: &Order, vocabulary: usize) -> Outcome {
    let Drawn { chosen: [token, logprob], logits_checksum, rank, top } = drawn;
    if *token as usize >= vocabulary {
        return Err(NotFinite);
    }
    let wanted = (order.logprobs != NOWHERE).then_some(order.logprobs as usize);
    let top = top[..wanted.unwrap_or(0)].iter().map(|&[token, bits]| (token, f32::from_bits(bits)));
    Ok(Sampled {
        token: *token,
        logits_checksum: *logits_checksum,
        logprob: wanted.map(|_| f32::from_bits(*logprob)),
        rank: wanted.map_or(0, |_| *rank),
        top: top.collect(),
    })
}

fn words_of(draw: &Draw) -> usize {
    ADJUSTMENT_WORDS * draw.adjustments.len() + draw.allowed.as_deref().unwrap_or_default().len()
}

fn order(draw: &Draw, vocabulary: usize, words: &mut Vec<u32>) -> Order {
    let Filter { temperature, min_p, top_k, top_p } = draw.filter;
    let adjustments = [words.len(), draw.adjustments.len()];
    for change in &draw.adjustments {
        words.push(change.token);
        words.extend([change.bias, change.repetition, change.penalty].map(f32::to_bits));
    }
    let mask = draw.allowed.as_deref().unwrap_or_default();
    let allowed = [words.len(), mask.len()];
    words.extend(mask);
    Order {
        uniform: draw.uniform,
        filter: [temperature, min_p, top_p],
        top_k: top_k.min(vocabulary) as u32,
        adjustments: adjustments.map(|n| n as u32),
        allowed: allowed.map(|n| n as u32),
        logprobs: draw
            .logprobs
            .map_or(NOWHERE, |count| count.min(vocabulary).min(MOST_LOGPROBS) as u32),
        unused: 0,
    }
}
