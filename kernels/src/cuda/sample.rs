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

impl Cuda {
    /// The step must have been issued.
    pub(super) fn draw(
        &mut self,
        logits: &Rows,
        draws: &[Draw],
    ) -> Result<Vec<std::result::Result<Sampled, NotFinite>>> {
        let (vocabulary, mut words) = (logits.width, Vec::new());
        let orders = Vec::from_iter(draws.iter().map(|draw| order(draw, vocabulary, &mut words)));
        let (order_bytes, word_bytes) =
            (bytemuck::cast_slice(&orders), bytemuck::cast_slice(&words));
        let sizes = [
            order_bytes.len(),
            word_bytes.len(),
            4 * draws.len() * vocabulary,
            size_of::<Drawn>() * draws.len(),
        ];
        let [orders_at, words_at, work, results] = self.queue.scratch(sizes);
        // Without its scratch, this fails before anything is copied.
        self.queue.issue(None)?;
        self.queue.stream.copy_in(&[(orders_at, order_bytes), (words_at, word_bytes)])?;
        let threads = (vocabulary / 8).next_multiple_of(32).clamp(32, 512);
        let grid = Grid { blocks: [draws.len(), 1, 1], threads, shared_bytes: 0 };
        self.queue.launch(
            Module::Sample,
            "sample",
            grid,
            &[logits, &vocabulary, &orders_at, &words_at, &work, &results],
        );
        self.queue.issue(None)?;

        let read = |([[token, logprob], top @ ..], order): (Drawn, &Order)| {
            let wanted = (order.logprobs != NOWHERE).then_some(order.logprobs as usize);
            let top = top[..wanted.unwrap_or(0)]
                .iter()
                .map(|&[token, bits]| (token, f32::from_bits(bits)));
            let sampled = Sampled {
                token,
                logprob: wanted.map(|_| f32::from_bits(logprob)),
                top: top.collect(),
            };
            if (token as usize) < vocabulary { Ok(sampled) } else { Err(NotFinite) }
        };
        Ok(self
            .queue
            .stream
            .download(results, draws.len())?
            .into_iter()
            .zip(&orders)
            .map(read)
            .collect())
    }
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
