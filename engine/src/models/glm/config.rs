//! GLM-5's sizes, and what it caches.

use std::ops::Range;

use baton_kernels::{Scoring, Shapes};
use serde::Deserialize;

use super::Glm;
use crate::{
    Layout, LoadError, Options, Speculation,
    cache::CacheSpec,
    checkpoint::JsonFile,
    drafter::Drafter,
    loader::Loader,
    models::{
        family::{Family, TensorNames},
        layers::{
            indexer::IndexerConfig,
            mla::MlaConfig,
            mlp::{MlpConfig, MlpNames},
            moe::MoeConfig,
            mtp,
            rope::RopeConfig,
        },
        outline::{Outline, size},
    },
    survey::Survey,
};

/// The numbers of the pools and of the state, as [`Family::cache`] lists them.
pub const KV_POOL: usize = 0;
pub const INDEX_POOL: usize = 1;
pub const MTP_STATE: usize = 0;

#[derive(Deserialize)]
struct Keys {
    #[serde(deserialize_with = "size")]
    q_lora_rank: usize,
    #[serde(deserialize_with = "size")]
    kv_lora_rank: usize,
    #[serde(deserialize_with = "size")]
    qk_nope_head_dim: usize,
    #[serde(deserialize_with = "size")]
    qk_rope_head_dim: usize,
    #[serde(deserialize_with = "size")]
    v_head_dim: usize,
    #[serde(deserialize_with = "size")]
    index_n_heads: usize,
    #[serde(deserialize_with = "size")]
    index_head_dim: usize,
    #[serde(deserialize_with = "size")]
    index_topk: usize,
    #[serde(deserialize_with = "size")]
    intermediate_size: usize,
    #[serde(deserialize_with = "size")]
    n_group: usize,
    #[serde(deserialize_with = "size")]
    topk_group: usize,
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

/// A `Shared` layer has no indexer, and takes the top-k indices of the nearest `Full` one below it.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum IndexerType {
    Full,
    Shared,
}

pub struct Config {
    pub outline: Outline,
    pub attention: MlaConfig,
    pub dense_mlp: MlpConfig,
    pub moe: MoeConfig,
    /// The experts form `n_group` groups, and a token's are chosen from its best `topk_group`.
    pub n_group: usize,
    pub topk_group: usize,
    /// The layers that have an indexer, in order.
    pub indexed_layers: Vec<usize>,
    /// The layers that have a dense MLP in place of an MoE.
    pub dense_layers: Vec<usize>,
}

impl Family for Config {
    fn parse(file: &JsonFile, drafter: Drafter) -> Result<Self, LoadError> {
        let outline = Outline::parse(file, drafter)?;
        let keys: Keys = file.parse()?;
        let moe = MoeConfig::parse(file, MlpNames::TRANSFORMERS, Scoring::Sigmoid)?;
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
        let group = moe.n_routed_experts / keys.n_group;
        file.require(
            group * keys.n_group == moe.n_routed_experts
                && (keys.topk_group == keys.n_group
                    || keys.topk_group < keys.n_group && group >= 2)
                && group * keys.topk_group >= moe.num_experts_per_tok,
            "n_group must divide the experts, and topk_group of them must hold num_experts_per_tok",
        )?;
        file.only("scoring_func", "sigmoid")?;
        file.only("attention_bias", false)?;
        file.only("rope_interleave", true)?;
        file.only("indexer_rope_interleave", true)?;

        // The MTP block is the layer after the last, and always has an indexer of its own.
        let has_indexer = |&layer: &usize| layer == layers || indexers[layer] == IndexerType::Full;
        let all_layers = 0..outline.layers_with_mtp();
        Ok(Self {
            attention: keys.attention(&outline, RopeConfig::parse_without_yarn(file)?),
            dense_mlp: MlpConfig { intermediate_size: keys.intermediate_size, ..moe.expert },
            moe,
            n_group: keys.n_group,
            topk_group: keys.topk_group,
            indexed_layers: all_layers.clone().filter(has_indexer).collect(),
            dense_layers: all_layers.filter(|&layer| keys.is_dense(layer)).collect(),
            outline,
        })
    }

    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn tensor_names(&self) -> TensorNames {
        let mtp_norm = format!("model.layers.{}.shared_head.norm", self.outline.num_hidden_layers);
        TensorNames { mtp_norm: Some(mtp_norm), ..TensorNames::TRANSFORMERS }
    }

    fn drafter(&self) -> Option<(Speculation, String)> {
        let Outline { num_hidden_layers, num_nextn_predict_layers, .. } = self.outline;
        let tensor = format!("model.layers.{num_hidden_layers}.enorm.weight");
        (num_nextn_predict_layers > 0).then_some((Speculation::Mtp, tensor))
    }

    fn correction(&self) -> Option<(&'static str, String)> {
        const RELEASED_EPS: f32 = 1e-6;
        let eps = self.attention.norm_eps;
        (eps != RELEASED_EPS).then(|| ("latent-norm-eps", format!("{eps:e}")))
    }

    fn can_split(&self, ranks: usize) -> bool {
        self.attention.can_split(ranks)
    }

    fn narrowest_sum(&self) -> usize {
        let values = self.attention.heads * self.attention.v_head_dim;
        values.min(self.dense_mlp.intermediate_size).min(self.moe.narrowest_sum())
    }

    fn moe_layers(&self) -> usize {
        self.outline.layers_with_mtp() - self.dense_layers.len()
    }

    fn cache(&self, options: &Options, layers: Range<usize>) -> CacheSpec {
        let outline = &self.outline;
        let is_last = layers.end == outline.num_hidden_layers;
        let layers = outline.with_drafter(layers, outline.layers_with_mtp());
        let indexed_below = |layer| self.indexed_layers.partition_point(|&own| own < layer);
        let indexed = indexed_below(layers.start)..indexed_below(layers.end);
        let pools = self.attention.pools(layers, indexed, options);
        let state = outline.has_mtp().then(|| mtp::state(outline.hidden_size, is_last));
        CacheSpec { page_tokens: 64, pools, state: Vec::from_iter(state), tail_tokens: None }
    }

    fn shapes(&self, options: &Options) -> Shapes {
        self.attention.shapes(options)
    }

    fn survey(
        &self,
        loader: &mut Loader<'_, Survey>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<(), LoadError> {
        Glm::load(self, loader, layout, tokens).map(drop)
    }
}

impl Keys {
    fn attention(&self, outline: &Outline, rope: RopeConfig) -> MlaConfig {
        let indexer = IndexerConfig {
            hidden_size: outline.hidden_size,
            q_lora_rank: self.q_lora_rank,
            heads: self.index_n_heads,
            head_dim: self.index_head_dim,
            topk: self.index_topk,
        };
        MlaConfig {
            hidden_size: outline.hidden_size,
            heads: outline.num_attention_heads,
            q_lora_rank: self.q_lora_rank,
            kv_lora_rank: self.kv_lora_rank,
            qk_nope_head_dim: self.qk_nope_head_dim,
            qk_rope_head_dim: self.qk_rope_head_dim,
            v_head_dim: self.v_head_dim,
            // As in vLLM and SGLang. `transformers` has 1e-6 whatever the config says.
            norm_eps: outline.rms_norm_eps,
            rope,
            indexer: Some(indexer),
        }
    }

    fn is_dense(&self, layer: usize) -> bool {
        let listed = self.mlp_layer_types.as_ref().and_then(|types| types.get(layer));
        listed.map_or(layer < self.first_k_dense_replace, |&kind| kind == MlpType::Dense)
    }

    /// Each layer's type of indexer, from whichever of its three spellings the config uses.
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
