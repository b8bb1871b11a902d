//! The settings that are one of a few words.

use std::{fmt, str::FromStr};

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum GpuDirect {
    Auto,
    #[value(alias = "true")]
    On,
    #[value(alias = "false")]
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Placement {
    #[value(alias = "cache_aware")]
    CacheAware,
    #[value(alias = "least_loaded")]
    LeastLoaded,
    #[value(alias = "round_robin")]
    RoundRobin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Speculate {
    Off,
    Ngram,
    Mtp,
    Dspark,
    Auto,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LoadFormat {
    Auto,
    Dummy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Dtype {
    F32,
    Bf16,
    Fp8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Switch {
    #[value(alias = "true")]
    On,
    #[value(alias = "false")]
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Effort {
    Low,
    High,
    Max,
}

impl Effort {
    pub fn name(self) -> &'static str {
        ["low", "high", "max"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Revision {
    Original,
    #[value(name = "0731")]
    July31,
}

/// How a worker's ranks share the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CardLayout {
    Tensor(u16),
    Pipeline(u16),
    Data(u16),
}

impl CardLayout {
    pub fn cards(self) -> u16 {
        let (Self::Tensor(cards) | Self::Pipeline(cards) | Self::Data(cards)) = self;
        cards
    }

    /// A sum's parts must be a multiple of this.
    pub fn least_sum_parts(self) -> usize {
        if let Self::Pipeline(_) = self { 1 } else { self.cards().into() }
    }
}

impl fmt::Display for CardLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(cards) => write!(f, "tp{cards}"),
            Self::Pipeline(cards) => write!(f, "pp{cards}"),
            Self::Data(cards) => write!(f, "dp{cards}"),
        }
    }
}

impl FromStr for CardLayout {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut all = (1..=256)
            .flat_map(|cards| [Self::Tensor(cards), Self::Pipeline(cards), Self::Data(cards)]);
        let found = all.find(|layout| layout.to_string().eq_ignore_ascii_case(text.trim()));
        found.ok_or("it must be tp, pp or dp and from 1 to 256 cards, such as pp4")
    }
}

impl Dtype {
    /// The default format of index keys in a KV cache of this format. It is never fp8, which costs
    /// long-range recall.
    pub fn of_index_keys(self) -> Self {
        if self == Self::F32 { Self::F32 } else { Self::Bf16 }
    }
}
