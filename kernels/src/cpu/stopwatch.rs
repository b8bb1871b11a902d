//! Times the CPU's operations. Each lasts until the next one starts.

use std::time::Instant;

use crate::{Timing, Work};

#[derive(Default)]
pub struct Stopwatch {
    is_on: bool,
    running: Option<(&'static str, Work, Instant)>,
    timings: Vec<Timing>,
}

impl Stopwatch {
    pub fn start(&mut self, operation: &'static str) {
        self.start_work(operation, Work::default);
    }

    pub fn start_work(&mut self, operation: &'static str, work: impl FnOnce() -> Work) {
        if self.is_on {
            self.stop();
            self.running = Some((operation, work(), Instant::now()));
        }
    }

    pub fn stop(&mut self) {
        if let Some((kernel, work, start)) = self.running.take() {
            self.timings.push(Timing { kernel, seconds: start.elapsed().as_secs_f64(), work });
        }
    }

    /// Gives what it has timed so far.
    pub fn reset(&mut self, is_on: bool) -> Vec<Timing> {
        self.stop();
        self.is_on = is_on;
        std::mem::take(&mut self.timings)
    }
}
