//! How a GPU rounds the activations of a product, so that the CPU can be given the same.

use float8::F8E4M3;
use half::bf16;

use crate::{Encoding, weights::E2M1};

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    None,
    Bf16,
    BlockScaled,
}

impl Rounding {
    /// Rounds one row that is to be multiplied by weights of `encoding`.
    pub fn apply(self, encoding: Encoding, row: &mut [f32]) {
        if self != Self::None {
            row.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
        }
        match (self, encoding) {
            (Self::BlockScaled, Encoding::Fp8 | Encoding::MxFp4) => {
                row.chunks_mut(32).for_each(to_fp8)
            }
            (Self::BlockScaled, Encoding::NvFp4) => row.chunks_mut(64).for_each(to_nvfp4),
            _ => {}
        }
    }
}

fn largest(values: &[f32]) -> f32 {
    values.iter().fold(1e-30, |most, value| value.abs().max(most))
}

/// The least power of two that brings `values` within `limit`.
fn power_for(values: &[f32], limit: f32) -> f32 {
    f32::from_bits((largest(values) / limit).to_bits().next_multiple_of(1 << 23))
}

fn e4m3(value: f32) -> f32 {
    F8E4M3::from_f32(value).to_f32()
}

/// E4M3 under one power of two.
fn to_fp8(block: &mut [f32]) {
    let scale = power_for(block, 448.0);
    for value in block.iter_mut() {
        *value = e4m3(*value / scale) * scale;
    }
}

/// E2M1 under an E4M3 scale for each 16, and all under one power of two.
fn to_nvfp4(step: &mut [f32]) {
    let factor = power_for(step, 6.0 * 448.0);
    for block in step.chunks_mut(16) {
        let scale = e4m3(largest(block) / factor / 6.0) * factor;
        let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
        for value in block {
            let distance =
                |&code: &usize| ((E2M1[code] - (*value * inverse).abs()).abs().to_bits(), code % 2);
            *value = (E2M1[(0..8).min_by_key(distance).unwrap_or(0)] * scale).copysign(*value);
        }
    }
}
