//! DeepSeek-V4's sizes, and what it caches.

use std::ops::Range;

use baton_kernels::{Carry, Scoring, Shapes};
use serde::{Deserialize, de::IgnoredAny};

use super::DeepseekV4;
use crate::{
    Layout, LoadError, Options, Speculation,
    cache::{CacheSpec, PoolSpec, StateSpec},
    checkpoint::JsonFile,
    drafter::{DraftBlock, Drafter},
    loader::Loader,
    models::{
        family::{Family, TensorNames},
        layers::{
            dspark::DsparkConfig,
            hyper_connections::HcConfig,
            mlp::MlpNames,
            moe::MoeConfig,
            mtp,
            window_attention::{Sizes, WindowAttentionConfig},
        },
        outline::Outline,
    },
    survey::Survey,
};

/// The compression ratio of compressed sparse attention, which attends to its top-k entries.
pub const CSA: usize = 4;
/// The compression ratio of heavily compressed attention, which attends to all its entries.
pub const HCA: usize = 128;

/// The numbers of the pools and of the pieces of state, as [`Family::cache`] lists them.
pub const CSA_POOL: usize = 0;
pub const INDEX_POOL: usize = 1;
pub const HCA_POOL: usize = 2;
pub const CARRY_STATE: usize = 1;
pub const MTP_STATE: usize = 2;

pub struct Config {
    pub attention: WindowAttentionConfig,
    pub hc: HcConfig,
    pub moe: MoeConfig,
    pub num_hash_layers: usize,
    promises_dspark: bool,
    /// If it is run.
    pub dspark: Option<DsparkConfig>,
}

impl Family for Config {
    fn parse(file: &JsonFile, drafter: Drafter) -> Result<Self, LoadError> {
        #[derive(Deserialize)]
        struct Keys {
            num_hash_layers: usize,
            dspark_block_size: Option<IgnoredAny>,
        }

        let outline = Outline::parse(file, drafter)?;
        let attention = WindowAttentionConfig::parse(file, &outline, true)?;
        let keys: Keys = file.parse()?;
        let known = attention.ratios.iter().all(|ratio| [0, CSA, HCA].contains(ratio));
        file.require(known, "compress_ratios must be 0, 4 or 128")?;
        file.only("scoring_func", "sqrtsoftplus")?;
        Ok(Self {
            attention,
            hc: HcConfig::parse(file)?,
            moe: MoeConfig::parse(file, MlpNames::NUMBERED, Scoring::SqrtSoftplus)?,
            num_hash_layers: keys.num_hash_layers,
            promises_dspark: keys.dspark_block_size.is_some(),
            dspark: outline
                .has_dspark()
                .then(|| DsparkConfig::parse(file, &outline))
                .transpose()?,
        })
    }

    fn outline(&self) -> &Outline {
        &self.attention.outline
    }

    fn tensor_names(&self) -> TensorNames {
        let mtp_norm = Some("mtp.0.norm".into());
        TensorNames { embedding: "embed", final_norm: "norm", lm_head: "head", mtp_norm }
    }

    /// A release with DSpark has no MTP block, although it still counts one.
    fn drafter(&self) -> Option<(Speculation, String)> {
        match (self.promises_dspark, self.attention.outline.num_nextn_predict_layers) {
            (true, _) => Some((Speculation::Dspark, "mtp.0.main_norm.weight".into())),
            (false, 1..) => Some((Speculation::Mtp, "mtp.0.enorm.weight".into())),
            (false, 0) => None,
        }
    }

    fn draft_block(&self) -> Option<DraftBlock> {
        self.dspark.as_ref().map(DsparkConfig::block)
    }

    fn can_split(&self, ranks: usize) -> bool {
        self.attention.can_split(ranks)
    }

    fn narrowest_sum(&self) -> usize {
        self.moe.narrowest_sum().min(self.attention.narrowest_sum())
    }

    fn residual_width(&self) -> usize {
        self.hc.residual_width()
    }

    fn moe_layers(&self) -> usize {
        self.attention.outline.num_hidden_layers
    }

    fn cache(&self, options: &Options, layers: Range<usize>) -> CacheSpec {
        let is_last = layers.end == self.attention.outline.num_hidden_layers;
        let Range { start, end } =
            self.attention.outline.with_drafter(layers, self.attention.drafter_layers().end);
        let [kv, index_key] = self.attention.rows(options);
        let pool = |name, ratio, row| PoolSpec {
            name,
            layers: self.count_below(start, ratio)..self.count_below(end, ratio),
            tokens_per_entry: ratio,
            heads: 1,
            row,
        };
        let pools =
            vec![pool("csa_kv", CSA, kv), pool("index_k", CSA, index_key), pool("hca_kv", HCA, kv)];
        let mut state = vec![
            self.attention.windows(options, &(start..end)),
            StateSpec {
                name: "compressor_carry",
                bytes: self.carry_below(start)..self.carry_below(end),
            },
        ];
        state.extend(
            self.attention.outline.has_mtp().then(|| mtp::state(self.hc.residual_width(), is_last)),
        );
        CacheSpec { page_tokens: HCA, pools, state, tail_tokens: None }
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
        DeepseekV4::load(self, loader, layout, tokens).map(drop)
    }
}

impl Config {
    /// How many of the layers below `layer` have this ratio.
    pub fn count_below(&self, layer: usize, ratio: usize) -> usize {
        self.attention.ratios[..layer].iter().filter(|&&own| own == ratio).count()
    }

    /// The bytes of compressor state in the layers below `layer`. A CSA layer has attention's
    /// compressor and then the indexer's.
    pub fn carry_below(&self, layer: usize) -> usize {
        let Sizes { head_dim, index_head_dim, .. } = self.attention.sizes;
        self.count_below(layer, CSA) * Carry::bytes(head_dim + index_head_dim, true)
            + self.count_below(layer, HCA) * Carry::bytes(head_dim, false)
    }
}
