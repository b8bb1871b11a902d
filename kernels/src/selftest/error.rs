//! How far a device's results are from the CPU's, and how far they may be.

/// Errors are the largest difference, as a share of the root mean square of the CPU's results.
pub const EXACT: f64 = 0.0;
/// For f32 sums in another order. Tensor cores also drop the low bits of each partial sum.
pub const SUMMED: f64 = 2e-4;
/// Where a result on the way is rounded to bf16 on a GPU and not on the CPU.
pub const ROUNDED: f64 = 4e-2;

/// The largest error of any row, each measured against its own size. Attention needs that, since a
/// token that averages thousands of values gives a far smaller result than one that sees a few.
pub fn error_by_rows(found: &[f32], expected: &[f32], width: Option<usize>) -> f64 {
    match width {
        Some(width) if found.len() == expected.len() && !found.is_empty() => {
            let rows = found.chunks(width).zip(expected.chunks(width));
            rows.map(|(found, expected)| error_between(found, expected)).fold(0.0, f64::max)
        }
        _ => error_between(found, expected),
    }
}

/// Infinite if the lengths differ, or if only one has a NaN in some place.
pub fn error_between(found: &[f32], expected: &[f32]) -> f64 {
    let numbers = || expected.iter().filter(|value| !value.is_nan());
    let squares: f64 = numbers().map(|&value| f64::from(value).powi(2)).sum();
    if found.len() != expected.len() || squares == 0.0 {
        return f64::INFINITY;
    }
    let difference = |(found, expected): (&f32, &f32)| match (found.is_nan(), expected.is_nan()) {
        (false, false) => f64::from(found - expected).abs(),
        (true, true) => 0.0,
        _ => f64::INFINITY,
    };
    let largest = found.iter().zip(expected).map(difference).fold(0.0, f64::max);
    largest / (squares / numbers().count() as f64).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_rows_rounding_passes_and_a_small_rows_mistake_does_not() {
        let expected = Vec::from_iter([2.0].into_iter().chain([0.01; 999]));
        let [mut rounded, mut wrong] = [expected.clone(), expected.clone()];
        rounded[0] += 1.0 / 256.0;
        wrong[1] *= 1.1;
        assert!(error_by_rows(&rounded, &expected, Some(1)) < ROUNDED);
        assert!(error_by_rows(&wrong, &expected, Some(1)) > ROUNDED);
    }

    #[test]
    fn one_wrong_value_a_lone_nan_or_no_result_at_all_is_an_error() {
        assert_eq!(error_between(&[2.0, -1.0, f32::NAN], &[2.0, -2.0, f32::NAN]), 0.5);
        for (found, expected) in [(&[f32::NAN][..], &[1.0][..]), (&[1.0], &[1.0, 1.0]), (&[], &[])]
        {
            assert_eq!(error_between(found, expected), f64::INFINITY);
        }
    }
}
