//! The choice of one token from one row of logits. Ties go to the lower id.

use std::cmp::Ordering;

use bytemuck::{Pod, Zeroable};

use super::{
    math::{self, exp},
    scratch::Scratch,
};
use crate::{Draw, Filter, NotFinite, Sampled};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Candidate {
    token: u32,
    weight: f32,
}

fn likelier_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.weight.total_cmp(&a.weight).then(a.token.cmp(&b.token))
}

#[inline(always)]
pub fn sample(logits: &[f32], draw: &Draw, scratch: &mut Scratch) -> Result<Sampled, NotFinite> {
    if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
        return Err(NotFinite);
    }
    let logits_checksum = checksum(logits);
    let [work, candidates] = scratch.carve::<f32, 2>([logits.len(), 2 * logits.len()]);
    let candidates = bytemuck::cast_slice_mut(candidates);

    work.copy_from_slice(logits);
    for change in &draw.adjustments {
        let logit = work[change.token as usize] + change.bias;
        let logit = if logit > 0.0 { logit / change.repetition } else { logit * change.repetition };
        work[change.token as usize] = (logit - change.penalty).clamp(f32::MIN, f32::MAX);
    }
    for (logits, word) in work.chunks_mut(32).zip(draw.allowed.as_deref().unwrap_or_default()) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
        }
    }
    let token = choose(work, draw, candidates);

    let Some(wanted) = draw.logprobs else {
        return Ok(Sampled { token, logits_checksum, ..Sampled::default() });
    };
    let most = math::max(logits);
    for (weight, logit) in work.iter_mut().zip(logits) {
        *weight = exp(logit - most);
    }
    let log_total = libm::logf(math::sum(work));
    let logprob = |token: u32| logits[token as usize] - most - log_total;
    let top = likeliest(logits, wanted).into_iter().map(|token| (token, logprob(token))).collect();
    let own = logits[token as usize];
    let rank = logits.iter().fold(1, |rank, &logit| rank + u32::from(logit > own));
    Ok(Sampled { token, logits_checksum, logprob: Some(logprob(token)), rank, top })
}

#[inline(always)]
fn checksum(logits: &[f32]) -> u32 {
    let term = |(at, logit): (usize, &f32)| logit.to_bits().wrapping_mul(2 * at as u32 + 1);
    logits.iter().enumerate().map(term).fold(0, u32::wrapping_add)
}

#[inline(always)]
fn choose(logits: &mut [f32], draw: &Draw, candidates: &mut [Candidate]) -> u32 {
    let Filter { temperature, min_p, top_k, top_p } = draw.filter;
    let most = math::max(logits);
    if temperature == 0.0 {
        return logits.iter().position(|&logit| logit == most).unwrap_or_default() as u32;
    }
    for logit in &mut *logits {
        *logit = exp((*logit - most) / temperature);
    }

    let mut kept = 0;
    for (token, &weight) in (0..).zip(&*logits) {
        candidates[kept] = Candidate { token, weight };
        kept += usize::from(weight > 0.0 && weight >= min_p);
    }
    if (1..kept).contains(&top_k) {
        candidates[..kept].select_nth_unstable_by(top_k, likelier_first);
        kept = top_k;
        // Selection leaves an order that may differ between compilers.
        candidates[..kept].sort_unstable_by(likelier_first);
    }
    if top_p < 1.0 {
        kept = nucleus(&mut candidates[..kept], top_p.into());
    }
    let candidates = &candidates[..kept];
    candidates[count_to_pass(candidates, draw.uniform * mass(candidates)) - 1].token
}

/// Moves the fewest likeliest candidates that pass `share` of the mass to the front; counts them.
fn nucleus(candidates: &mut [Candidate], share: f64) -> usize {
    let total = mass(candidates);
    // Those below this cannot fill the rest of the mass even together, so need no sorting.
    let floor = (0.5 * (1.0 - share) * total / candidates.len() as f64) as f32;
    let mut kept = 0;
    for index in 0..candidates.len() {
        candidates[kept] = candidates[index];
        kept += usize::from(candidates[index].weight >= floor);
    }
    candidates[..kept].sort_unstable_by(likelier_first);
    count_to_pass(&candidates[..kept], (share * total).next_down())
}

fn mass(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.weight)).sum()
}

