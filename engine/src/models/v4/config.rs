//! DeepSeek-V4's sizes, and what it caches.

use baton_kernels::{Carry, RowFormat};
use serde::Deserialize;

use crate::{
    LoadError, Options,
    cache::{CacheSpec, PoolSpec, StateSpec},
    checkpoint::JsonFile,
    models::{Outline, mlp, mtp, rope::Rotary, size},
};

/// Tokens to an entry in layers that pick their entries, and in those that read them all.
pub const CSA: usize = 4;
pub const HCA: usize = 128;

/// The numbers of the pools and of the pieces of state, as [`Config::cache`] lists them.
pub const CSA_POOL: usize = 0;
pub const INDEX_POOL: usize = 1;
pub const HCA_POOL: usize = 2;
pub const WINDOW_STATE: usize = 0;
pub const CARRY_STATE: usize = 1;
pub const MTP_STATE: usize = 2;

#[derive(Deserialize)]
pub struct Keys {
    #[serde(deserialize_with = "size")]
    pub head_dim: usize,
    #[serde(deserialize_with = "size")]
    pub qk_rope_head_dim: usize,
    #[serde(deserialize_with = "size")]
    pub q_lora_rank: usize,
    #[serde(deserialize_with = "size")]
    pub o_groups: usize,
    #[serde(deserialize_with = "size")]
    pub o_lora_rank: usize,
    #[serde(deserialize_with = "size")]
    pub sliding_window: usize,
    #[serde(deserialize_with = "size")]
    pub index_n_heads: usize,
    #[serde(deserialize_with = "size")]
    pub index_head_dim: usize,
    #[serde(deserialize_with = "size")]
    pub index_topk: usize,
    pub hc_mult: u8,
    pub hc_sinkhorn_iters: u8,
    pub hc_eps: f32,
    pub num_hash_layers: usize,
    compress_ratios: Vec<usize>,
    compress_rope_theta: f32,
}

pub struct Config {
    pub outline: Outline,
    pub keys: Keys,
    pub mlp: mlp::Config,
    /// For layers that have only their window, and for those that compress.
    pub rotaries: [Rotary; 2],
}

impl Config {
    pub fn parse(file: &JsonFile, outline: Outline) -> Result<Self, LoadError> {
        let mut keys: Keys = file.parse()?;
        let (layers, rotary_width) = (outline.num_hidden_layers, keys.qk_rope_head_dim);
        file.require(
            keys.compress_ratios.len() >= layers,
            "compress_ratios must list every layer",
        )?;
        // The rest belong to the blocks that guess tokens. An MTP block has only its window.
        keys.compress_ratios.truncate(layers);
        keys.compress_ratios.resize(outline.layers_with_mtp(), 0);
        let known = keys.compress_ratios.iter().all(|ratio| [0, CSA, HCA].contains(ratio));
        file.require(known, "compress_ratios must be 0, 4 or 128")?;
        file.require(
            rotary_width.is_multiple_of(2)
                && rotary_width <= keys.head_dim.min(keys.index_head_dim),
            "qk_rope_head_dim must be even, and at most head_dim and index_head_dim",
        )?;
        file.require(
            (outline.num_attention_heads * keys.head_dim).is_multiple_of(keys.o_groups),
            "o_groups must divide the attention heads",
        )?;
        file.require(
            keys.hc_mult > 0 && keys.hc_eps >= 0.0,
            "hc_mult and hc_eps must be positive",
        )?;
        file.require(keys.compress_rope_theta > 1.0, "compress_rope_theta must be above 1")?;
        file.only("scoring_func", "sqrtsoftplus")?;
        file.only("num_key_value_heads", 1)?;
        file.only("attention_bias", false)?;
        let rotary = Rotary::parse(file)?;
        let rotaries = [rotary.unscaled(), rotary.with_theta(keys.compress_rope_theta)];
        Ok(Self { outline, keys, mlp: mlp::Config::parse(file)?, rotaries })
    }

    pub fn can_split(&self, ranks: usize) -> bool {
        self.outline.num_attention_heads.is_multiple_of(ranks)
            && self.keys.o_groups.is_multiple_of(ranks)
            && ranks <= self.mlp.shared_width()
    }

    /// What the names of a layer's tensors begin with.
    pub fn name(&self, layer: usize) -> String {
        if layer < self.outline.num_hidden_layers {
            format!("layers.{layer}")
        } else {
            "mtp.0".into()
        }
    }

    pub fn streams_width(&self) -> usize {
        usize::from(self.keys.hc_mult) * self.outline.hidden_size
    }

    pub fn ratio(&self, layer: usize) -> usize {
        self.keys.compress_ratios[layer]
    }

    /// How many of the layers below `layer` have this ratio.
    pub fn count_below(&self, layer: usize, ratio: usize) -> usize {
        self.keys.compress_ratios[..layer].iter().filter(|&&own| own == ratio).count()
    }

    /// The bytes of compressor carry in the layers below `layer`.
    pub fn carry_below(&self, layer: usize) -> usize {
        let Keys { head_dim, index_head_dim, .. } = self.keys;
        self.count_below(layer, CSA) * Carry::bytes(head_dim + index_head_dim, true)
            + self.count_below(layer, HCA) * Carry::bytes(head_dim, false)
    }

    pub fn cache(&self, options: &Options) -> CacheSpec {
        let (Keys { head_dim, qk_rope_head_dim, index_head_dim, .. }, layers) =
            (&self.keys, self.outline.layers_with_mtp());
        let row = RowFormat {
            dtype: options.cache_dtype,
            width: *head_dim,
            bf16_tail: *qk_rope_head_dim,
        };
        let key = RowFormat { dtype: options.index_dtype, width: *index_head_dim, bf16_tail: 0 };
        let pool = |name, ratio, row| PoolSpec {
            name,
            layers: self.count_below(layers, ratio),
            tokens_per_entry: ratio,
            heads: 1,
            row,
        };
        let pools =
            vec![pool("csa_kv", CSA, row), pool("index_k", CSA, key), pool("hca_kv", HCA, row)];
        let mut state = vec![
            StateSpec { name: "window", bytes: layers * self.keys.sliding_window * row.bytes() },
            StateSpec { name: "compressor_carry", bytes: self.carry_below(layers) },
        ];
        state.extend(self.outline.has_mtp.then(|| mtp::state(self.streams_width())));
        CacheSpec { page_tokens: HCA, pools, state }
    }
}
