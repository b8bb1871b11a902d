//! Launches the sampler, and reads what it drew.

use bytemuck::{Pod, Zeroable};

use super::{
    Cuda,
    arguments::NOWHERE,
    card::Result,
    kernel::Grid,
    module::{MOST_LOGPROBS, Module},
    step::Rows,
};
use crate::{Draw, Filter, NotFinite, Sampled};

const ADJUSTMENT_WORDS: usize = 4;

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

/// The chosen token and then the likeliest, each with the bits of its logprob.
type Drawn = [[u32; 2]; 1 + MOST_LOGPROBS];

type Outcome = std::result::Result<Sampled, NotFinite>;

impl Cuda {
    /// The step must have been issued. This waits for it.
    pub(super) fn draw(&mut self, logits: &Rows, draws: &[Draw]) -> Result<Vec<Outcome>> {
        let vocabulary = logits.width;
        // Every draw may have a mask, and one may adjust every token. More take several launches.
        let most_words = draws.len() * vocabulary.div_ceil(32) + ADJUSTMENT_WORDS * vocabulary;
        self.draws.reserve(draws.len() * size_of::<Order>() + 4 * most_words)?;
        self.drawn.reserve(draws.len() * size_of::<Drawn>())?;
        let [work] = self.queue.scratch([4 * draws.len() * vocabulary]);

        let mut outcomes = Vec::with_capacity(draws.len());
        while outcomes.len() < draws.len() {
            let (mut orders, mut words) = (Vec::new(), Vec::new());
            for draw in &draws[outcomes.len()..] {
                if !orders.is_empty() && words.len() + words_of(draw) > most_words {
                    break;
                }
                orders.push(order(draw, vocabulary, &mut words));
            }
            let orders_at =
                self.draws.send(&[bytemuck::cast_slice(&orders), bytemuck::cast_slice(&words)])?;
            let words_at = orders_at + size_of_val(&orders[..]);
            let rows = logits.start() + 4 * outcomes.len() * vocabulary;
            let results = self.drawn.reserve(0)?;
            let threads = (vocabulary / 8).next_multiple_of(32).clamp(32, 512);
            self.queue.launch(
                Module::Sample,
                "sample",
                Grid { blocks: [orders.len(), 1, 1], threads, shared_bytes: 0 },
                &[&rows, &vocabulary, &orders_at, &words_at, &work, &results],
            );
            self.queue.issue(None)?;
            if self.queue.stream.is_surveying() {
                break;
            }
            self.drawn.fetch(orders.len() * size_of::<Drawn>())?;
            self.queue.wait()?;
            let drawn = self.drawn.fetched::<Drawn>(orders.len()).iter().zip(&orders);
            outcomes.extend(drawn.map(|(drawn, order)| outcome(drawn, order, vocabulary)));
        }
        Ok(outcomes)
    }
}

fn outcome([[token, logprob], top @ ..]: &Drawn, order: &Order, vocabulary: usize) -> Outcome {
    if *token as usize >= vocabulary {
        return Err(NotFinite);
    }
    let wanted = (order.logprobs != NOWHERE).then_some(order.logprobs as usize);
    let top = top[..wanted.unwrap_or(0)].iter().map(|&[token, bits]| (token, f32::from_bits(bits)));
    Ok(Sampled {
        token: *token,
        logprob: wanted.map(|_| f32::from_bits(*logprob)),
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
