//! How a worker's ranks share its model.

use std::fmt;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Split {
    /// Each rank has some heads and experts of every layer.
    #[default]
    Tensor,
    /// Each has some layers, and their share of each page.
    Pipeline,
    /// Each has all heads and the cache of some requests, and some experts.
    Data,
}

/// A layout of cards, such as `pp4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parallelism {
    pub split: Split,
    pub ranks: usize,
}

impl Split {
    pub const ALL: [Self; 3] = [Self::Tensor, Self::Pipeline, Self::Data];
}

impl Parallelism {
    pub const ONE_RANK: Self = Self { split: Split::Tensor, ranks: 1 };

    /// All splits are the same on one rank.
    pub fn new(split: Split, ranks: usize) -> Self {
        if ranks == 1 { Self::ONE_RANK } else { Self { split, ranks } }
    }

    /// How many ranks share each sum. A sum's parts must be a multiple of that.
    pub fn summing_ranks(self) -> usize {
        if self.split == Split::Pipeline { 1 } else { self.ranks }
    }

    /// How many of the ranks have requests and a cache of their own.
    pub fn data_ranks(self) -> usize {
        if self.split == Split::Data { self.ranks } else { 1 }
    }

    pub fn computes_logits(self, rank: usize) -> bool {
        match self.split {
            Split::Tensor => rank == 0,
            Split::Pipeline => rank + 1 == self.ranks,
            Split::Data => true,
        }
    }
}

impl fmt::Display for Parallelism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", ["tp", "pp", "dp"][self.split as usize], self.ranks)
    }
}
