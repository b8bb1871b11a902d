//! Measures what a GPU can do at best.

use super::{
    Cuda, arguments::Argument, gpu::Result, graph::Graph, kernel::Grid, module::Module,
    stream::Stream,
};
use crate::{Ceilings, Profiling};

/// For each multiprocessor. On a real GPU that is several times its L2 in all.
const COPIED_BYTES: usize = 4 << 20;
const CHAINED_LAUNCHES: usize = 2000;
const FLOP_PER_MMA: usize = 2 * 16 * 8 * 16;
/// The MMA loop is made longer until it lasts this long.
const LEAST_SECONDS: f64 = 0.02;
const REPEATS: usize = 5;

impl Cuda {
    pub fn ceilings(&mut self) -> Result<Ceilings> {
        let can_overlap = self.queue.stream.gpu.architecture >= 90;
        Ok(Ceilings {
            bytes_per_second: self.copy_rate()?,
            flop_per_second: Some(self.mma_rate()?),
            launch_seconds: Some(self.launch_seconds(false)?),
            dependent_launch_seconds: can_overlap.then(|| self.launch_seconds(true)).transpose()?,
        })
    }

    fn copy_rate(&mut self) -> Result<f64> {
        let stream = self.queue.stream.clone();
        let bytes = COPIED_BYTES * stream.gpu.multiprocessors;
        let [from, to] = [stream.allocate(bytes)?, stream.allocate(bytes)?];
        stream.fill(from.start, bytes, 0x5A)?;
        let quads = bytes / 16;
        let grid = Grid::new([quads.div_ceil(256), 1, 1], 256);
        Ok(2.0 * bytes as f64 / self.time_kernel("ceiling_copy", grid, &[&from, &to, &quads])?)
    }

    fn mma_rate(&mut self) -> Result<f64> {
        let grid = Grid::new([4 * self.queue.stream.gpu.multiprocessors, 1, 1], 256);
        let threads = grid.blocks[0] * grid.threads;
        let out = self.queue.stream.allocate(4 * threads)?;
        let mut rate = 0.0;
        for rounds in (1..=10).map(|power| 4usize.pow(power)) {
            let seconds = self.time_kernel("ceiling_mma", grid, &[&rounds, &out])?;
            rate = (threads / 32 * 8 * rounds * FLOP_PER_MMA) as f64 / seconds;
            if seconds > LEAST_SECONDS {
                break;
            }
        }
        Ok(rate)
    }

    fn launch_seconds(&mut self, overlaps: bool) -> Result<f64> {
        let kernel = self.queue.kernels.get(Module::Ceilings, "ceiling_launch", 0)?;
        let stream = self.queue.stream.clone();
        let launch = |_| match overlaps {
            true => kernel.launch_dependent(Grid::new([1; 3], 32), &[1], &stream),
            false => kernel.launch(Grid::new([1; 3], 32), &[0], &stream),
        };
        let chain = Graph::capture(&stream, || (0..CHAINED_LAUNCHES).try_for_each(launch))?;
        let replay = |stream: &Stream| chain.launch(stream);
        let seconds =
            self.median_seconds(|cuda| cuda.queue.timer.time_whole(&stream, || replay(&stream)))?;
        Ok(seconds / CHAINED_LAUNCHES as f64)
    }

    fn time_kernel(
        &mut self,
        name: &'static str,
        grid: Grid,
        arguments: &[&dyn Argument],
    ) -> Result<f64> {
        self.median_seconds(|cuda| {
            cuda.queue.launch(Module::Ceilings, name, grid, arguments);
            cuda.queue.issue(None)
        })
    }

    fn median_seconds(&mut self, mut issue: impl FnMut(&mut Self) -> Result<()>) -> Result<f64> {
        self.queue.timer.reset(Profiling::Steps);
        (0..REPEATS).try_for_each(|_| issue(self))?;
        self.queue.wait()?;
        let mut timings = self.queue.timer.reset(Profiling::Off);
        timings.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        Ok(timings[REPEATS / 2].seconds)
    }
}
