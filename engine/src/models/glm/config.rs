//! GLM-5's sizes, and what it caches.

use baton_kernels::RowFormat;
use serde::Deserialize;

use crate::{
    LoadError, Options,
    cache::{CacheSpec, PoolSpec},
    checkpoint::JsonFile,
    models::{Outline, mlp, mtp, rope::Rotary, size},
};

/// The numbers of the pools, as [`Config::cache`] lists them.
pub const KV_POOL: usize = 0;
pub const INDEX_POOL: usize = 1;
pub const MTP_STATE: usize = 0;

#[derive(Deserialize)]
pub struct Keys {
    #[serde(deserialize_with = "size")]
    pub q_lora_rank: usize,
    #[serde(deserialize_with = "size")]
    pub kv_lora_rank: usize,
    #[serde(deserialize_with = "size")]
    pub qk_nope_head_dim: usize,
    #[serde(deserialize_with = "size")]
    pub qk_rope_head_dim: usize,
    #[serde(deserialize_with = "size")]
    pub v_head_dim: usize,
    #[serde(deserialize_with = "size")]
    pub index_n_heads: usize,
    #[serde(deserialize_with = "size")]
    pub index_head_dim: usize,
    #[serde(deserialize_with = "size")]
    pub index_topk: usize,
    #[serde(deserialize_with = "size")]
    pub intermediate_size: usize,
    #[serde(deserialize_with = "size")]
    pub n_group: usize,
    #[serde(deserialize_with = "size")]
    pub topk_group: usize,
    first_k_dense_replace: usize,
    mlp_layer_types: Option<Vec<MlpType>>,
    indexer_types: Option<Vec<IndexerType>>,
    index_topk_pattern: Option<String>,
    index_topk_freq: Option<usize>,
    index_skip_topk_offset: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum MlpType {
    Dense,
    Sparse,
}

/// A `Shared` layer has no indexer, and takes the choice of the nearest `Full` one below it.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum IndexerType {
    Full,
    Shared,
}

pub struct Config {
    pub outline: Outline,
    pub keys: Keys,
    pub mlp: mlp::Config,
    pub rotary: Rotary,
    /// The layers that have an indexer, in order.
    pub indexed_layers: Vec<usize>,
}

impl Config {
    pub fn parse(file: &JsonFile, outline: Outline) -> Result<Self, LoadError> {
        let (keys, mlp): (Keys, _) = (file.parse()?, mlp::Config::parse(file)?);
        let layers = outline.num_hidden_layers;
        let indexers = keys.indexer_types(layers).filter(|types| types.len() >= layers);
        let indexers = indexers.filter(|types| types[0] == IndexerType::Full).ok_or_else(|| {
            file.invalid(
                "indexer_types or index_topk_pattern must list every layer, a full one first",
            )
        })?;
        let listed = keys.mlp_layer_types.as_ref().is_none_or(|types| types.len() >= layers);
        file.require(listed, "mlp_layer_types must list every layer")?;
        file.require(
            keys.qk_rope_head_dim.is_multiple_of(2) && keys.qk_rope_head_dim <= keys.index_head_dim,
            "qk_rope_head_dim must be even, and at most index_head_dim",
        )?;
        let group = mlp.n_routed_experts / keys.n_group;
        file.require(
            group * keys.n_group == mlp.n_routed_experts
                && (keys.topk_group == keys.n_group
                    || keys.topk_group < keys.n_group && group >= 2)
                && group * keys.topk_group >= mlp.num_experts_per_tok,
            "n_group must divide the experts, and topk_group of them must hold num_experts_per_tok",
        )?;
        file.only("scoring_func", "sigmoid")?;
        file.only("attention_bias", false)?;
        file.only("rope_interleave", true)?;
        file.only("indexer_rope_interleave", true)?;
        let has_indexer = |&layer: &usize| layer == layers || indexers[layer] == IndexerType::Full;
        let indexed_layers = (0..outline.layers_with_mtp()).filter(has_indexer).collect();
        Ok(Self { outline, keys, mlp, rotary: Rotary::parse_without_yarn(file)?, indexed_layers })
    }

    pub fn can_split(&self, ranks: usize) -> bool {
        self.outline.num_attention_heads.is_multiple_of(ranks)
            && ranks <= self.mlp.shared_width().min(self.keys.intermediate_size)
    }

    pub fn is_dense(&self, layer: usize) -> bool {
        let listed = self.keys.mlp_layer_types.as_ref().and_then(|types| types.get(layer));
        listed.map_or(layer < self.keys.first_k_dense_replace, |&kind| kind == MlpType::Dense)
    }

    pub fn cache(&self, options: &Options) -> CacheSpec {
        let Keys { kv_lora_rank, qk_rope_head_dim: bf16_tail, index_head_dim, .. } = self.keys;
        let row =
            RowFormat { dtype: options.cache_dtype, width: kv_lora_rank + bf16_tail, bf16_tail };
        let key = RowFormat { dtype: options.index_dtype, width: index_head_dim, bf16_tail: 0 };
        let pool =
            |name, layers, row| PoolSpec { name, layers, tokens_per_entry: 1, heads: 1, row };
        let pools = vec![
            pool("kv", self.outline.layers_with_mtp(), row),
            pool("index_k", self.indexed_layers.len(), key),
        ];
        let state = self.outline.has_mtp.then(|| mtp::state(self.outline.hidden_size));
        CacheSpec { page_tokens: 64, pools, state: Vec::from_iter(state) }
    }
}

impl Keys {
    /// From whichever of its three spellings the config uses.
    fn indexer_types(&self, layers: usize) -> Option<Vec<IndexerType>> {
        let kind = |full| if full { IndexerType::Full } else { IndexerType::Shared };
        let every = self.index_topk_freq.unwrap_or(1).max(1);
        let offset = self.index_skip_topk_offset.unwrap_or(2);
        match (&self.indexer_types, &self.index_topk_pattern) {
            (Some(types), _) => Some(types.clone()),
            (None, Some(pattern)) => {
                pattern.chars().map(|c| "FS".contains(c).then(|| kind(c == 'F'))).collect()
            }
            (None, None) => Some(
                (1..=layers).map(|nth| kind(nth.saturating_sub(offset) % every == 0)).collect(),
            ),
        }
    }
}
