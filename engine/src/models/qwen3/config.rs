//! Qwen3's sizes, and what it caches.

use std::ops::Range;

use baton_kernels::{Scoring, Shapes};
use serde::Deserialize;

use crate::{
    Layout, LoadError, Options,
    cache::CacheSpec,
    checkpoint::JsonFile,
    drafter::Drafter,
    loader::Loader,
    models::{
        family::{Family, TensorNames},
        layers::{
            gqa::{GqaConfig, HeadNormConfig},
            gqa_trunk,
            mlp::{MlpConfig, MlpNames},
            moe::MoeConfig,
            rope::RopeConfig,
        },
        outline::{Outline, size},
    },
    survey::Survey,
};

#[derive(Deserialize)]
struct DenseKeys {
    #[serde(deserialize_with = "size")]
    intermediate_size: usize,
}

#[derive(Deserialize)]
struct SparseKeys {
    #[serde(deserialize_with = "size")]
    moe_intermediate_size: usize,
    #[serde(deserialize_with = "size", alias = "num_local_experts")]
    num_experts: usize,
    #[serde(deserialize_with = "size")]
    num_experts_per_tok: usize,
    #[serde(default)]
    norm_topk_prob: bool,
}

pub struct Config {
    pub outline: Outline,
    pub attention: GqaConfig,
    pub feed_forward: FeedForward,
}

pub enum FeedForward {
    Dense(MlpConfig),
    Sparse(MoeConfig),
}

impl FeedForward {
    fn parse(file: &JsonFile, outline: &Outline) -> Result<Self, LoadError> {
        let mlp = |intermediate_size| MlpConfig {
            hidden_size: outline.hidden_size,
            intermediate_size,
            names: MlpNames::TRANSFORMERS,
            has_bias: false,
            swiglu_limit: f32::INFINITY,
        };
        if outline.model_type == "qwen3" {
            return Ok(Self::Dense(mlp(file.parse::<DenseKeys>()?.intermediate_size)));
        }
        let keys: SparseKeys = file.parse()?;
        file.only("decoder_sparse_step", 1)?;
        file.only("mlp_only_layers", Vec::<usize>::new())?;
        file.require(
            keys.num_experts_per_tok <= keys.num_experts,
            "num_experts_per_tok must not exceed num_experts",
        )?;
        Ok(Self::Sparse(MoeConfig {
            expert: mlp(keys.moe_intermediate_size),
            shared_expert: None,
            n_routed_experts: keys.num_experts,
            num_experts_per_tok: keys.num_experts_per_tok,
            scoring: Scoring::Softmax,
            norm_topk_prob: keys.norm_topk_prob,
            routed_scaling_factor: 1.0,
        }))
    }
}

impl Family for Config {
    fn parse(file: &JsonFile, drafter: Drafter) -> Result<Self, LoadError> {
        let outline = Outline::parse(file, drafter)?;
        file.only("use_sliding_window", false)?;
        let (rope, gain) = RopeConfig::parse_with_gain(file)?;
        let head_norm = Some(HeadNormConfig { eps: outline.rms_norm_eps, gain });
        let attention = GqaConfig { head_norm, ..GqaConfig::parse(file, &outline, rope)? };
        Ok(Self { feed_forward: FeedForward::parse(file, &outline)?, outline, attention })
    }

    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn tensor_names(&self) -> TensorNames {
        TensorNames::TRANSFORMERS
    }

    fn can_split(&self, ranks: usize) -> bool {
        self.attention.can_split(ranks)
    }

    fn narrowest_sum(&self) -> usize {
        let (FeedForward::Dense(mlp) | FeedForward::Sparse(MoeConfig { expert: mlp, .. })) =
            &self.feed_forward;
        mlp.intermediate_size.min(self.attention.heads * self.attention.head_dim)
    }

    fn moe_layers(&self) -> usize {
        match self.feed_forward {
            FeedForward::Dense(_) => 0,
            FeedForward::Sparse(_) => self.outline.num_hidden_layers,
        }
    }

    fn cache(&self, options: &Options, layers: Range<usize>) -> CacheSpec {
        gqa_trunk::cache(&self.attention, options, layers)
    }

    fn shapes(&self, options: &Options) -> Shapes {
        self.attention.shapes(options.cache_dtype)
    }

    fn survey(
        &self,
        loader: &mut Loader<'_, Survey>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<(), LoadError> {
        match &self.feed_forward {
            FeedForward::Dense(mlp) => self.load_dense(mlp, loader, (layout, tokens)).map(drop),
            FeedForward::Sparse(moe) => self.load_sparse(moe, loader, (layout, tokens)).map(drop),
        }
    }
}
