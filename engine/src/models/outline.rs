//! The keys that the config of every family has.

use std::ops::Range;

use serde::Deserialize;

use crate::{LoadError, checkpoint::JsonFile, drafter::Drafter};

#[derive(Clone, Deserialize)]
pub struct Outline {
    pub model_type: String,
    #[serde(deserialize_with = "size")]
    pub vocab_size: usize,
    #[serde(deserialize_with = "size")]
    pub max_position_embeddings: usize,
    #[serde(deserialize_with = "size")]
    pub hidden_size: usize,
    #[serde(deserialize_with = "size")]
    pub num_hidden_layers: usize,
    #[serde(deserialize_with = "size")]
    pub num_attention_heads: usize,
    pub(super) rms_norm_eps: f32,
    #[serde(default)]
    pub(super) tie_word_embeddings: bool,
    /// How many MTP blocks the checkpoint has.
    #[serde(default)]
    pub(super) num_nextn_predict_layers: usize,
    #[serde(skip)]
    pub(super) drafter: Drafter,
}

impl Outline {
    pub(super) fn parse(file: &JsonFile, drafter: Drafter) -> Result<Self, LoadError> {
        let outline = Self { drafter, ..file.parse()? };
        file.require(outline.rms_norm_eps > 0.0, "rms_norm_eps must be positive")?;
        file.only("hidden_act", "silu")?;
        Ok(outline)
    }

    /// Whether the first MTP block is run, as one more layer.
    pub(super) fn has_mtp(&self) -> bool {
        self.drafter == Drafter::Mtp
    }

    /// Whether DSpark is run, or at least the part that writes its state.
    pub(super) fn has_dspark(&self) -> bool {
        matches!(self.drafter, Drafter::Dspark | Drafter::DsparkContext)
    }

    /// Adds the drafter's layers, which end at `end`, to a stage that has the last layer.
    pub(super) fn with_drafter(&self, layers: Range<usize>, end: usize) -> Range<usize> {
        if layers.end == self.num_hidden_layers { layers.start..end } else { layers }
    }

    pub(super) fn layers_with_mtp(&self) -> usize {
        self.num_hidden_layers + usize::from(self.has_mtp())
    }
}

/// Reads a size from a config: at least 1, and small enough that a product of two cannot overflow.
pub(super) fn size<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    const LARGEST: usize = 1 << 24;
    match usize::deserialize(deserializer)? {
        size @ 1..=LARGEST => Ok(size),
        size => Err(serde::de::Error::custom(format!("{size} is not between 1 and {LARGEST}"))),
    }
}
