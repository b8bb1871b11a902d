//! DeepSeek-V4's sizes, and what it caches.

use std::ops::Range;

use baton_kernels::{Carry, Pairing, Rope, RowFormat, Scoring, Shapes, Window};
use serde::{Deserialize, de::IgnoredAny};

use super::{DeepseekV4, dspark::DsparkConfig};
use crate::{
    Layout, LoadError, Options, Speculation,
    cache::{CacheSpec, PoolSpec, StateSpec},
    checkpoint::JsonFile,
    drafter::{DraftBlock, Drafter},
    inspect::Survey,
    loader::Loader,
    models::{
        family::{Family, TensorNames},
        layers::{
            hyper_connections::HcConfig, mlp::MlpNames, moe::MoeConfig, mtp, rope::RopeConfig,
        },
        outline::{Outline, size},
    },
};

/// The compression ratio of compressed sparse attention, which attends to its top-k entries.
pub const CSA: usize = 4;
/// The compression ratio of heavily compressed attention, which attends to all its entries.
pub const HCA: usize = 128;

/// The numbers of the pools and of the pieces of state, as [`Family::cache`] lists them.
pub const CSA_POOL: usize = 0;
pub const INDEX_POOL: usize = 1;
pub const HCA_POOL: usize = 2;
const WINDOW_STATE: usize = 0;
pub const CARRY_STATE: usize = 1;
pub const MTP_STATE: usize = 2;

const EXPERT_NAMES: MlpNames = MlpNames { gate: "w1", up: "w3", down: "w2" };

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
    pub num_hash_layers: usize,
    compress_ratios: Vec<usize>,
    compress_rope_theta: f32,
    dspark_block_size: Option<IgnoredAny>,
}

pub struct Config {
    pub outline: Outline,
    pub keys: Keys,
    pub hc: HcConfig,
    pub moe: MoeConfig,
    /// If it is run.
    pub dspark: Option<DsparkConfig>,
    /// The RoPE of the layers that have only their sliding window.
    pub window_rope: RopeConfig,
    /// The RoPE of the layers that also have compressed entries.
    pub compressed_rope: RopeConfig,
}

impl Family for Config {
    fn parse(file: &JsonFile, drafter: Drafter) -> Result<Self, LoadError> {
        let outline = Outline::parse(file, drafter)?;
        let mut keys: Keys = file.parse()?;
        file.require(
            keys.compress_ratios.len() >= outline.num_hidden_layers,
            "compress_ratios must list every layer",
        )?;
        // Any further ratios are those of a drafter, whose blocks have only their sliding windows.
        let further = keys.compress_ratios.split_off(outline.num_hidden_layers);
        let runs_dspark = matches!(drafter, Drafter::Dspark | Drafter::DsparkContext);
        if runs_dspark {
            let is_valid = !further.is_empty() && further.iter().all(|&ratio| ratio == 0);
            file.require(is_valid, "compress_ratios must end with a 0 for each block of DSpark")?;
            keys.compress_ratios.extend(further);
        }
        keys.compress_ratios.extend(outline.has_mtp().then_some(0));
        let known = keys.compress_ratios.iter().all(|ratio| [0, CSA, HCA].contains(ratio));
        file.require(known, "compress_ratios must be 0, 4 or 128")?;
        file.require(
            keys.qk_rope_head_dim.is_multiple_of(2)
                && keys.qk_rope_head_dim <= keys.head_dim.min(keys.index_head_dim),
            "qk_rope_head_dim must be even, and at most head_dim and index_head_dim",
        )?;
        file.require(
            (outline.num_attention_heads * keys.head_dim).is_multiple_of(keys.o_groups),
            "o_groups must divide the attention heads",
        )?;
        file.require(keys.compress_rope_theta > 1.0, "compress_rope_theta must be above 1")?;
        file.only("scoring_func", "sqrtsoftplus")?;
        file.only("num_key_value_heads", 1)?;
        file.only("attention_bias", false)?;
        let rope = RopeConfig::parse(file)?;
        Ok(Self {
            hc: HcConfig::parse(file)?,
            moe: MoeConfig::parse(file, EXPERT_NAMES, Scoring::SqrtSoftplus)?,
            dspark: runs_dspark.then(|| DsparkConfig::parse(file, &outline)).transpose()?,
            window_rope: rope.unscaled(),
            compressed_rope: rope.with_theta(keys.compress_rope_theta),
            outline,
            keys,
        })
    }

    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn tensor_names(&self) -> TensorNames {
        let mtp_norm = Some("mtp.0.norm".into());
        TensorNames { embedding: "embed", final_norm: "norm", lm_head: "head", mtp_norm }
    }

