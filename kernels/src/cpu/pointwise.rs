//! Operations on one token's row.

use super::math::{inverse_rms, silu};
use crate::{Pairing, Rope};

#[inline(always)]
pub fn add(row: &mut [f32], other: &[f32]) {
    assert_eq!(row.len(), other.len());
    row.iter_mut().zip(other).for_each(|(value, other)| *value += other);
}

#[inline(always)]
pub fn rms_norm(row: &[f32], gain: &[f32], eps: f32, out: &mut [f32]) {
    assert!(row.len() == gain.len() && row.len() == out.len());
    let scale = inverse_rms(row, eps);
    for ((out, value), gain) in out.iter_mut().zip(row).zip(gain) {
        *out = value * scale * gain;
    }
}

#[inline(always)]
pub fn swiglu(gate: &mut [f32], up: &[f32]) {
    for (gate, up) in gate.iter_mut().zip(up) {
        *gate = silu(*gate) * up;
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
    let turn = |a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)| {
        (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
    };
    for head in row.chunks_exact_mut(rope.head_width) {
        let channels = &mut head[rope.first_channel..][..angles.len()];
        let angles = cosines.iter().zip(sines);
        match rope.pairing {
            Pairing::Adjacent => {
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
