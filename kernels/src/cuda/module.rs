//! The units that are compiled: a source file, and the sizes that are fixed in it.

use super::arguments::Format;

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../cuda/", $name)))),*] };
}

pub const FILES: [(&str, &str); 19] = sources!(
    "attention.cu",
    "block_scaled.cuh",
    "cache.cu",
    "ceilings.cu",
    "checksum.cu",
    "common.cuh",
    "embed.cu",
    "experts.cu",
    "hyper_connections.cu",
    "index.cu",
    "matmul.cu",
    "pointwise.cu",
    "ptx.cuh",
    "randomize.cu",
    "rows.cuh",
    "sample.cu",
    "topk.cuh",
    "types.cuh",
    "weights.cuh"
);

/// The shared memory that sm_86, sm_89 and sm_120 allow one block. Other GPUs allow more.
pub const MOST_SHARED_BYTES: usize = 99 << 10;
pub const MOST_LOGPROBS: usize = 128;
pub const MAX_HC_MULT: usize = 8;
/// The channels and the tokens that one block of a hyper-connection's projection takes.
pub const HC_SLICE: usize = 512;
pub const HC_TOKENS: usize = 8;
/// The heads that a block of attention takes, and the rows of each of its parts.
pub const ATTENTION_HEADS: usize = 16;
pub const ATTENTION_ROWS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Module {
    Attention { key_width: usize, value_width: usize },
    Cache,
    Ceilings,
    Checksum,
    Embed(Format),
    Experts,
    Index { key_width: usize },
    Matmul { format: Format, block_scaled: bool, tile: Tile },
    Pointwise,
    Randomize,
    Sample,
    HyperConnections,
}

/// The shape of a product's blocks. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tile {
    Narrow,
    Medium,
    Wide,
}

impl Tile {
    pub fn for_rows(rows: usize) -> Self {
        match rows {
            ..=8 => Self::Narrow,
            9..=96 => Self::Medium,
            _ => Self::Wide,
        }
    }

    pub fn tokens(self) -> usize {
        [8, 32, 64][self as usize]
    }

    pub fn outputs(self, format: Format) -> usize {
        16 * self.per_warp(format) * if self == Self::Wide { 8 } else { 1 }
    }

    /// F32 weights take too many registers for a warp to hold two tiles.
    fn per_warp(self, format: Format) -> usize {
        if self == Self::Narrow || format == Format::F32 { 1 } else { 2 }
    }
}

impl Module {
    pub fn file(self) -> &'static str {
        match self {
            Self::Attention { .. } => "attention.cu",
            Self::Cache => "cache.cu",
            Self::Ceilings => "ceilings.cu",
            Self::Checksum => "checksum.cu",
            Self::Embed(_) => "embed.cu",
            Self::Experts => "experts.cu",
            Self::Index { .. } => "index.cu",
            Self::Matmul { .. } => "matmul.cu",
            Self::Pointwise => "pointwise.cu",
            Self::Randomize => "randomize.cu",
            Self::Sample => "sample.cu",
            Self::HyperConnections => "hyper_connections.cu",
        }
    }

    pub fn defines(self) -> Vec<String> {
        let defines: &[(&str, usize)] = match self {
            Self::Attention { key_width, value_width } => &[
                ("KEY_WIDTH", key_width),
                ("VALUE_WIDTH", value_width),
                ("SHARED_BYTES", attention_shared_bytes(key_width)),
            ],
            Self::Embed(format) => &[("ENCODING", format as usize)],
            Self::Index { key_width } => &[("KEY_WIDTH", key_width)],
            Self::Matmul { format, block_scaled, tile } => &[
                ("ENCODING", format as usize),
                ("BLOCK_SCALED", block_scaled.into()),
                ("SPLIT", (tile != Tile::Wide).into()),
                ("TILES", tile.per_warp(format)),
                ("COLUMNS", tile.tokens() / 8),
            ],
            Self::Sample => &[("MOST_LOGPROBS", MOST_LOGPROBS)],
            Self::HyperConnections => {
                &[("SLICE", HC_SLICE), ("TOKENS", HC_TOKENS), ("MAX_HC_MULT", MAX_HC_MULT)]
            }
            Self::Cache
            | Self::Ceilings
            | Self::Checksum
            | Self::Experts
            | Self::Pointwise
            | Self::Randomize => &[],
        };
        defines.iter().map(|(name, value)| format!("-D{name}={value}U")).collect()
    }
}

/// The size of `Shared` in `attention.cu`.
pub fn attention_shared_bytes(key_width: usize) -> usize {
    2 * (ATTENTION_HEADS + ATTENTION_ROWS) * (key_width.next_multiple_of(16) + 8) + 3840
}

/// The indexer's shared memory has a bf16 query and an f32 weight for each head.
pub fn index_shared_bytes(heads: usize, key_width: usize) -> usize {
    heads.next_multiple_of(8) * (2 * (key_width.next_multiple_of(32) + 32) + 4)
}
