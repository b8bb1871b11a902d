//! Random weights that any device can make for itself, as `cuda/randomize.cu` does.

use crate::{Encoding, ScaleEncoding};

/// A matrix's codes are hashes of their places, so a rank makes only its own share. All its blocks
/// have one scale.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Noise {
    pub seed: u32,
    /// A code is the bits of its hash that are in `keep`, plus `base`.
    pub keep: u32,
    pub base: u32,
    pub scale_bits: u32,
    pub overall_scale: f32,
}

impl Noise {
    /// Values are near `1 / sqrt(inputs)`, so that a product is about as large as its input.
    pub fn new(seed: u32, encoding: Encoding, scales: ScaleEncoding, inputs: usize) -> Self {
        let shrink = inputs.max(1).ilog2().div_ceil(2);
        // The sign, the mantissa and two bits of the exponent are random.
        let (keep, base) = match encoding {
            Encoding::F32 => (0x81FF_FFFF, (127 - 3 - shrink) << 23),
            Encoding::Bf16 => (0x81FF, (127 - 3 - shrink) << 7),
            Encoding::F16 => (0x8FFF, (15 - 3u32).saturating_sub(shrink) << 10),
            Encoding::Fp8 => (0x9F, (7 - 3) << 3),
            Encoding::MxFp4 | Encoding::NvFp4 => (0xF, 0),
        };
        // E2M1 codes are about four times as large as the others.
        let exponent = 127 - shrink - if encoding == Encoding::Fp8 { 0 } else { 2 };
        const E4M3_ONE: u32 = 0x38;
        let (scale_bits, overall_scale) = match scales {
            ScaleEncoding::F32 => (exponent << 23, 1.0),
            ScaleEncoding::E8M0 => (exponent, 1.0),
            ScaleEncoding::E4M3 => (E4M3_ONE, f32::from_bits(exponent << 23)),
        };
        Self { seed, keep, base, scale_bits, overall_scale }
    }

    #[inline(always)]
    pub fn code(&self, row: usize, column: usize) -> u32 {
        let of_row = scramble(self.seed.wrapping_add(row as u32));
        (scramble(of_row ^ column as u32) & self.keep) + self.base
    }
}

/// Each bit of the result depends on every bit of `value`.
#[inline(always)]
fn scramble(value: u32) -> u32 {
    let value = (value ^ value >> 16).wrapping_mul(0x85EB_CA6B);
    let value = (value ^ value >> 13).wrapping_mul(0xC2B2_AE35);
    value ^ value >> 16
}

#[cfg(test)]
mod tests {
    use crate::{Encoding::*, ScaleEncoding, Weights};

    #[test]
    fn in_every_format_a_row_is_centred_and_about_one_long() {
        for (encoding, scales) in [
            (F32, None),
            (F16, None),
            (Bf16, None),
            (Fp8, Some((ScaleEncoding::F32, [128, 128]))),
            (Fp8, Some((ScaleEncoding::E8M0, [128, 128]))),
            (MxFp4, Some((ScaleEncoding::E8M0, [1, 32]))),
            (NvFp4, Some((ScaleEncoding::E4M3, [1, 16]))),
        ] {
            let weights = Weights::random([2, 4096], encoding, scales, 7);
            let [first, second] =
                [0, 1].map(|row| Vec::from_iter((0..4096).map(|at| weights.value(row, at))));
            let dot = |other: &[f32]| first.iter().zip(other).map(|(a, b)| a * b).sum::<f32>();
            assert!((0.4..1.0).contains(&dot(&first)), "{encoding}: {}", dot(&first));
            assert!(dot(&second).abs() < 0.05 && dot(&[1.0 / 64.0; 4096]).abs() < 0.05);
        }
    }
}