    /// A release with DSpark has no MTP block, although it still counts one.
    fn drafter(&self) -> Option<(Speculation, String)> {
        match (self.keys.dspark_block_size, self.outline.num_nextn_predict_layers) {
            (Some(_), _) => Some((Speculation::Dspark, "mtp.0.main_norm.weight".into())),
            (None, 1..) => Some((Speculation::Mtp, "mtp.0.enorm.weight".into())),
            (None, 0) => None,
        }
    }

    fn draft_block(&self) -> Option<DraftBlock> {
        self.dspark.as_ref().map(DsparkConfig::block)
    }

    fn can_split(&self, ranks: usize) -> bool {
        self.outline.num_attention_heads.is_multiple_of(ranks)
            && self.keys.o_groups.is_multiple_of(ranks)
    }

    fn narrowest_sum(&self) -> usize {
        self.moe.narrowest_sum().min(self.keys.o_groups * self.keys.o_lora_rank)
    }

    fn residual_width(&self) -> usize {
        self.hc.residual_width()
    }

    fn moe_layers(&self) -> usize {
        self.outline.num_hidden_layers
    }

    fn cache(&self, options: &Options, layers: Range<usize>) -> CacheSpec {
        let is_last = layers.end == self.outline.num_hidden_layers;
        let Range { start, end } = self.outline.with_drafter(layers, self.drafter_layers().end);
        let kv = self.kv_row(options);
        let pool = |name, ratio, row| PoolSpec {
            name,
            layers: self.count_below(start, ratio)..self.count_below(end, ratio),
            tokens_per_entry: ratio,
            heads: 1,
            row,
        };
        let pools = vec![
            pool("csa_kv", CSA, kv),
            pool("index_k", CSA, self.index_row(options)),
            pool("hca_kv", HCA, kv),
        ];
        let window_bytes = self.keys.sliding_window * kv.bytes();
        let mut state = vec![
            StateSpec { name: "window", bytes: start * window_bytes..end * window_bytes },
            StateSpec {
                name: "compressor_carry",
                bytes: self.carry_below(start)..self.carry_below(end),
            },
        ];
        state.extend(self.outline.has_mtp().then(|| mtp::state(self.hc.residual_width(), is_last)));
        CacheSpec { page_tokens: HCA, pools, state }
    }

    fn shapes(&self, options: &Options) -> Shapes {
        Shapes {
            keys: self.kv_row(options),
            value_width: self.keys.head_dim,
            index_keys: Some(self.index_row(options)),
        }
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
    /// The blocks of the drafter that is run, which count as the layers after the last.
    pub fn drafter_layers(&self) -> Range<usize> {
        self.outline.num_hidden_layers..self.keys.compress_ratios.len()
    }

    /// What the names of a layer's tensors begin with.
    pub fn prefix(&self, layer: usize) -> String {
        match layer.checked_sub(self.outline.num_hidden_layers) {
            None => format!("layers.{layer}"),
            Some(block) => format!("mtp.{block}"),
        }
    }

    pub fn window(&self, layout: &Layout, layer: usize) -> Window {
        let row = layout.row(CSA_POOL);
        let tokens = self.keys.sliding_window;
        Window { place: layout.slotted(WINDOW_STATE, layer * tokens * row.bytes()), tokens, row }
    }

    /// RoPE rotates the last `qk_rope_head_dim` channels of each head.
    pub fn rope(&self, head_width: usize) -> Rope {
        let first_channel = head_width - self.keys.qk_rope_head_dim;
        Rope { first_channel, ..Rope::leading(head_width, Pairing::Interleaved) }
    }

    /// A layer's compression ratio, which is 0 if it has only its sliding window.
    pub fn ratio(&self, layer: usize) -> usize {
        self.keys.compress_ratios[layer]
    }

    /// How many of the layers below `layer` have this ratio.
    pub fn count_below(&self, layer: usize, ratio: usize) -> usize {
        self.keys.compress_ratios[..layer].iter().filter(|&&own| own == ratio).count()
    }

    /// The bytes of compressor state in the layers below `layer`. A CSA layer has attention's
    /// compressor and then the indexer's.
    pub fn carry_below(&self, layer: usize) -> usize {
        let Keys { head_dim, index_head_dim, .. } = self.keys;
        self.count_below(layer, CSA) * Carry::bytes(head_dim + index_head_dim, true)
            + self.count_below(layer, HCA) * Carry::bytes(head_dim, false)
    }

    /// The format of a window row and of a compressed entry.
    fn kv_row(&self, options: &Options) -> RowFormat {
        let Keys { head_dim, qk_rope_head_dim, .. } = self.keys;
        RowFormat { dtype: options.cache_dtype, width: head_dim, bf16_tail: qk_rope_head_dim }
    }

    fn index_row(&self, options: &Options) -> RowFormat {
        RowFormat { dtype: options.index_dtype, width: self.keys.index_head_dim, bf16_tail: 0 }
    }
}
