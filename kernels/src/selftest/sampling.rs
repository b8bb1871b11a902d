//! The case for the sampler.

use rand::Rng;

use super::{Outcome, rig::Rig};
use crate::{Adjustment, Backend, Draw, Filter, Sampled};

const PLAIN: Filter = Filter { temperature: 0.7, ..Filter::GREEDY };
const FILTERS: [Filter; 6] = [
    Filter::GREEDY,
    PLAIN,
    Filter { top_k: 20, ..PLAIN },
    Filter { top_p: 0.8, ..PLAIN },
    Filter { min_p: 0.3, ..PLAIN },
    Filter { top_k: 50, top_p: 0.5, min_p: 0.01, temperature: 3.0 },
];

/// Logits are multiples of a quarter, so that many tie. The last row has a NaN.
pub fn sample(rig: &mut Rig<'_, impl Backend>) -> Outcome {
    let vocabulary = rig.size(4_201, 129_280);
    let rows = 4 * FILTERS.len() + 1;
    rig.begin_tokens(rows);
    let mut logits = Vec::from_iter(
        rig.noise(rows * vocabulary).iter().map(|x| (x.powi(3) * 8.0).round() / 4.0),
    );
    logits[rows * vocabulary - 7] = f32::NAN;
    let logits = rig.rows_of(&logits, vocabulary)?;
    let draw = |row: usize| {
        let adjust = |token| Adjustment { token, bias: 1.5, repetition: 1.3, penalty: 0.25 };
        let variant = row / FILTERS.len();
        let words = 0..vocabulary.div_ceil(32);
        Draw {
            adjustments: (0..vocabulary as u32)
                .step_by(3)
                .filter(|_| variant == 1)
                .map(adjust)
                .collect(),
            allowed: (variant == 2).then(|| words.map(|_| rig.random.random::<u32>()).collect()),
            filter: FILTERS[row % FILTERS.len()],
            uniform: rig.random.random(),
            logprobs: [None, Some(0), Some(5), Some(128)][variant % 4],
        }
    };
    let draws = Vec::from_iter((0..rows).map(draw));
    // An id is given as its bytes, so that a wrong one is a large error however large ids are.
    let entry = |(token, logprob): (u32, f32)| {
        token.to_le_bytes().map(f32::from).into_iter().chain([logprob])
    };
    let numbers = |Sampled { token, logits_checksum, logprob, rank, top }| {
        let own = [(token, logprob.unwrap_or(1.0)), (logits_checksum, 0.0), (rank, 0.0)];
        own.into_iter().chain(top).flat_map(entry)
    };
    let drawn = rig.sample(&logits, &draws)?;
    let timed = |b: &mut _, failure: &mut Option<_>| {
        *failure = failure.take().or(Backend::sample(b, &logits, &draws).err());
    };
    let mut failure = None;
    rig.measure([4 * rows * vocabulary, 0], &mut failure, timed, |_, _| Ok(()))?;
    failure.map_or(Ok(()), Err)?;
    Ok(drawn
        .into_iter()
        .flat_map(|drawn| drawn.map_or(vec![f32::NAN], |drawn| numbers(drawn).collect()))
        .collect())
}
