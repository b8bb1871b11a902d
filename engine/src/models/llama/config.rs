//! Llama's sizes, and what it caches.

use std::ops::Range;

use baton_kernels::Shapes;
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
            gqa::GqaConfig,
            gqa_trunk,
            mlp::{MlpConfig, MlpNames},
            rope::RopeConfig,
        },
        outline::{Outline, size},
    },
    survey::Survey,
};

#[derive(Deserialize)]
struct Keys {
    #[serde(deserialize_with = "size")]
    intermediate_size: usize,
    sliding_window: Option<usize>,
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
        if keys.sliding_window.is_some_and(|window| window < outline.max_position_embeddings) {
            return Err(file.unsupported("it has a sliding_window"));
        }
        let attention = GqaConfig::parse(file, &outline, RopeConfig::parse_without_yarn(file)?)?;
        let mlp = MlpConfig {
            hidden_size: outline.hidden_size,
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
        super::load(self, loader, layout, tokens).map(drop)
    }
}
