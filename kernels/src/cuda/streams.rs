//! Launches the hyper-connections.

use super::{
    Cuda,
    kernel::Grid,
    module::{MOST_STREAMS, Module, STREAMS_SLICE, STREAMS_TOKENS},
    step::Rows,
};
use crate::{BackendError, Mixer};

impl Cuda {
    pub(super) fn weigh_streams(
        &mut self,
        streams: &Rows,
        mixer: &Mixer<Self>,
        weights: &mut Rows,
        out: &mut Rows,
    ) {
        let (rows, width, numbers) = (streams.len, out.width, weights.width);
        let (count, slices) = (streams.width / width, streams.width.div_ceil(STREAMS_SLICE));
        if count > MOST_STREAMS {
            let refusal = format!("the CUDA kernels take at most {MOST_STREAMS} residual streams");
            self.queue.note::<()>(Err(BackendError::Cuda(refusal)));
        }
        let [parts] = self.queue.scratch([4 * rows * slices * (numbers + 1)]);
        self.queue.launch(
            Module::Streams,
            "project_streams",
            Grid::new([rows.div_ceil(STREAMS_TOKENS), slices, 1], 32 * (numbers + 1)),
            &[streams, &rows, &streams.width, &mixer.projection, &numbers, &parts],
        );
        let Mixer { base, scale, norm_eps, eps, sinkhorn_rounds: rounds, .. } = mixer;
        let (weights, out) = (weights.resize(rows), out.resize(rows));
        self.queue.launch(
            Module::Streams,
            "read_streams",
            Grid::channels(rows, width),
            &[
                streams, &count, &width, &parts, &slices, &numbers, base, scale, norm_eps, eps,
                rounds, &weights, &out,
            ],
        );
    }

    pub(super) fn mix_streams(&mut self, streams: &Rows, weights: &Rows, update: &Rows) {
        let (count, grid) =
            (streams.width / update.width, Grid::channels(update.len, update.width));
        self.queue.launch(
            Module::Streams,
            "write_streams",
            grid,
            &[streams, &count, &update.width, weights, update],
        );
    }
}
