//! How a GPU rounds the activations of a product, so that the CPU can be given the same.

use float8::F8E4M3;
use half::bf16;

use crate::Encoding;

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
        if self == Self::BlockScaled && matches!(encoding, Encoding::Fp8 | Encoding::MxFp4) {
            row.chunks_mut(32).for_each(to_fp8);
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

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    /// DeepSeek's code rounds bf16 activations to E4M3 under one power of two for each 128.
    #[test]
    fn no_activation_is_rounded_further_than_deepseek_rounds_it() {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        let mut nearer = 0;
        for power in [1, 5, 15] {
            let value = |_| random.random_range(-2.0f32..2.0).powi(power);
            let mut exact = Vec::from_iter((0..1 << 14).map(value));
            Rounding::Bf16.apply(Encoding::MxFp4, &mut exact);
            let [mut own, mut theirs] = [exact.clone(), exact.clone()];
            Rounding::BlockScaled.apply(Encoding::MxFp4, &mut own);
            theirs.chunks_mut(128).for_each(to_fp8);
            for ((exact, own), theirs) in exact.iter().zip(own).zip(theirs) {
                assert!((own - exact).abs() <= (theirs - exact).abs(), "{exact}: {own} {theirs}");
                nearer += usize::from(own != theirs);
            }
        }
        assert!(nearer > 0);
    }
}
