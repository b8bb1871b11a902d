//! Cases for the operations that work on each token's row alone.

use rand::Rng;

use super::{FullBackend, Outcome, rig::Rig};
use crate::{
    CacheDtype, ENGRAM_BLOCK, Encoding, HyperConnection, Pairing, Rope, RowFormat, Slotted,
    Weights, Window,
};

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Copy,
    Gather,
    Add,
    Zero,
    Norm,
    Centre,
    Swiglu,
    Rope,
}

use Operation as O;
pub const OPERATIONS: [Operation; 8] =
    [O::Copy, O::Gather, O::Add, O::Zero, O::Norm, O::Centre, O::Swiglu, O::Rope];

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            O::Copy => "copy",
            O::Gather => "gather",
            O::Add => "add",
            O::Zero => "zero",
            O::Norm => "norm",
            O::Centre => "centre",
            O::Swiglu => "swiglu",
            O::Rope => "rope",
        }
    }
}

pub(super) fn pointwise<B: FullBackend>(rig: &mut Rig<'_, B>, operation: Operation) -> Outcome {
    let [tokens, head_width] = rig.size([7, 270], [2048, 2048]);
    let width = 2 * head_width;
    rig.begin_spans(&[70_000..70_002, 0..tokens - 2], 0);
    let input = rig.noisy_rows(tokens, width)?;
    let gain = rig.noisy_vector(width)?;
    let frequencies = rig.noisy_vector(10)?;
    let mut buffers = [
        rig.noisy_rows(tokens, width)?,
        rig.rows(tokens, 20)?,
        rig.rows(tokens, width - 20)?,
        rig.noisy_rows(tokens, width)?,
    ];
    let half = rig.noisy_rows(tokens, head_width)?;
    let head_gain = rig.noisy_vector(head_width)?;
    let rope = |pairing, inverse| Rope { head_width, first_channel: 6, pairing, inverse };
    // `passes` is how many times an operation reads or writes a whole row.
    type Run<'a, B> = &'a dyn Fn(&mut B, &mut [<B as crate::Allocator>::Rows; 4]);
    let (passes, run): (usize, Run<'_, B>) = match operation {
        O::Copy => (5, &|b, [out, narrow, wide, _]| {
            b.hc_expand(&half, out);
            b.split(out, 2, [narrow, wide]);
            b.join([wide, narrow], 2, out);
        }),
        O::Gather => (0, &|b, [out, ..]| b.select_outputs(&input, out)),
        O::Add => (5, &|b, [out, ..]| {
            b.add(out, &input);
            b.add_bias(out, &gain);
        }),
        // An error is relative to the size of the result, so the result must not be all zeros.
        O::Zero => (3, &|b, [out, ..]| {
            b.zero(&input, out);
            b.add_bias(out, &gain);
        }),
        O::Norm => (7, &|b, [out, .., whole]| {
            b.rms_norm(&input, &head_gain, 1e-5, out);
            b.rms_norm(&input, &gain, 0.1, whole);
            b.add(out, whole);
        }),
        O::Centre => (2, &|b, [out, ..]| b.subtract_mean(out)),
        O::Swiglu => (3, &|b, [out, .., up]| b.swiglu(out, up, 1.5)),
        O::Rope => (0, &|b, [out, angles, ..]| {
            b.rope_angles(&frequencies, 4, angles);
            b.rope(out, angles, rope(Pairing::Interleaved, false));
            b.rope(out, angles, rope(Pairing::Halves, true));
        }),
    };
    rig.measure([4 * passes * tokens * width, 0], &mut buffers, run, |b, [out, ..]| b.read(out))
}

/// The second step has one new sequence, and two whose last rows the first step has stored.
pub(super) fn preceding(rig: &mut Rig<'_, impl FullBackend>) -> Outcome {
    let [tokens, width] = rig.size([4, 300], [512, 16384]);
    let row = RowFormat { dtype: CacheDtype::F32, width, bf16_tail: 0 };
    let last = Window { place: Slotted { offset: 64, slot_bytes: row.bytes() }, tokens: 1, row };
    rig.cache(64 + 3 * row.bytes())?.fill(0..64 + 3 * row.bytes(), 0xFF);
    rig.begin_spans(&[0..2, 7..10], 0);
    let earlier = rig.noisy_rows(5, width)?;
    rig.store_window(&earlier, last);
    rig.begin_spans(&[2..3, 10..10 + tokens, 0..2], 0);
    let rows = rig.noisy_rows(tokens + 3, width)?;
    let mut out = rig.rows(tokens + 3, width)?;
    let work = [8 * tokens * width, 0];
    rig.measure(work, &mut out, |b, out| b.preceding(&rows, last, out), |b, out| b.read(out))
}

pub(super) fn hyper_connections(rig: &mut Rig<'_, impl FullBackend>) -> Outcome {
    let [tokens, width] = rig.size([10, 300], [1024, 4096]);
    let count = 4;
    let mixes = 24;
    rig.begin_tokens(tokens);
    let projection =
        Vec::from_iter(rig.noise(mixes * count * width).iter().map(|x| x / (width as f32).sqrt()));
    let projection = Weights::new(
        [mixes, count * width],
        Encoding::F32,
        bytemuck::cast_slice(&projection),
        None,
    );
    let connection = HyperConnection {
        projection: rig.f32_matrix(&projection)?,
        base: rig.noisy_vector(mixes)?,
        scale: rig.vector(&[0.3, 0.5, 0.7])?,
        norm_eps: 1e-6,
        eps: 1e-3,
        sinkhorn_rounds: 5,
    };
    let mut buffers = [
        rig.noisy_rows(tokens, count * width)?,
        rig.rows(tokens, mixes)?,
        rig.rows(tokens, width)?,
        rig.rows(tokens, mixes)?,
    ];
    rig.measure(
        [8 * tokens * width * (4 * count + 2), 4 * tokens * count * width * mixes],
        &mut buffers,
        |b, [streams, weights, read, earlier]| {
            // The first `hc_post` is done by the projection after it, and the second by itself.
            b.hc_pre(streams, &connection, None, earlier, read);
            b.hc_post(streams, earlier, read);
            b.hc_pre(streams, &connection, Some(earlier), weights, read);
            b.hc_post(streams, weights, read);
        },
        |b, [streams, weights, ..]| Ok([b.read(streams)?, b.read(weights)?].concat()),
    )
}

pub(super) fn engram(rig: &mut Rig<'_, impl FullBackend>) -> Outcome {
    let [tokens, width] = rig.size([5, 96], [1024, 5120]);
    let count = 4;
    let found_width = (count + 1) * width;
    let row_bytes = found_width + found_width / ENGRAM_BLOCK;
    rig.begin_tokens(tokens);
    let byte = |at| match at % row_bytes < found_width {
        true => rig.random.random::<u8>() & 0xBF,
        false => rig.random.random_range(126..129),
    };
    let bytes = Vec::from_iter((0..tokens * row_bytes).map(byte));
    let mut fed = rig.host_rows(tokens, row_bytes)?;
    rig.feed(&bytes, &mut fed);
    let gains = [rig.noisy_vector(count * width)?, rig.noisy_vector(count * width)?];
    let mut buffers = [rig.noisy_rows(tokens, count * width)?, rig.rows(tokens, found_width)?];
    rig.measure(
        [tokens * (row_bytes + 8 * found_width + 8 * count * width), 0],
        &mut buffers,
        |b, [streams, found]| {
            b.widen(&fed, found);
            b.add_gated(streams, found, gains.each_ref(), 1e-3);
        },
        |b, [streams, _]| b.read(streams),
    )
}
