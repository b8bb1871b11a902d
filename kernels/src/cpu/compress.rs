//! Pools groups of tokens into entries, one token at a time, so that chunking changes no bit.
#![allow(unsafe_code)]

use super::{
    Cpu, Rows,
    math::{exp, larger},
    simd::vectorize,
    threads::Scattered,
};
use crate::Carry;

pub fn compress(
    cpu: &mut Cpu,
    [values, gates]: [&Rows; 2],
    bias: &[f32],
    carry: Carry,
    out: &mut Rows,
) {
    let Cpu { isa, threads, batch, memory, .. } = cpu;
    let (width, wide) = (out.width(), values.width());
    assert_eq!(wide, width * (1 + usize::from(carry.overlaps)));
    let out = Scattered::new(out.resize(values.len()));
    threads.run(batch.spans.len(), |span, _| {
        let span = &batch.spans[span];
        let place = carry.place.locate(span.slot, 0, Carry::bytes(width, carry.overlaps));
        memory.write(place, |sums| {
            let sums: &mut [f32] = bytemuck::cast_slice_mut(sums);
            for at in span.rows.clone() {
                let position = batch.rows[at].position;
                let in_group = position % carry.group_tokens;
                if in_group == 0 {
                    begin_group(sums, width, position == 0);
                }
                let token = [values.row(at), gates.row(at), &bias[in_group * wide..][..wide]];
                // SAFETY: each row is in one span, and each span is one task's.
                let out = unsafe { out.claim(at * width..(at + 1) * width) };
                vectorize!(*isa, |_| absorb(sums, token, out));
            }
        });
    });
}

/// `sums` has a softmax for each part of a row. The last part's is that of the present entry, and
/// one before it is gathering for the next.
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
        let (most, rest) = softmax.split_at_mut(width);
        let (total, mixed) = rest.split_at_mut(width);
        let mixed = &mut mixed[..width];
        for channel in 0..width {
            let gate = gates[channel] + bias[channel];
            let new_most = larger(most[channel], gate);
            let (shrink, weight) = (exp(most[channel] - new_most), exp(gate - new_most));
            most[channel] = new_most;
            total[channel] = total[channel] * shrink + weight;
            mixed[channel] = mixed[channel] * shrink + weight * values[channel];
            out[channel] = mixed[channel] / total[channel];
        }
    }
}
