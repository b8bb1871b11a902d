//! The latencies of the last few minutes, for the status page.

use std::time::Duration;

use serde::Serialize;

use crate::timeline::Timeline;

const SLOT_SECONDS: u64 = 5;
/// Histogram buckets: four for each doubling from 10 µs, which reaches past ten minutes.
const BUCKETS: usize = 104;
const LEAST_SECONDS: f64 = 1e-5;

#[derive(Clone, Copy)]
pub enum Latency {
    FirstToken,
    TokenGap,
}

pub struct LatencyHistory(Timeline<[[u32; BUCKETS]; 2]>);

/// The quantiles of one time slot in which there was a token.
#[derive(Serialize)]
pub struct Point {
    pub seconds_ago: u64,
    pub count: u32,
    pub p50_ms: f64,
    pub p99_ms: f64,
}

impl Default for LatencyHistory {
    fn default() -> Self {
        Self(Timeline::new(SLOT_SECONDS, [[0; BUCKETS]; 2]))
    }
}

impl LatencyHistory {
    pub fn record(&self, kind: Latency, latency: Duration) {
        let bucket = (4.0 * (latency.as_secs_f64() / LEAST_SECONDS).log2()).round() as usize;
        self.0.update(|counts| counts[kind as usize][bucket.min(BUCKETS - 1)] += 1);
    }

    /// A point for each slot that has samples, the latest first.
    pub fn points(&self, kind: Latency) -> Vec<Point> {
        let point = |(seconds_ago, counts): (u64, [[u32; BUCKETS]; 2])| {
            let counts = counts[kind as usize];
            let mut sum = 0;
            let through = counts.map(|count| {
                sum += count;
                sum
            });
            let quantile = |share: f64| {
                let bucket =
                    through.partition_point(|&below| f64::from(below) < share * f64::from(sum));
                1e3 * LEAST_SECONDS * (bucket as f64 / 4.0).exp2()
            };
            Point { seconds_ago, count: sum, p50_ms: quantile(0.5), p99_ms: quantile(0.99) }
        };
        self.0.recent().into_iter().map(point).filter(|point| point.count > 0).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_within_a_tenth() {
        let history = LatencyHistory::default();
        (1..=100).for_each(|ms| history.record(Latency::TokenGap, Duration::from_millis(ms)));
        let [Point { count: 100, p50_ms, p99_ms, .. }] = history.points(Latency::TokenGap)[..]
        else {
            panic!()
        };
        assert!((p50_ms / 50.0 - 1.0).abs() < 0.1 && (p99_ms / 99.0 - 1.0).abs() < 0.1);
        assert!(history.points(Latency::FirstToken).is_empty());
    }
}
