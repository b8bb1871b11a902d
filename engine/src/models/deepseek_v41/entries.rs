//! What a KV source makes of its input: entries of one or two tokens, and their index keys.
//! All its weights are replicated.

use baton_kernels::{Allocator, BackendError, Carry, Paged, Pooling, Rope};

use super::{
    V41Ops,
    config::{CARRY_STATE, Config},
};
use crate::{
    Layout, LoadError,
    loader::Loader,
    models::{
        Outline, Pass,
        layers::{norm::RmsNorm, rope::RopeTable, window_attention::Sizes},
    },
};

pub struct KvSource<A: Allocator> {
    /// `[head_dim, hidden_size]`.
    wkv: A::Matrix,
    gate: Option<Gate<A>>,
    norm: RmsNorm<A>,
    /// `[index_head_dim, head_dim]`, high-precision.
    wk: A::Matrix,
    k_norm: RmsNorm<A>,
    /// Of the entries, and of the keys.
    pools: [Paged; 2],
    ropes: [Rope; 2],
}

/// Weighs the tokens of a pair against each other.
struct Gate<A: Allocator> {
    /// `[head_dim, hidden_size]`.
    wgate: A::Matrix,
    /// Zeros, since neither place in a pair is preferred.
    bias: A::Vector,
    carry: Carry,
}

pub struct EntryBuffers<A: Allocator> {
    /// `[tokens, qk_rope_head_dim]`: the RoPE angles of the first token of each token's entry.
    angles: A::Rows,
    /// `[tokens, head_dim]` each.
    values: A::Rows,
    gates: A::Rows,
    pooled: A::Rows,
    /// `[tokens, index_head_dim]`, before its norm.
    raw_key: A::Rows,
    /// The latest source's entries and keys. Only the row of an entry's last token counts.
    pub made: [A::Rows; 2],
}

impl<A: Allocator> EntryBuffers<A> {
    pub fn new(sizes: Sizes, device: &mut A, tokens: usize) -> Result<Self, BackendError> {
        let mut rows = |width| device.rows(tokens, width);
        Ok(Self {
            angles: rows(sizes.qk_rope_head_dim)?,
            values: rows(sizes.head_dim)?,
            gates: rows(sizes.head_dim)?,
            pooled: rows(sizes.head_dim)?,
            raw_key: rows(sizes.index_head_dim)?,
            made: [rows(sizes.head_dim)?, rows(sizes.index_head_dim)?],
        })
    }
}

impl<B: V41Ops> EntryBuffers<B> {
    pub fn store(&self, pass: &mut Pass<'_, B>, pools: [Paged; 2]) {
        self.made.iter().zip(pools).for_each(|(rows, pool)| pass.store(rows, pool));
    }
}

impl<A: Allocator> KvSource<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        layer: usize,
        pools: [Paged; 2],
    ) -> Result<Self, LoadError> {
        let Outline { hidden_size, rms_norm_eps: eps, .. } = config.attention.outline;
        let Sizes { head_dim, index_head_dim, .. } = config.attention.sizes;
        let name = |tensor| format!("layers.{layer}.attn.{tensor}");
        let group_tokens = pools[0].tokens_per_entry;
        let gate = (group_tokens > 1).then(|| {
            let place = layout.slotted(CARRY_STATE, config.carry_below(layer));
            Ok::<_, LoadError>(Gate {
                wgate: loader.matrix(&name("compressor.wgate"), [head_dim, hidden_size])?,
                bias: loader.device.vector(&vec![0.0; group_tokens * head_dim])?,
                carry: Carry { place, group_tokens, overlaps: false },
            })
        });
        Ok(Self {
            gate: gate.transpose()?,
            wkv: loader.matrix(&name("compressor.wkv"), [head_dim, hidden_size])?,
            norm: RmsNorm::load(loader, &name("compressor.norm"), head_dim, eps)?,
            wk: loader.high_precision(&name("indexer.wk"), [index_head_dim, head_dim])?,
            k_norm: RmsNorm::load(loader, &name("indexer.k_norm"), index_head_dim, eps)?,
            pools,
            ropes: [head_dim, index_head_dim].map(|width| config.attention.rope(width)),
        })
    }
}

impl<B: V41Ops> KvSource<B> {
    /// Caches the entries that this step completes, and their keys.
    pub fn store(
        &self,
        pass: &mut Pass<'_, B>,
        input: &B::Rows,
        rope: &RopeTable<B>,
        b: &mut EntryBuffers<B>,
    ) {
        let EntryBuffers { angles, values, gates, pooled, raw_key, made: [entry, key] } = b;
        rope.fill_grouped(pass, self.pools[0].tokens_per_entry, angles);
        match &self.gate {
            None => pass.matmul(input, &mut [(&self.wkv, pooled)]),
            Some(Gate { wgate, bias, carry }) => {
                pass.matmul(input, &mut [(&self.wkv, values), (wgate, gates)]);
                let pooling = Pooling { values: &*values, gates: &*gates, bias, carry: *carry };
                pass.compress(&pooling, pooled);
                pass.store_carry(&pooling);
            }
        }
        self.norm.forward(pass, pooled, entry);
        pass.matmul(entry, &mut [(&self.wk, raw_key)]);
        self.k_norm.forward(pass, raw_key, key);
        pass.rope(entry, angles, self.ropes[0]);
        pass.rope(key, angles, self.ropes[1]);
        pass.trace("compressor", entry);
        pass.trace("index key", key);
        b.store(pass, self.pools);
    }
}
