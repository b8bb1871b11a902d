//! Cached rows to and from their [`RowFormat`].

use float8::F8E4M3;
use half::bf16;

use crate::{CacheDtype, RowFormat, weights::e8m0};

const GROUP: usize = RowFormat::FP8_GROUP;
const E4M3_MAX: f32 = 448.0;
/// Keeps a group of zeros from choosing a scale of zero.
const LEAST_MAGNITUDE: f32 = 1e-4;
const E8M0_NAN: u8 = 255;

pub fn encode(format: RowFormat, row: &[f32], to: &mut [u8]) {
    match format.dtype {
        CacheDtype::F32 => to.copy_from_slice(bytemuck::cast_slice(row)),
        CacheDtype::Bf16 => encode_bf16(row, to),
        CacheDtype::Fp8 => {
            let (packed, tail) = row.split_at(format.width - format.bf16_tail);
            let (codes, rest) = to.split_at_mut(packed.len());
            let (tail_bytes, scales) = rest.split_at_mut(2 * tail.len());
            encode_bf16(tail, tail_bytes);
            scales.fill(0);
            for ((group, codes), scale) in
                packed.chunks(GROUP).zip(codes.chunks_mut(GROUP)).zip(scales)
            {
                *scale = encode_fp8(group, codes);
            }
        }
    }
}

fn encode_bf16(values: &[f32], to: &mut [u8]) {
    for (&value, to) in values.iter().zip(to.as_chunks_mut().0) {
        *to = bf16::from_f32(value).to_le_bytes();
    }
}

/// Returns the E8M0 scale: the least power of two that brings the group within E4M3's range.
fn encode_fp8(group: &[f32], codes: &mut [u8]) -> u8 {
    if !group.iter().all(|value| value.is_finite()) {
        codes.fill(0);
        return E8M0_NAN;
    }
    let largest = group.iter().fold(LEAST_MAGNITUDE, |max, value| max.max(value.abs()));
    let exponent = (largest / E4M3_MAX).to_bits().div_ceil(1 << 23) as u8;
    for (value, code) in group.iter().zip(codes) {
        *code = F8E4M3::from_f32(value / e8m0(exponent)).to_bits();
    }
    exponent
}

/// Decodes the channels from `first` on, which must begin an fp8 group, and at most 64 of them.
#[inline(always)]
pub fn decode(format: RowFormat, row: &[u8], first: usize, to: &mut [f32]) {
    match format.dtype {
        CacheDtype::F32 => {
            for (to, bytes) in to.iter_mut().zip(row[4 * first..].as_chunks().0) {
                *to = f32::from_ne_bytes(*bytes);
            }
        }
        CacheDtype::Bf16 => decode_bf16(&row[2 * first..], to),
        CacheDtype::Fp8 => {
            let packed = format.width - format.bf16_tail;
            let (head, tail) = to.split_at_mut(packed.saturating_sub(first).min(to.len()));
            if !head.is_empty() {
                let scale = e8m0(row[packed + 2 * format.bf16_tail + first / GROUP]);
                for (to, &code) in head.iter_mut().zip(&row[first..]) {
                    *to = finite_e4m3(code) * scale;
                }
            }
            decode_bf16(&row[packed + 2 * first.saturating_sub(packed)..], tail);
        }
    }
}

#[inline(always)]
pub fn decode_bf16(bytes: &[u8], to: &mut [f32]) {
    let bytes = &bytes.as_chunks().0[..to.len()];
    for (to, bytes) in to.iter_mut().zip(bytes) {
        *to = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
    }
}

/// Branch-free, unlike `float8`'s, and leaves NaN to the scale.
#[inline(always)]
fn finite_e4m3(code: u8) -> f32 {
    let sign = u32::from(code & 0x80) << 24;
    let magnitude = u32::from(code & 0x7F);
    let normal = f32::from_bits((magnitude << 20) + (120 << 23));
    let value = if magnitude < 8 { magnitude as i32 as f32 / 512.0 } else { normal };
    f32::from_bits(value.to_bits() | sign)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(format: RowFormat, row: &[f32]) -> Vec<f32> {
        let mut bytes = vec![0xFF; format.bytes()];
        let mut back = vec![0.0; row.len()];
        encode(format, row, &mut bytes);
        for (group, to) in back.chunks_mut(GROUP).enumerate() {
            decode(format, &bytes, group * GROUP, to);
        }
        back
    }

    #[test]
    fn every_finite_e4m3_code_decodes_as_the_float8_crate_has_it() {
        for code in (0..=255).filter(|code| code & 0x7F != 0x7F) {
            assert_eq!(finite_e4m3(code), F8E4M3::from_bits(code).to_f32(), "code {code}");
        }
    }

    #[test]
    fn each_channel_comes_back_within_its_formats_precision() {
        let row: Vec<f32> =
            (0..150).map(|i| (1.5 + (i as f32).sin()) * (i / 64 * 99 + 1) as f32).collect();
        for (dtype, head, tail) in
            [(CacheDtype::F32, 0, 0), (CacheDtype::Bf16, 1, 1), (CacheDtype::Fp8, 16, 1)]
        {
            let back = round_trip(RowFormat { dtype, width: 150, bf16_tail: 70 }, &row);
            for (channel, (value, back)) in row.iter().zip(back).enumerate() {
                let bound = if channel < 80 { head } else { tail } as f32 / 256.0;
                assert!((back / value - 1.0).abs() <= bound, "{dtype} channel {channel}");
            }
        }
    }

    #[test]
    fn fp8_does_not_hide_a_nan_or_an_infinity() {
        let format = RowFormat { dtype: CacheDtype::Fp8, width: 2, bf16_tail: 0 };
        assert!(round_trip(format, &[f32::NAN, 1.0])[0].is_nan());
        assert!(round_trip(format, &[f32::INFINITY, 1.0])[0].is_nan());
        assert_eq!(round_trip(format, &[0.0, 0.0]), [0.0, 0.0]);
    }
}
