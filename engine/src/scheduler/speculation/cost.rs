//! What another row and a drafter's pass cost, from the times of recent steps.
//!
//! A step of `rows` is taken to last as `rows ^ exponent`. The exponent is near 0 while the weights'
//! bytes set the time, and near 1 when the arithmetic does.

use std::time::Duration;

/// The weight of the latest step in each mean.
const FRESHNESS: f32 = 1.0 / 64.0;
const FIRST_EXPONENT: f32 = 0.5;
/// Steps must differ in size by about a tenth to outweigh the first exponent.
const FIRST_VARIANCE: f32 = 0.01;
/// A step always has some cost of its own, so a draft that is all but sure always pays.
const LARGEST_EXPONENT: f32 = 0.9;
const SMALLEST_EXPONENT: f32 = 0.05;
const FIRST_PASS_SHARE: f32 = 0.1;

#[derive(Default)]
pub struct StepCost {
    steps: f32,
    /// The moments of the logarithms of rows and of seconds.
    mean_rows: f32,
    mean_seconds: f32,
    variance: f32,
    covariance: f32,
    /// The last pass of the drafter, until the step that follows it has ended.
    pass: Option<Duration>,
    pass_share: Option<f32>,
}

impl StepCost {
    pub fn exponent(&self) -> f32 {
        let slope =
            (self.covariance + FIRST_EXPONENT * FIRST_VARIANCE) / (self.variance + FIRST_VARIANCE);
        slope.clamp(SMALLEST_EXPONENT, LARGEST_EXPONENT)
    }

    /// The time of a drafter's pass, over that of a step.
    pub fn pass_share(&self) -> f32 {
        self.pass_share.unwrap_or(FIRST_PASS_SHARE)
    }

    pub fn time_pass(&mut self, took: Duration) {
        self.pass = Some(took);
    }

    /// For a step that has no prompt tokens, since those need no logits and cost less.
    pub fn time_step(&mut self, rows: usize, took: Duration) {
        if took.is_zero() {
            return;
        }
        if let Some(pass) = self.pass.take() {
            let share = pass.div_duration_f32(took).min(2.0);
            self.pass_share = Some(self.pass_share() + (share - self.pass_share()) / 8.0);
        }
        self.steps += 1.0;
        let weight = FRESHNESS.max(1.0 / self.steps);
        let rows = (rows as f32).ln() - self.mean_rows;
        let seconds = took.as_secs_f32().ln() - self.mean_seconds;
        self.mean_rows += weight * rows;
        self.mean_seconds += weight * seconds;
        self.variance = (1.0 - weight) * (self.variance + weight * rows * rows);
        self.covariance = (1.0 - weight) * (self.covariance + weight * rows * seconds);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_how_time_grows_with_rows_and_guesses_while_they_are_all_alike() {
        let exponent = |sizes: &[usize], exponent: f32| {
            let mut cost = StepCost::default();
            for &rows in sizes.iter().cycle().take(300) {
                cost.time_step(rows, Duration::from_secs_f32(0.01 * (rows as f32).powf(exponent)));
            }
            (cost.exponent() * 10.0).round()
        };
        assert_eq!(
            [exponent(&[1, 6], 0.1), exponent(&[80, 200], 0.8), exponent(&[4], 0.1)],
            [1.0, 8.0, 5.0]
        );
    }
}
