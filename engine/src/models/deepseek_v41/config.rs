//! DeepSeek-V4.1's sizes, and what it caches.

use std::{ops::Range, path::Path};

use baton_kernels::{Carry, Paged, Scoring, Shapes};
use serde::{Deserialize, de::IgnoredAny};

use super::{DeepseekV41, ngrams::EngramConfig, sources::Sources};
use crate::{
    Layout, LoadError, Options, Speculation,
    cache::{CacheSpec, PoolSpec, StateSpec},
    checkpoint::JsonFile,
    drafter::{DraftBlock, Drafter},
    host_tables::TablesSpec,
    loader::Loader,
    models::{
        family::{Family, TensorNames},
        layers::{
            dspark::DsparkConfig, hyper_connections::HcConfig, mlp::MlpNames, moe::MoeConfig,
            window_attention::WindowAttentionConfig,
        },
        outline::{Outline, size},
    },
    survey::Survey,
};

const PAGE_TOKENS: usize = 128;
pub const CARRY_STATE: usize = 1;
/// Each KV source has two pools to itself, so that a stage of a pipeline can hold a whole copy.
pub const POOL_NAMES: [[&str; 2]; 4] =
    [["kv_0", "index_k_0"], ["kv_1", "index_k_1"], ["kv_2", "index_k_2"], ["kv_3", "index_k_3"]];

pub struct Config {
    pub attention: WindowAttentionConfig,
    pub sources: Sources,
    pub engram: EngramConfig,
    pub hc: HcConfig,
    pub moe: MoeConfig,
    promises_dspark: bool,
    /// If it is run. Its blocks have fewer experts.
    pub dspark: Option<(DsparkConfig, MoeConfig)>,
}

#[derive(Deserialize)]
struct DrafterExperts {
    #[serde(deserialize_with = "size")]
    dspark_n_routed_experts: usize,
    #[serde(deserialize_with = "size")]
    dspark_num_experts_per_tok: usize,
}

fn drafter_moe(file: &JsonFile, trunk: MoeConfig) -> Result<MoeConfig, LoadError> {
    let DrafterExperts {
        dspark_n_routed_experts: n_routed_experts,
        dspark_num_experts_per_tok: num_experts_per_tok,
    } = file.parse()?;
    file.require(
        num_experts_per_tok <= n_routed_experts,
        "dspark_num_experts_per_tok must not exceed dspark_n_routed_experts",
    )?;
    Ok(MoeConfig { n_routed_experts, num_experts_per_tok, ..trunk })
}

impl Family for Config {
    fn parse(file: &JsonFile, drafter: Drafter) -> Result<Self, LoadError> {
        #[derive(Deserialize)]
        struct Keys {
            dspark_block_size: Option<IgnoredAny>,
        }

        let outline = Outline::parse(file, drafter)?;
        let attention = WindowAttentionConfig::parse(file, &outline, false)?;
        file.only("scoring_func", "sqrtsoftplus")?;
        let moe = MoeConfig::parse(file, MlpNames::NUMBERED, Scoring::SqrtSoftplus)?;
        let dspark = || Ok((DsparkConfig::parse(file, &outline)?, drafter_moe(file, moe)?));
        Ok(Self {
            sources: Sources::parse(file, &attention)?,
            engram: EngramConfig::parse(file, &outline)?,
            hc: HcConfig::parse(file)?,
            promises_dspark: file.parse::<Keys>()?.dspark_block_size.is_some(),
            dspark: outline.has_dspark().then::<Result<_, LoadError>, _>(dspark).transpose()?,
            attention,
            moe,
        })
    }

    fn outline(&self) -> &Outline {
        &self.attention.outline
    }

    fn tensor_names(&self) -> TensorNames {
        TensorNames { embedding: "embed", final_norm: "norm", lm_head: "head", mtp_norm: None }
    }

    fn drafter(&self) -> Option<(Speculation, String)> {
        self.promises_dspark.then(|| (Speculation::Dspark, "mtp.0.main_norm.weight".into()))
    }

    fn draft_block(&self) -> Option<DraftBlock> {
        self.dspark.as_ref().map(|(own, _)| own.block())
    }

    fn host_tables(&self, folder: &Path) -> Result<Option<TablesSpec>, LoadError> {
        self.engram.tables(folder, self.outline().vocab_size)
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
        self.outline().num_hidden_layers
    }

    fn cache(&self, options: &Options, layers: Range<usize>) -> CacheSpec {
        let attention = &self.attention;
        let pools_of = |(nth, (&source, names)): (usize, (&usize, [&'static str; 2]))| {
            let is_read = layers.clone().any(|layer| self.sources.kv_at(layer) == Some(nth));
            names.into_iter().zip(attention.rows(options)).map(move |(name, row)| PoolSpec {
                name,
                layers: 0..is_read.into(),
                tokens_per_entry: attention.ratios[source],
                heads: 1,
                row,
            })
        };
        let pools = self.sources.kv.iter().zip(POOL_NAMES).enumerate().flat_map(pools_of).collect();
        let carry = self.carry_below(layers.start)..self.carry_below(layers.end);
        let layers = self.outline().with_drafter(layers, attention.drafter_layers().end);
        let state = vec![
            attention.windows(options, &layers),
            StateSpec { name: "compressor_carry", bytes: carry },
        ];
        // The last layer needs a whole window, and each below it looks back by one more.
        let window = attention.sizes.sliding_window;
        let below_last = self.outline().num_hidden_layers - 1 - self.sources.last_kv();
        let tail_tokens = Some(window + below_last * (window - 1));
        CacheSpec { page_tokens: PAGE_TOKENS, pools, state, tail_tokens }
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
        DeepseekV41::load(self, loader, layout, tokens).map(drop)
    }
}

impl Config {
    /// The entries and the index keys of the latest KV source at or before `layer`.
    pub fn pools(&self, layout: &Layout, layer: usize) -> Option<[Paged; 2]> {
        self.sources.kv_at(layer).map(|nth| [0, 1].map(|pool| layout.paged(2 * nth + pool, 0)))
    }

    /// The bytes of compressor state in the layers below `layer`.
    pub fn carry_below(&self, layer: usize) -> usize {
        let pools = |&&source: &&usize| source < layer && self.attention.ratios[source] > 1;
        let each = Carry::bytes(self.attention.sizes.head_dim, false);
        self.sources.kv.iter().filter(pools).count() * each
    }
}
