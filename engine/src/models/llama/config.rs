//! Llama's sizes, and what it caches.

use std::ops::Range;

use baton_kernels::Shapes;
use serde::Deserialize;

use super::Llama;
use crate::{
    Layout, LoadError, Options,
    cache::CacheSpec,
    checkpoint::JsonFile,
    drafter::Drafter,
    inspect::Survey,
    loader::Loader,
    models::{
        family::{Family, TensorNames},
        layers::{
            gqa::GqaConfig,
            mlp::{MlpConfig, MlpNames},
            rope::RopeConfig,
        },
        outline::{Outline, size},
    },
};

/// The numbers of the pools, as [`Family::cache`] lists them.
pub const K_POOL: usize = 0;
pub const V_POOL: usize = 1;

#[derive(Deserialize)]
struct Keys {
    #[serde(deserialize_with = "size")]
    intermediate_size: usize,
    num_key_value_heads: Option<u16>,
    head_dim: Option<u16>,
    sliding_window: Option<usize>,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
}

pub struct Config {
    pub outline: Outline,
    pub attention: GqaConfig,
    pub mlp: MlpConfig,
}

impl Family for Config {
    fn parse(file: &JsonFile, drafter: Drafter) -> Result<Self, LoadError> {
        let outline = Outline::parse(file, drafter)?;
        let keys: Keys = file.parse()?;
        let Outline { hidden_size, num_attention_heads: heads, .. } = outline;
        let kv_heads = keys.num_key_value_heads.map_or(heads, usize::from);
        let head_dim = keys.head_dim.map_or(hidden_size / heads, usize::from);
        file.require(
            heads.is_multiple_of(kv_heads),
            "num_key_value_heads must divide num_attention_heads",
        )?;
        file.require(head_dim > 0 && head_dim.is_multiple_of(2), "head_dim must be even")?;
        if keys.sliding_window.is_some_and(|window| window < outline.max_position_embeddings) {
            return Err(file.unsupported("it has a sliding_window"));
        }
        let attention = GqaConfig {
            hidden_size,
            heads,
            kv_heads,
            head_dim,
            has_bias: keys.attention_bias,
            rope: RopeConfig::parse_without_yarn(file)?,
        };
        let mlp = MlpConfig {
            hidden_size,
            intermediate_size: keys.intermediate_size,
            names: MlpNames::TRANSFORMERS,
            has_bias: keys.mlp_bias,
            swiglu_limit: f32::INFINITY,
        };
        Ok(Self { outline, attention, mlp })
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
        self.mlp.intermediate_size.min(self.attention.heads * self.attention.head_dim)
    }

    fn cache(&self, options: &Options, layers: Range<usize>) -> CacheSpec {
        let pools = self.attention.pools(layers, options.cache_dtype);
        CacheSpec { page_tokens: 16, pools: pools.into(), state: Vec::new() }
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
        Llama::load(self, loader, layout, tokens).map(drop)
    }
}
