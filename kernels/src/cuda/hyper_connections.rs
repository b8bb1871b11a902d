//! Launches the hyper-connections.

use super::{
    Cuda,
    kernel::Grid,
    module::{HC_SLICE, HC_TOKENS, MAX_HC_MULT, Module},
    step::Rows,
};
use crate::{BackendError, HyperConnection};

impl Cuda {
    pub(super) fn launch_hc_pre(
        &mut self,
        streams: &Rows,
        connection: &HyperConnection<Self>,
        weights: &mut Rows,
        out: &mut Rows,
    ) {
        let rows = streams.len;
        let width = out.width;
        let mixes = weights.width;
        let count = streams.width / width;
        let slices = streams.width.div_ceil(HC_SLICE);
        if count > MAX_HC_MULT {
            let refusal = format!("the CUDA kernels take at most {MAX_HC_MULT} residual streams");
            self.queue.note::<()>(Err(BackendError::Cuda(refusal)));
        }
        let [parts] = self.queue.scratch([4 * rows * slices * (mixes + 1)]);
        self.queue.launch(
            Module::HyperConnections,
            "project_streams",
            Grid::new([rows.div_ceil(HC_TOKENS), slices, 1], 32 * (mixes + 1)),
            &[streams, &rows, &streams.width, &connection.projection, &mixes, &parts],
        );
        let HyperConnection { base, scale, norm_eps, eps, sinkhorn_rounds: rounds, .. } =
            connection;
        let weights = weights.resize(rows);
        let out = out.resize(rows);
        self.queue.launch(
            Module::HyperConnections,
            "read_streams",
            Grid::channels(rows, width),
            &[
                streams, &count, &width, &parts, &slices, &mixes, base, scale, norm_eps, eps,
                rounds, &weights, &out,
            ],
        );
    }

    pub(super) fn launch_hc_post(&mut self, streams: &Rows, weights: &Rows, update: &Rows) {
        let count = streams.width / update.width;
        let grid = Grid::channels(update.len, update.width);
        self.queue.launch(
            Module::HyperConnections,
            "write_streams",
            grid,
            &[streams, &count, &update.width, weights, update],
        );
    }
}
