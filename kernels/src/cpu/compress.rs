//! Pools groups of tokens into entries, one token at a time, so that chunking changes no bit.
#![allow(unsafe_code)]

use super::{
    Cpu, Rows,
    math::{exp, larger},
    simd::vectorize,
    threads::DisjointSlice,
};
use crate::{Carry, batch::Span};

pub fn compress(
    cpu: &mut Cpu,
    [values, gates]: [&Rows; 2],
    bias: &[f32],
    carry: Carry,
    out: &mut Rows,
) {
    let Cpu { isa, threads, batch, memory, held, .. } = cpu;
    let width = out.width();
    let wide = values.width();
    assert_eq!(wide, width * (1 + usize::from(carry.overlaps)));
    let ring = carry.ring(width);
    let out = DisjointSlice::new(out.resize(values.len()));
    let held = DisjointSlice::new(held.hold(ring, batch.draft_rows));
    let advance = |sums: &mut [u8], at: usize| {
        let sums: &mut [f32] = bytemuck::cast_slice_mut(sums);
        let position = batch.rows[at].position;
        let in_group = position % carry.group_tokens;
        if in_group == 0 {
            begin_group(sums, width, position == 0);
        }
        let token = [values.row(at), gates.row(at), &bias[in_group * wide..][..wide]];
        // SAFETY: each row is in one span, and each span is one task's.
        let out = unsafe { out.claim(at * width..(at + 1) * width) };
        vectorize!(*isa, |_| absorb(sums, token, out));
        if in_group + 1 < carry.group_tokens {
            out.fill(0.0);
        }
    };
    threads.run(batch.spans.len(), |span, _| {
        let Span { rows, slot, draft, .. } = &batch.spans[span];
        memory.write(ring.locate(*slot, 0), |stored| {
            let mut sums = &mut *stored;
            (rows.start..draft.rows.start).for_each(|at| advance(sums, at));
            for (at, nth) in draft.rows.clone().zip(draft.first_held..) {
                // SAFETY: each draft row has a held row of its own.
                let next = unsafe { held.claim(nth * ring.row_bytes..(nth + 1) * ring.row_bytes) };
                next.copy_from_slice(sums);
                advance(next, at);
                sums = next;
            }
        });
    });
}

/// Resets the running softmaxes at a group's first token. With overlapping groups `sums` is
/// `[next entry | this entry]`, and what the last group added to "next" becomes the start of
/// "this".
fn begin_group(sums: &mut [f32], width: usize, first_of_sequence: bool) {
    let clear = |softmax: &mut [f32]| {
        softmax.fill(0.0);
        softmax[..width].fill(f32::MIN);
    };
    if first_of_sequence {
        sums.chunks_mut(3 * width).for_each(clear);
    } else {
        sums.copy_within(..sums.len() - 3 * width, 3 * width);
        clear(&mut sums[..3 * width]);
    }
}

#[inline(always)]
fn absorb(sums: &mut [f32], token: [&[f32]; 3], out: &mut [f32]) {
    let width = out.len();
    for (part, softmax) in sums.chunks_exact_mut(3 * width).enumerate() {
        let [values, gates, bias] = token.map(|row| &row[part * width..][..width]);
        let (max, rest) = softmax.split_at_mut(width);
        let (total, mixed) = rest.split_at_mut(width);
        let mixed = &mut mixed[..width];
        for channel in 0..width {
            let gate = gates[channel] + bias[channel];
            let new_max = larger(max[channel], gate);
            let rescale = exp(max[channel] - new_max);
            let weight = exp(gate - new_max);
            max[channel] = new_max;
            total[channel] = total[channel] * rescale + weight;
            mixed[channel] = mixed[channel] * rescale + weight * values[channel];
            out[channel] = mixed[channel] / total[channel];
        }
    }
}
