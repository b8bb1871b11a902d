//! One rank's share of a model.

use std::ops::Range;

use baton_kernels::{Bucket, Parallelism, Split, output_share};

/// Whole blocks of this many channels keep their scales in every weight format.
const BLOCK: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Rank {
    /// Of the sums of attention and of dense MLPs.
    pub dense: Share,
    /// Of the sums of MoE layers.
    pub experts: Share,
    pub computes_logits: bool,
    /// Its place in the pipeline, and the model's layers.
    stage: Share,
    model_layers: usize,
    data_ranks: usize,
}

/// One of `ranks` equal runs of a sum's `parts`.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    index: usize,
    pub ranks: usize,
    pub parts: usize,
}

impl Rank {
    pub fn new(all: Parallelism, index: usize, parts: usize, model_layers: usize) -> Self {
        let share = |is_split: bool| match is_split {
            true => Share { index, ranks: all.ranks, parts },
            false => Share { index: 0, ranks: 1, parts },
        };
        Self {
            dense: share(all.split == Split::Tensor),
            experts: share(all.split != Split::Pipeline),
            computes_logits: all.computes_logits(index),
            stage: share(all.split == Split::Pipeline),
            model_layers,
            data_ranks: all.data_ranks(),
        }
    }

    /// The later stages have the longer runs, since a prefill ends early in the last layer.
    pub fn layers(self) -> Range<usize> {
        let start = |stage| stage * self.model_layers / self.stage.ranks;
        start(self.stage.index)..start(self.stage.index + 1)
    }

    pub fn is_first_stage(self) -> bool {
        self.stage.index == 0
    }

    /// The last stage also runs the drafter.
    pub fn is_last_stage(self) -> bool {
        self.stage.index + 1 == self.stage.ranks
    }

    /// The rows that its experts see in a step of `tokens`, if it gathers them from other ranks.
    pub fn gathered_rows(self, tokens: usize) -> Option<usize> {
        (self.data_ranks > 1).then(|| self.data_ranks * Bucket::rows_for(tokens))
    }
}

impl Share {
    pub fn own_parts(self) -> Range<usize> {
        let each = self.parts / self.ranks;
        self.index * each..(self.index + 1) * each
    }

    /// The stretch of `items` in each of its parts. The first parts have the larger ones.
    pub fn cuts(self, items: usize) -> Vec<Range<usize>> {
        let start = |part: usize| (part * items).div_ceil(self.parts);
        self.own_parts().map(|part| start(part)..start(part + 1)).collect()
    }

    /// The same, in whole blocks if there are enough of them.
    pub fn channel_cuts(self, channels: usize) -> Vec<Range<usize>> {
        if channels < self.parts * BLOCK {
            return self.cuts(channels);
        }
        let in_channels =
            |blocks: Range<usize>| blocks.start * BLOCK..channels.min(blocks.end * BLOCK);
        self.cuts(channels.div_ceil(BLOCK)).into_iter().map(in_channels).collect()
    }

    /// The stretch of `items` in all its parts.
    pub fn of(self, items: usize) -> Range<usize> {
        span(&self.cuts(items))
    }

    /// Its rank's outputs of a product that the ranks share, if each of several has some.
    pub fn outputs(self, outputs: usize) -> Option<Range<usize>> {
        let each = output_share(outputs, self.ranks);
        let own = self.index * each..outputs.min((self.index + 1) * each);
        (self.ranks > 1 && (self.ranks - 1) * each < outputs).then_some(own)
    }

    pub fn channels(self, channels: usize) -> Range<usize> {
        span(&self.channel_cuts(channels))
    }

    /// The largest power of two, up to a block, at whose multiples all parts of `channels` begin.
    pub fn channel_grain(self, channels: usize) -> usize {
        let all = Self { index: 0, ranks: 1, ..self }.channel_cuts(channels);
        1 << all.iter().fold(BLOCK, |bits, cut| bits | cut.start).trailing_zeros()
    }
}

fn span(cuts: &[Range<usize>]) -> Range<usize> {
    cuts[0].start..cuts[cuts.len() - 1].end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_cover_everything_once_and_are_the_same_on_any_ranks() {
        for parts in 1..=9 {
            for channels in parts..1400 {
                let on = |ranks| {
                    let share = |index| Share { index, ranks, parts }.channel_cuts(channels);
                    Vec::from_iter((0..ranks).flat_map(share))
                };
                let cuts = on(1);
                assert!(span(&cuts) == (0..channels) && cuts.iter().all(|cut| !cut.is_empty()));
                assert!(cuts.is_sorted_by(|cut, next| cut.end == next.start));
                assert!(
                    (2..=parts).filter(|ranks| parts % ranks == 0).all(|ranks| on(ranks) == cuts)
                );
            }
        }
        assert_eq!(Share { index: 1, ranks: 3, parts: 3 }.channels(2048), 768..1408);
    }

    #[test]
    fn the_stages_of_v4_flash_and_glm_have_within_a_tenth_of_the_mean() {
        for (layers, ranks) in [(43, 4), (43, 2), (78, 8)] {
            let all = Parallelism::new(Split::Pipeline, ranks);
            let share = |index| Rank::new(all, index, 1, layers).layers().len() * ranks;
            assert!((0..ranks).all(|index| share(index).abs_diff(layers) * 10 <= layers));
        }
    }
}
