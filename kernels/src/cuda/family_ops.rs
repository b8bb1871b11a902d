//! The operations on a request's state that only some model families need, as passes.

use super::{
    Cuda,
    arguments::{Compressor, Slotted},
    passes::{Pass, Pool, Preceding, StoreCarry, StoreWindow},
    pending::Access,
    rows::Rows,
};
use crate::{CompressorOps, MtpOps, Pooling, TailOps, Window, WindowOps};

impl Cuda {
    fn compressor(&mut self, pooling: &Pooling<'_, Self>) -> (Compressor, [Access; 3]) {
        let Pooling { values, gates, bias, carry } = *pooling;
        let width = values.width >> u32::from(carry.overlaps);
        let compressor = Compressor {
            values: values.floats(),
            gates: gates.floats(),
            bias: bias.start,
            carry: self.ring(carry.ring(width)),
            group: carry.group_tokens as u32,
            overlaps: carry.overlaps.into(),
            width: width as u32,
            unused: 0,
        };
        let stored = Access::to_cache(compressor.carry.place.start);
        (compressor, [values.read().across_rows(), gates.read().across_rows(), stored])
    }
}

impl CompressorOps for Cuda {
    fn compress(&mut self, pooling: &Pooling<'_, Self>, out: &mut Rows) {
        let (compressor, [values, gates, stored]) = self.compressor(pooling);
        let to = out.resize(pooling.values.len);
        let pool = Pool { compressor, to: to.place() };
        self.queue.pass(Pass::new(
            pool,
            [to.len, to.width],
            &[values, gates, stored, to.written()],
        ));
    }

    fn store_carry(&mut self, pooling: &Pooling<'_, Self>) {
        let (compressor, [values, gates, stored]) = self.compressor(pooling);
        let size = [pooling.values.len, compressor.width as usize];
        self.queue.pass(Pass::new(
            StoreCarry { compressor },
            size,
            &[values, gates, stored.written()],
        ));
    }
}

impl WindowOps for Cuda {
    fn store_window(&mut self, rows: &Rows, to: Window) {
        let store =
            StoreWindow { from: rows.place(), to: self.ring(to.ring()), format: to.row.into() };
        let accesses = [rows.read(), Access::to_cache(store.to.place.start).written()];
        self.queue.pass(Pass::new(store, [rows.len, 32], &accesses));
    }
}

impl TailOps for Cuda {
    fn keep_tail(&mut self, live: &mut [&mut Rows]) {
        self.step.keep_tail();
        self.profiled_batch.keep_tail();
        for rows in live {
            rows.resize(self.step.rows);
        }
    }
}

impl MtpOps for Cuda {
    fn preceding(&mut self, rows: &Rows, last: Window, out: &mut Rows) {
        let last = Slotted::new(self.cache_start(), last.place);
        let to = out.resize(self.step.rows);
        let body = Preceding {
            from: rows.place(),
            to: to.place(),
            last,
            width: to.width as u32,
            unused: 0,
        };
        let accesses = [rows.read().across_rows(), Access::to_cache(last.start), to.written()];
        self.queue.pass(Pass::new(body, [to.len, to.width / 8], &accesses));
    }
}
