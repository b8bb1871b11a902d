//! Engram's operations on the rows that the host has looked up.

use float8::F8E4M3;

use super::{
    Cpu, Rows, Vector,
    math::{inverse_rms, sigmoid},
    ops::each_row,
    pointwise::add_scaled,
    simd::vectorize,
};
use crate::{ENGRAM_BLOCK, EngramOps, weights::e8m0};

/// The root of anything smaller would be too steep to train.
const LEAST_MATCH: f32 = 1e-6;

impl EngramOps for Cpu {
    fn feed(&mut self, bytes: &[u8], to: &mut Vec<u8>) {
        bytes.clone_into(to);
    }

    fn widen(&mut self, fed: &Vec<u8>, out: &mut Rows) {
        self.stopwatch.start("widen");
        let row_bytes = out.width() + out.width() / ENGRAM_BLOCK;
        each_row!(self, out, self.batch.rows.len(), |at, row| {
            let (codes, scales) = fed[at * row_bytes..][..row_bytes].split_at(row.len());
            for (channel, (value, &code)) in row.iter_mut().zip(codes).enumerate() {
                *value = F8E4M3::from_bits(code).to_f32() * e8m0(scales[channel / ENGRAM_BLOCK]);
            }
        });
    }

    fn add_gated(&mut self, streams: &mut Rows, found: &Rows, gains: [&Vector; 2], eps: f32) {
        self.stopwatch.start("add_gated");
        let width = found.width() - streams.width();
        each_row!(self, streams, found.len(), |at, row| {
            let (keys, value) = found.row(at).split_at(row.len());
            for (nth, (stream, key)) in row.chunks_mut(width).zip(keys.chunks(width)).enumerate() {
                let gains = gains.map(|gains| &gains[nth * width..][..width]);
                add_scaled(stream, value, gate(stream, key, gains, eps));
            }
        });
    }
}

#[inline(always)]
fn gate(stream: &[f32], key: &[f32], [first, second]: [&[f32]; 2], eps: f32) -> f32 {
    let terms = (0..stream.len()).map(|at| first[at] * second[at] * stream[at] * key[at]);
    let norms = inverse_rms(stream, eps) * inverse_rms(key, eps);
    let product = terms.sum::<f32>() * norms / (stream.len() as f32).sqrt();
    // Unlike `max`, this lets a NaN through.
    sigmoid(product.abs().clamp(LEAST_MATCH, f32::INFINITY).sqrt().copysign(product))
}
