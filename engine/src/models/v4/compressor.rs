//! Turns each group of tokens into one cached entry.

use baton_kernels::{Allocator, Backend, BackendError, Carry, Paged, Slotted};

use super::{Config, config::CSA, rope_of};
use crate::{LoadError, loader::Loader, models::Pass};

pub struct Compressor<A: Allocator> {
    values: A::Matrix,
    gates: A::Matrix,
    gate_bias: A::Vector,
    norm: A::Vector,
    carry: Carry,
    pub entries: Paged,
    rotary_width: usize,
    eps: f32,
}

pub struct Buffers<A: Allocator> {
    values: A::Rows,
    gates: A::Rows,
    pooled: A::Rows,
    pub entry: A::Rows,
}

/// The width of the rows that are pooled into entries of `width`.
fn input_width(ratio: usize, width: usize) -> usize {
    if ratio == CSA { 2 * width } else { width }
}

impl<A: Allocator> Buffers<A> {
    pub fn new(
        device: &mut A,
        tokens: usize,
        ratio: usize,
        width: usize,
    ) -> Result<Self, BackendError> {
        Ok(Self {
            values: device.rows(tokens, input_width(ratio, width))?,
            gates: device.rows(tokens, input_width(ratio, width))?,
            pooled: device.rows(tokens, width)?,
            entry: device.rows(tokens, width)?,
        })
    }
}

impl<A: Allocator> Compressor<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        at: &str,
        entries: Paged,
        place: Slotted,
    ) -> Result<Self, LoadError> {
        let (ratio, width, hidden) =
            (entries.tokens_per_entry, entries.row.width, config.outline.hidden_size);
        let wide = input_width(ratio, width);
        Ok(Self {
            values: loader.matrix(&format!("{at}.compressor.wkv"), wide, hidden)?,
            gates: loader.matrix(&format!("{at}.compressor.wgate"), wide, hidden)?,
            gate_bias: loader.vector(&format!("{at}.compressor.ape"), &[ratio, wide])?,
            norm: loader.gain(&format!("{at}.compressor.norm"), width)?,
            carry: Carry { place, group_tokens: ratio, overlaps: wide > width },
            entries,
            rotary_width: config.keys.qk_rope_head_dim,
            eps: config.outline.rms_norm_eps,
        })
    }
}

impl<B: Backend> Compressor<B> {
    /// `angles` are those of the first token of each token's group.
    pub fn store(
        &self,
        pass: &mut Pass<'_, B>,
        input: &B::Rows,
        angles: &B::Rows,
        b: &mut Buffers<B>,
    ) {
        pass.matmul(input, &mut [(&self.values, &mut b.values), (&self.gates, &mut b.gates)]);
        pass.compress(&b.values, &b.gates, &self.gate_bias, self.carry, &mut b.pooled);
        pass.rms_norm(&b.pooled, &self.norm, self.eps, &mut b.entry);
        pass.rope(&mut b.entry, angles, rope_of(self.entries.row.width, self.rotary_width));
        pass.store(&b.entry, self.entries);
    }
}