/// How many candidates it takes for their mass to exceed `target`; all of them if it never does.
fn count_to_pass(candidates: &[Candidate], target: f64) -> usize {
    let mut so_far = 0.0;
    let last = candidates.iter().position(|candidate| {
        so_far += f64::from(candidate.weight);
        so_far > target
    });
    last.map_or(candidates.len(), |last| last + 1)
}

/// The ids of the `count` largest logits, largest first.
fn likeliest(logits: &[f32], count: usize) -> Vec<u32> {
    if count == 0 {
        return Vec::new();
    }
    let mut best: Vec<u32> = Vec::with_capacity(count + 1);
    for (token, &logit) in (0..).zip(logits) {
        if best.len() < count || best.last().is_some_and(|&last| logit > logits[last as usize]) {
            best.insert(best.partition_point(|&other| logits[other as usize] >= logit), token);
            best.truncate(count);
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Adjustment;

    const PLAIN: Filter = Filter { temperature: 1.0, ..Filter::GREEDY };

    fn logits() -> [f32; 4] {
        [0.1, 0.4, 0.2, 0.3].map(f32::ln)
    }

    fn draw(filter: Filter, uniform: f64) -> Draw {
        Draw { adjustments: Vec::new(), allowed: None, filter, uniform, logprobs: None }
    }

    /// How often each token is drawn as the random number sweeps `[0, 1)` in 2,100 steps.
    fn counts(filter: Filter) -> [u32; 4] {
        let mut counts = [0; 4];
        for step in 0..2100 {
            let draw = draw(filter, (f64::from(step) + 0.5) / 2100.0);
            counts[sample(&logits(), &draw, &mut Scratch::default()).unwrap().token as usize] += 1;
        }
        counts
    }

    #[test]
    fn each_filter_gives_the_distribution_that_it_defines() {
        assert_eq!(counts(Filter::GREEDY), [0, 2100, 0, 0]);
        assert_eq!(counts(PLAIN), [210, 840, 420, 630]);
        assert_eq!(counts(Filter { temperature: 0.5, ..PLAIN }), [70, 1120, 280, 630]);
        assert_eq!(counts(Filter { temperature: 1e-40, ..PLAIN }), [0, 2100, 0, 0]);
        assert_eq!(counts(Filter { top_k: 2, ..PLAIN }), [0, 1200, 0, 900]);
        assert_eq!(counts(Filter { top_p: 0.65, ..PLAIN }), [0, 1200, 0, 900]);
        assert_eq!(counts(Filter { top_p: 0.0, ..PLAIN }), [0, 2100, 0, 0]);
        assert_eq!(counts(Filter { min_p: 0.6, ..PLAIN }), [0, 1200, 0, 900]);
        assert_eq!(counts(Filter { top_k: 2, top_p: 0.55, ..PLAIN }), [0, 2100, 0, 0]);
    }

    #[test]
    fn adjustments_change_the_choice_but_not_the_logprobs() {
        let adjustments = vec![Adjustment { token: 1, bias: 0.0, repetition: 2.0, penalty: 0.0 }];
        let draw = Draw { adjustments, logprobs: Some(2), ..draw(Filter::GREEDY, 0.0) };
        let sampled = sample(&logits(), &draw, &mut Scratch::default()).unwrap();
        assert_eq!((sampled.token, sampled.top[0].0, sampled.top[1].0), (3, 1, 3));
        assert!((sampled.logprob.unwrap() - 0.3f32.ln()).abs() < 1e-6);
        assert!((sampled.top[0].1 - 0.4f32.ln()).abs() < 1e-6);
    }

    #[test]
    fn ties_go_to_the_lower_id() {
        let draw = Draw { logprobs: Some(2), ..draw(Filter { top_k: 1, ..PLAIN }, 0.99) };
        let sampled = sample(&[0.0, 1.0, 1.0, 1.0], &draw, &mut Scratch::default()).unwrap();
        assert_eq!((sampled.token, sampled.top[0].0, sampled.top[1].0), (1, 1, 2));
    }

    #[test]
    fn a_nan_is_reported_rather_than_sampled_around() {
        let result = sample(&[1.0, f32::NAN], &draw(Filter::GREEDY, 0.0), &mut Scratch::default());
        assert_eq!(result, Err(NotFinite));
    }
}
