//! The KV compressor, which pools each `ratio` tokens into one cache entry.
//!
//! Each channel of an entry is a softmax-weighted mean over the tokens of its group. In a CSA layer
//! the groups overlap: a token has two halves, and the first goes into the next group's entry.

use baton_kernels::{Allocator, BackendError, Carry, Paged, Pooling, Rope, Slotted};

use super::{Config, V4Ops, config::CSA};
use crate::{
    LoadError,
    loader::Loader,
    models::{Outline, Pass, layers::norm::RmsNorm},
};

/// All its weights are replicated.
pub struct Compressor<A: Allocator> {
    /// `[input width, hidden_size]` each: they give the values to be pooled, and their logits.
    wkv: A::Matrix,
    wgate: A::Matrix,
    /// `[ratio, input width]`: a bias of the logits for each position in a group.
    ape: A::Vector,
    norm: RmsNorm<A>,
    carry: Carry,
    pub cache: Paged,
    pub rope: Rope,
}

pub struct CompressorBuffers<A: Allocator> {
    /// `[tokens, input width]` each.
    values: A::Rows,
    gates: A::Rows,
    /// `[tokens, entry width]`, before and after the norm and RoPE. Only the row of a group's last
    /// token is an entry.
    pooled: A::Rows,
    pub entry: A::Rows,
}

/// The width of the rows that are pooled into entries of `entry_width`.
fn input_width(ratio: usize, entry_width: usize) -> usize {
    if ratio == CSA { 2 * entry_width } else { entry_width }
}

impl<A: Allocator> CompressorBuffers<A> {
    pub fn new(
        device: &mut A,
        tokens: usize,
        ratio: usize,
        entry_width: usize,
    ) -> Result<Self, BackendError> {
        Ok(Self {
            values: device.rows(tokens, input_width(ratio, entry_width))?,
            gates: device.rows(tokens, input_width(ratio, entry_width))?,
            pooled: device.rows(tokens, entry_width)?,
            entry: device.rows(tokens, entry_width)?,
        })
    }
}

impl<A: Allocator> Compressor<A> {
    /// Entries go to `cache`, and the sums of an incomplete group to the request's `state`.
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        prefix: &str,
        cache: Paged,
        state: Slotted,
    ) -> Result<Self, LoadError> {
        let Outline { hidden_size, rms_norm_eps, .. } = config.attention.outline;
        let name = |tensor| format!("{prefix}.compressor.{tensor}");
        let ratio = cache.tokens_per_entry;
        let entry_width = cache.row.width;
        let input_width = input_width(ratio, entry_width);
        Ok(Self {
            wkv: loader.matrix(&name("wkv"), [input_width, hidden_size])?,
            wgate: loader.matrix(&name("wgate"), [input_width, hidden_size])?,
            ape: loader.vector(&name("ape"), &[ratio, input_width])?,
            norm: RmsNorm::load(loader, &name("norm"), entry_width, rms_norm_eps)?,
            carry: Carry { place: state, group_tokens: ratio, overlaps: input_width > entry_width },
            cache,
            rope: config.attention.rope(entry_width),
        })
    }
}

impl<B: V4Ops> Compressor<B> {
    pub fn project(&self, pass: &mut Pass<'_, B>, input: &B::Rows, b: &mut CompressorBuffers<B>) {
        pass.matmul(input, &mut [(&self.wkv, &mut b.values), (&self.wgate, &mut b.gates)]);
    }

    fn pooling<'a>(&'a self, values: &'a B::Rows, gates: &'a B::Rows) -> Pooling<'a, B> {
        Pooling { values, gates, bias: &self.ape, carry: self.carry }
    }

    /// Caches the entries that this step completes. `angles` are those of each group's first token.
    pub fn store(&self, pass: &mut Pass<'_, B>, angles: &B::Rows, b: &mut CompressorBuffers<B>) {
        pass.compress(&self.pooling(&b.values, &b.gates), &mut b.pooled);
        self.norm.forward(pass, &b.pooled, &mut b.entry);
        pass.rope(&mut b.entry, angles, self.rope);
        pass.store(&b.entry, self.cache);
    }

    pub fn store_carry(&self, pass: &mut Pass<'_, B>, b: &CompressorBuffers<B>) {
        pass.store_carry(&self.pooling(&b.values, &b.gates));
    }
}
