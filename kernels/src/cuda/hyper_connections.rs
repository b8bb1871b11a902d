//! The hyper-connections, as passes and launches.

use super::{
    Cuda,
    arguments::{Argument, Parts, Projection, Streams},
    kernel::Grid,
    module::{HC_SLICE, HC_TOKENS, MAX_HC_MULT, Module},
    passes::{Pass, ReadStreams, SumParts, WeighStreams, WriteStreams},
    pending::Access,
    rows::Rows,
};
use crate::{BackendError, HyperConnection, HyperConnectionOps};

impl Cuda {
    pub(super) fn streams(&mut self, rows: &Rows, width: usize) -> Streams {
        let count = rows.width / width;
        if count > MAX_HC_MULT {
            let refusal = format!("the CUDA kernels take at most {MAX_HC_MULT} residual streams");
            self.queue.note::<()>(Err(BackendError::Cuda(refusal)));
        }
        if count > self.queue.most_streams {
            self.queue.most_streams = MAX_HC_MULT;
        }
        Streams { rows: rows.place(), count: count as u32, width: width as u32 }
    }

    /// The `hc_post` of these streams, if it has not run yet, for the projection to do on its way.
    /// It also takes over the sum of the update, if that is about to be overwritten as `out`.
    fn take_back_post(&mut self, streams: Streams, out: &Rows) -> Option<WriteStreams> {
        let pending = &mut self.queue.pending;
        let mut post = pending.take_back(|post: &WriteStreams| post.streams == streams)?;
        let is_update = |sum: &SumParts| sum.to == post.update.rows && sum.to == out.place();
        if let Some(sum) = pending.take_back(is_update) {
            post.update = sum.parts;
        }
        Some(post)
    }
}

impl HyperConnectionOps for Cuda {
    fn hc_expand(&mut self, input: &Rows, out: &mut Rows) {
        let heads = [out.width / input.width, input.width];
        self.copy_heads(Some((**input, 0)), out.resize(input.len), heads, [0, 0]);
    }

    fn hc_pre(
        &mut self,
        from: &Rows,
        connection: &HyperConnection<Self>,
        earlier: Option<&Rows>,
        weights: &mut Rows,
        out: &mut Rows,
    ) {
        let (rows, mixes) = (from.len, weights.width);
        let streams = self.streams(from, out.width);
        let post = self
            .take_back_post(streams, out)
            .unwrap_or(WriteStreams { streams, ..Default::default() });
        let slices = out.width.div_ceil(HC_SLICE);
        let row_bytes = 4 * slices * (mixes + 1);
        let [sums] = self.queue.scratch([rows * row_bytes]);
        let tokens = rows.min(HC_TOKENS);
        let grid = Grid {
            shared_bytes: 4 * tokens * streams.count as usize * HC_SLICE,
            ..Grid::new([rows.div_ceil(HC_TOKENS), slices, 1], 32 * (mixes + 1))
        };
        let arguments: &[&dyn Argument] = &[&post, &rows, &connection.projection, &mixes, &sums];
        let module = Module::MixStreams { most_streams: self.queue.most_streams };
        self.queue.launch(module, "mix_streams", grid, arguments);

        let projection = Projection {
            sums,
            base: connection.base.start,
            scale: connection.scale.start,
            slices: slices as u32,
            mixes: mixes as u32,
            norm_eps: connection.norm_eps,
            eps: connection.eps,
        };
        let sums = Access::to_rows(sums, rows, row_bytes);
        let (weights, to) = (weights.resize(rows), out.resize(rows));
        let rounds = connection.sinkhorn_rounds as u32;
        let weigh = WeighStreams { streams, projection, to: weights.floats(), rounds, unused: 0 };
        self.queue.pass(Pass::new(weigh, [rows, 32], &[sums, weights.written()]));
        if let Some(earlier) = earlier {
            return self.hc_mix(from, earlier, out);
        }
        let read = ReadStreams { streams, projection, to: to.place(), ..Default::default() };
        self.queue.pass(Pass::new(read, [rows, to.width / 8], &[sums, from.read(), to.written()]));
    }

    fn hc_mix(&mut self, from: &Rows, weights: &Rows, out: &mut Rows) {
        let (streams, to) = (self.streams(from, out.width), out.resize(from.len));
        let read = ReadStreams {
            streams,
            earlier: weights.floats(),
            to: to.place(),
            ..Default::default()
        };
        let accesses = [weights.read(), from.read(), to.written()];
        self.queue.pass(Pass::new(read, [to.len, to.width / 8], &accesses));
    }

    fn hc_post(&mut self, to: &mut Rows, weights: &Rows, update: &Rows) {
        let post = WriteStreams {
            streams: self.streams(to, update.width),
            update: Parts::of(**update, 1, update.width),
            weights: weights.floats(),
        };
        let accesses = [update.read(), weights.read(), to.written()];
        self.queue.pass(Pass::new(post, [update.len, update.width / 8], &accesses));
    }
}
