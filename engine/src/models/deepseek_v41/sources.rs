//! Which layers make entries and selections for the layers after them.
//!
//! ```text
//!  layer          0  1  2 .. 8 .. 14 .. 20 .. 24 .. 28 .. 32 .. 36 .. 39
//!  KV source            x    x    x     x
//!  index source         x    x    x     x     x     x     x     x
//!  candidates                           made  used  used  used  used
//! ```

use baton_kernels::MOST_BLOCK_ENTRIES;
use serde::Deserialize;

use super::config::POOL_NAMES;
use crate::{
    LoadError,
    checkpoint::JsonFile,
    models::{layers::window_attention::WindowAttentionConfig, outline::size},
};

#[derive(Deserialize)]
pub struct Sources {
    #[serde(rename = "kv_source_layer_ids")]
    pub kv: Vec<usize>,
    #[serde(rename = "index_source_layer_ids")]
    pub index: Vec<usize>,
    #[serde(rename = "candidate_source_layer_id")]
    pub candidate: usize,
    #[serde(deserialize_with = "size")]
    pub candidate_topk_blocks: usize,
    #[serde(deserialize_with = "size")]
    pub candidate_block_size: usize,
}

/// What the layers from some boundary on need of those before it, beside the residual.
#[derive(Clone, Copy)]
pub struct Inheritance {
    pub entries: bool,
    pub selection: bool,
    pub candidates: bool,
}

impl Sources {
    pub fn parse(file: &JsonFile, attention: &WindowAttentionConfig) -> Result<Self, LoadError> {
        let mut sources: Self = file.parse()?;
        let ratios = &attention.ratios[..attention.outline.num_hidden_layers];
        for layers in [&mut sources.kv, &mut sources.index] {
            // A measurement may run only the first layers.
            layers.retain(|&layer| layer < ratios.len());
            file.require(
                layers.is_sorted_by(|a, b| a < b) && layers.iter().all(|&own| ratios[own] > 0),
                "the source layers must rise, and each have a compress ratio",
            )?;
        }
        file.require(
            (1..=POOL_NAMES.len()).contains(&sources.kv.len())
                && sources.kv.iter().all(|layer| sources.index.contains(layer)),
            "there must be 1 to 4 KV sources, and each must be an index source too",
        )?;
        let has_entries = |(layer, &ratio): (usize, &usize)| {
            let of_source = sources.kv_at(layer).map(|nth| ratios[sources.kv[nth]]);
            ratio == 0 || ratio <= 2 && of_source == Some(ratio)
        };
        file.require(
            ratios.iter().enumerate().all(has_entries),
            "each of compress_ratios must be 0, or 1 or 2 as that of its KV source is",
        )?;
        file.require(
            sources.candidate >= ratios.len()
                || sources.candidate >= sources.last_kv()
                    && sources.index.contains(&sources.candidate),
            "the candidate source must be an index source, with no KV source after it",
        )?;
        let Self { candidate_topk_blocks: blocks, candidate_block_size: entries, .. } = sources;
        file.require(
            MOST_BLOCK_ENTRIES.is_multiple_of(entries)
                && (blocks - 1) * entries >= attention.sizes.index_topk,
            "candidate_block_size must divide 64, and all blocks but one must hold index_topk",
        )?;
        Ok(sources)
    }

    /// Which of the KV sources is the latest at or before `layer`.
    pub fn kv_at(&self, layer: usize) -> Option<usize> {
        self.kv.iter().rposition(|&source| source <= layer)
    }

    pub fn last_kv(&self) -> usize {
        self.kv[self.kv.len() - 1]
    }

    pub fn inheritance_at(&self, layer: usize) -> Inheritance {
        let is_handed_on = |sources: &[usize]| sources[0] < layer && !sources.contains(&layer);
        Inheritance {
            entries: is_handed_on(&self.kv),
            selection: is_handed_on(&self.index),
            candidates: self.candidate < layer && self.index.iter().any(|&own| own >= layer),
        }
    }
}
