//! Hyper-connections (mHC) on one token's residual streams.

use super::{
    Cpu,
    math::{exp, inverse_rms, larger, sigmoid},
    pointwise::add_scaled,
    scratch::Scratch,
};
use crate::HyperConnection;

/// Turns the projection's outputs in `mixes` into `pre`, `post` and `comb`, for `count` streams.
#[inline(always)]
pub fn compute_weights(
    streams: &[f32],
    count: usize,
    connection: &HyperConnection<Cpu>,
    mixes: &mut [f32],
) {
    // The RMSNorm of the streams is a single factor, so it can be applied after the projection.
    let norm = inverse_rms(streams, connection.norm_eps);
    for (at, (mix, base)) in mixes.iter_mut().zip(connection.base.iter()).enumerate() {
        *mix = *mix * norm * connection.scale[(at / count).min(2)] + base;
    }
    let (pre, rest) = mixes.split_at_mut(count);
    pre.iter_mut().for_each(|weight| *weight = sigmoid(*weight) + connection.eps);
    if let Some((post, comb)) = rest.split_at_mut_checked(count) {
        post.iter_mut().for_each(|weight| *weight = 2.0 * sigmoid(*weight));
        sinkhorn(comb, count, connection.eps, connection.sinkhorn_rounds);
    }
}

/// Turns a square of logits into weights whose rows and columns each sum to about 1.
#[inline(always)]
fn sinkhorn(square: &mut [f32], side: usize, eps: f32, rounds: usize) {
    for row in square.chunks_exact_mut(side) {
        let max = row.iter().copied().fold(f32::MIN, larger);
        row.iter_mut().for_each(|logit| *logit = exp(*logit - max));
        let total: f32 = row.iter().sum();
        row.iter_mut().for_each(|weight| *weight = *weight / total + eps);
    }
    let mut divide = |between_lines: usize, within_line: usize| {
        for line in 0..side {
            let places = (0..side).map(|at| line * between_lines + at * within_line);
            let total = places.clone().map(|at| square[at]).sum::<f32>() + eps;
            places.for_each(|at| square[at] /= total);
        }
    };
    divide(1, side);
    for _ in 1..rounds {
        divide(side, 1);
        divide(1, side);
    }
}

#[inline(always)]
pub fn mix_input(streams: &[f32], weights: &[f32], out: &mut [f32]) {
    out.fill(0.0);
    for (stream, &weight) in streams.chunks_exact(out.len()).zip(weights) {
        add_scaled(out, stream, weight);
    }
}

#[inline(always)]
pub fn add_output(streams: &mut [f32], weights: &[f32], update: &[f32], scratch: &mut Scratch) {
    let width = update.len();
    let count = streams.len() / update.len();
    let [before] = scratch.carve([streams.len()]);
    before.copy_from_slice(streams);
    let (post, comb) = weights[count..].split_at(count);
    for (to, stream) in streams.chunks_exact_mut(width).enumerate() {
        stream.iter_mut().zip(update).for_each(|(value, update)| *value = post[to] * update);
        for (from, source) in before.chunks_exact(width).enumerate() {
            add_scaled(stream, source, comb[from * count + to]);
        }
    }
}
