//! Operations on one token's row.

use super::math::{inverse_rms, silu, sum};
use crate::{Pairing, Rope};

#[inline(always)]
pub fn add(row: &mut [f32], other: &[f32]) {
    assert_eq!(row.len(), other.len());
    row.iter_mut().zip(other).for_each(|(value, other)| *value += other);
}

#[inline(always)]
pub fn rms_norm(row: &[f32], gain: &[f32], eps: f32, out: &mut [f32]) {
    assert!(row.len().is_multiple_of(gain.len()) && row.len() == out.len());
    for (row, out) in row.chunks(gain.len()).zip(out.chunks_mut(gain.len())) {
        let scale = inverse_rms(row, eps);
        for ((out, value), gain) in out.iter_mut().zip(row).zip(gain) {
            *out = value * scale * gain;
        }
    }
}

#[inline(always)]
pub fn normalize_heads(row: &mut [f32], head_width: usize, eps: f32) {
    for head in row.chunks_exact_mut(head_width) {
        let scale = inverse_rms(head, eps);
        head.iter_mut().for_each(|value| *value *= scale);
    }
}

#[inline(always)]
pub fn subtract_mean(row: &mut [f32]) {
    let mean = sum(row) / row.len() as f32;
    row.iter_mut().for_each(|value| *value -= mean);
}

#[inline(always)]
pub fn add_scaled(row: &mut [f32], other: &[f32], scale: f32) {
    assert_eq!(row.len(), other.len());
    row.iter_mut().zip(other).for_each(|(value, other)| *value = other.mul_add(scale, *value));
}

/// Clamping lets a NaN through, where `min` would hide it.
#[inline(always)]
pub fn swiglu(gate: &mut [f32], up: &[f32], limit: f32) {
    for (gate, up) in gate.iter_mut().zip(up) {
        *gate = silu(gate.clamp(f32::NEG_INFINITY, limit)) * up.clamp(-limit, limit);
    }
}

/// Copies a part of each head of `row` to `out`, leaving out its first `skipped` channels.
pub fn take_part(row: &[f32], heads: usize, skipped: usize, out: &mut [f32]) {
    let width = out.len() / heads;
    for (head, out) in row.chunks(row.len() / heads).zip(out.chunks_mut(width)) {
        out.copy_from_slice(&head[skipped..][..width]);
    }
}

pub fn join([first, second]: [&[f32]; 2], heads: usize, out: &mut [f32]) {
    let parts = first.chunks(first.len() / heads).zip(second.chunks(second.len() / heads));
    for ((first, second), out) in parts.zip(out.chunks_mut(out.len() / heads)) {
        out[..first.len()].copy_from_slice(first);
        out[first.len()..].copy_from_slice(second);
    }
}

/// All the cosines, then all the sines. `libm` gives the same bits on every host.
pub fn angles(frequencies: &[f32], position: f32, out: &mut [f32]) {
    let (cosines, sines) = out.split_at_mut(frequencies.len());
    for ((frequency, cos), sin) in frequencies.iter().zip(cosines).zip(sines) {
        (*sin, *cos) = libm::sincosf(position * frequency);
    }
}

#[inline(always)]
pub fn rope(row: &mut [f32], angles: &[f32], rope: Rope) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let turn = |a: &mut f32, b: &mut f32, (cos, &sin): (&f32, &f32)| {
        let sin = if rope.inverse { -sin } else { sin };
        (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
    };
    for head in row.chunks_exact_mut(rope.head_width) {
        let channels = &mut head[rope.first_channel..][..angles.len()];
        let angles = cosines.iter().zip(sines);
        match rope.pairing {
            Pairing::Interleaved => {
                for ([a, b], angle) in channels.as_chunks_mut().0.iter_mut().zip(angles) {
                    turn(a, b, angle);
                }
            }
            Pairing::Halves => {
                let (low, high) = channels.split_at_mut(cosines.len());
                for ((a, b), angle) in low.iter_mut().zip(high).zip(angles) {
                    turn(a, b, angle);
                }
            }
        }
    }
}
