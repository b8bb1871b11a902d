//! How many rows a decode step can have before it takes some times as long as the smallest.

use std::time::Duration;

/// Sizes of up to 2, 4, 8 and so on rows.
const SIZES: usize = 12;
/// A longer step counts little, since the machine may have stalled.
const RISE: u32 = 16;

#[derive(Default)]
pub struct Knee([Option<Duration>; SIZES]);

impl Knee {
    pub fn time_step(&mut self, rows: usize, took: Duration) {
        let size = (rows.max(2) - 1).ilog2() as usize;
        let time = &mut self.0[size.min(SIZES - 1)];
        *time = Some(time.map_or(took, |old| took.min(old + took.saturating_sub(old) / RISE)));
    }

    /// The most rows whose step takes at most `slowdown` times the smallest's. The first size that
    /// has not been timed counts as cheap, so that it will be.
    pub fn rows(&self, slowdown: usize) -> usize {
        let limit = slowdown as u32 * self.0[0].unwrap_or_default();
        let cheap = self.0.iter().take_while(|time| time.is_some_and(|time| time <= limit)).count();
        if self.0.get(cheap) == Some(&None) { 2 << cheap } else { 1 << cheap }
    }
}
