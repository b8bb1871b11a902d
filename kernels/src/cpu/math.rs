//! Scalar maths that vectorises, and gives the same bits on every processor.

/// How many partial sums a reduction keeps. It is part of the numerics, not of the processor.
pub const PARTIALS: usize = 16;

/// `e^x` to about one unit in the last place; exactly 1 at 0, and 0 below -87.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    const LEAST: f32 = -87.0;
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits of the mantissa.
    const ROUND: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    let clamped = x.clamp(LEAST, 88.0);
    let rounded = clamped.mul_add(std::f32::consts::LOG2_E, ROUND);
    let twos = rounded - ROUND;
    let rest = twos.mul_add(-LN_2_LOW, twos.mul_add(-LN_2_HIGH, clamped));
    let mut series = 1.0 / 5040.0f32;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series.mul_add(rest, 1.0 / factorial);
    }
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < LEAST { 0.0 } else { series * power }
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// The larger of the two, or `max` if `value` is NaN.
#[inline(always)]
pub fn larger(max: f32, value: f32) -> f32 {
    if value > max { value } else { max }
}

/// An integer that orders as `score` does, with ties won by the lower `index`. See [`index_of`].
#[inline(always)]
pub fn sort_key(score: f32, index: usize) -> u64 {
    // Adding zero turns -0.0 into 0.0, so that they tie.
    let bits = (score + 0.0).to_bits();
    let ordered = if bits >> 31 == 1 { !bits } else { bits | 1 << 31 };
    u64::from(ordered) << 32 | u64::from(!(index as u32))
}

#[inline(always)]
pub fn index_of(sort_key: u64) -> u32 {
    !(sort_key as u32)
}

/// Moves the `count` highest sort keys to the front, the lowest of them last.
pub fn keep_highest(sort_keys: &mut [u64], count: usize) -> &mut [u64] {
    sort_keys.select_nth_unstable_by(count - 1, |a, b| b.cmp(a));
    &mut sort_keys[..count]
}

/// Folds `values` into [`PARTIALS`] partial results by position, then merges those as a tree.
#[inline(always)]
pub fn reduce(
    values: &[f32],
    start: f32,
    fold: impl Fn(f32, f32) -> f32,
    merge: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut partials = [start; PARTIALS];
    let (whole, tail) = values.as_chunks::<PARTIALS>();
    for chunk in whole {
        for lane in 0..PARTIALS {
            partials[lane] = fold(partials[lane], chunk[lane]);
        }
    }
    for (partial, &value) in partials.iter_mut().zip(tail) {
        *partial = fold(*partial, value);
    }
    // Left to itself the compiler vectorises from the tree backwards, two lanes wide.
    let mut partials = std::hint::black_box(partials);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            partials[lane] = merge(partials[lane], partials[lane + half]);
        }
    }
    partials[0]
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    reduce(values, 0.0, |a, b| a + b, |a, b| a + b)
}

/// The largest value that is not NaN.
#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    reduce(values, f32::NEG_INFINITY, larger, larger)
}

/// `1 / sqrt(mean(x²) + eps)`.
#[inline(always)]
pub fn inverse_rms(values: &[f32], eps: f32) -> f32 {
    let squares = reduce(values, 0.0, |sum, x| x * x + sum, |a, b| a + b);
    1.0 / (squares / values.len() as f32 + eps).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_over_its_whole_range() {
        for step in -8700..8800 {
            let x = step as f32 / 100.0;
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 1.5e-7, "exp({x}) is off by {error}");
        }
        assert_eq!([exp(0.0), exp(f32::NEG_INFINITY)], [1.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
    }
}
