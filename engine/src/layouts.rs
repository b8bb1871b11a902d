//! Which layouts of cards a model can take, and what each costs.

use baton_kernels::{Parallelism, Split};
use serde::Serialize;

use crate::{Blueprint, LoadError, Options, models::Architecture};

/// The working layouts that a refusal lists have up to so many ranks, or as many as were asked for.
const LISTED_RANKS: usize = 8;

/// What one layout takes of its cards.
#[derive(Serialize)]
pub struct LayoutCost {
    pub layout: String,
    /// The least `--sum-parts` that it needs.
    pub sum_parts: usize,
    /// Each stage of a pipeline, or else the fullest card.
    pub cards: Vec<CardCost>,
    /// How many separate caches the cards have.
    pub caches: usize,
    /// What the busiest card receives for each token of the worker, in large steps.
    pub exchanged_bytes_per_token: usize,
}

#[derive(Serialize)]
pub struct CardCost {
    pub weight_bytes: usize,
    pub bytes_per_token: usize,
    pub bytes_per_request: usize,
}

impl LayoutCost {
    pub fn most_weight_bytes(&self) -> usize {
        self.cards.iter().map(|card| card.weight_bytes).max().unwrap_or(0)
    }
}

impl Architecture {
    /// Why the model cannot run so, if it cannot.
    fn obstacle(&self, all: Parallelism, parts: usize) -> Option<&'static str> {
        let needs = [
            (
                all.split != Split::Tensor || self.family.can_split(all.ranks),
                "the ranks do not divide its attention heads or their groups",
            ),
            (
                all.split != Split::Pipeline || all.ranks <= self.outline.num_hidden_layers,
                "it has fewer layers than that",
            ),
            (parts.is_multiple_of(all.summing_ranks()), "the ranks do not divide the parts"),
            (parts <= self.family.narrowest_sum(), "one of its sums has fewer terms than that"),
        ];
        needs.into_iter().find(|(is_met, _)| !is_met).map(|(_, obstacle)| obstacle)
    }

    fn layouts_of(&self, ranks: usize) -> impl Iterator<Item = Parallelism> {
        let splits = Split::ALL.into_iter().take(if ranks == 1 { 1 } else { usize::MAX });
        let layouts = splits.map(move |split| Parallelism::new(split, ranks));
        layouts.filter(|&own| self.obstacle(own, own.summing_ranks()).is_none())
    }

    pub(crate) fn check_layout(&self, options: &Options) -> Result<(), LoadError> {
        let (layout, parts) = (options.parallelism(), options.sum_parts);
        let Some(reason) = self.obstacle(layout, parts) else { return Ok(()) };
        let mut working = Vec::from_iter(
            (1..=layout.ranks.max(LISTED_RANKS)).flat_map(|ranks| self.layouts_of(ranks)),
        );
        if self.obstacle(layout, layout.summing_ranks()).is_none() {
            working.retain(|own| parts.is_multiple_of(own.summing_ranks()));
        }
        working.sort_by_key(|own| own.split as u8);
        let working = Vec::from_iter(working.iter().map(Parallelism::to_string)).join(", ");
        Err(LoadError::Layout { layout, parts, reason, working })
    }
}

impl Blueprint {
    /// Each layout that the model can take on so many cards.
    pub fn layouts(&self, cards: usize) -> Result<Vec<LayoutCost>, LoadError> {
        self.architecture.layouts_of(cards).map(|all| self.layout_cost(all)).collect()
    }

    fn layout_cost(&self, all: Parallelism) -> Result<LayoutCost, LoadError> {
        let Self { architecture, options, .. } = self;
        let sum_parts = all.summing_ranks();
        let card = |index| {
            let rank = architecture.rank(all, index, sum_parts);
            let cache = architecture.cache_of(options, rank);
            Ok(CardCost {
                weight_bytes: self.survey_of(architecture, rank)?.weight_bytes,
                bytes_per_token: cache.page_bytes().div_ceil(cache.page_tokens),
                bytes_per_request: cache.state_bytes(),
            })
        };
        // Of ranks that share every layer, the first has the most.
        let differing = if all.split == Split::Pipeline { all.ranks } else { 1 };
        // A sum is two shots of bf16, each of which brings a card all but its own share.
        let sum_bytes = 4 * architecture.outline.hidden_size * (all.ranks - 1) / all.ranks;
        Ok(LayoutCost {
            layout: all.to_string(),
            sum_parts,
            cards: (0..differing).map(card).collect::<Result<_, LoadError>>()?,
            caches: all.data_ranks(),
            exchanged_bytes_per_token: match all.split {
                Split::Tensor => 2 * architecture.outline.num_hidden_layers * sum_bytes,
                Split::Pipeline => size_of::<f32>() * architecture.family.residual_width(),
                Split::Data => architecture.family.moe_layers() * sum_bytes,
            },
        })
    }
}
