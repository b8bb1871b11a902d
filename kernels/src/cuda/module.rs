//! The units that are compiled: a source file, and the sizes that are fixed in it.

use super::arguments::Format;
use crate::CacheDtype;

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../cuda/", $name)))),*] };
}

pub const FILES: [(&str, &str); 28] = sources!(
    "activations.cuh",
    "attention.cu",
    "attention_f32.cu",
    "cache.cuh",
    "cached_rows.cuh",
    "ceilings.cu",
    "checksum.cu",
    "commit.cu",
    "common.cuh",
    "compressor.cuh",
    "embed.cu",
    "engram.cuh",
    "fragments.cuh",
    "index.cu",
    "matmul.cu",
    "mix_streams.cu",
    "operands.cuh",
    "pointwise.cuh",
    "ptx.cuh",
    "randomize.cu",
    "routing.cuh",
    "row_passes.cu",
    "sample.cu",
    "streams.cuh",
    "topk.cuh",
    "types.cuh",
    "visible.cuh",
    "weights.cuh"
);

/// The shared memory that sm_86, sm_89 and sm_120 allow one block. Other GPUs allow more.
pub const MOST_SHARED_BYTES: usize = 99 << 10;
pub const MOST_LOGPROBS: usize = 128;
/// The logits that one block of the sampler takes.
pub const LOGIT_CHUNK: usize = 4096;
/// Kernels are compiled for as many residual streams as real models have, unless a model has more.
pub const USUAL_HC_MULT: usize = 4;
pub const MAX_HC_MULT: usize = 8;
/// The channels of each stream, and the tokens, that one block of their projection takes.
pub const HC_SLICE: usize = 128;
pub const HC_TOKENS: usize = 16;
/// What one launch takes. A kernel's parameters may have 4 KiB.
pub const MOST_PASSES: usize = 20;
pub const MOST_JOBS: usize = 8;
/// The cached rows that one block of attention takes.
pub const PART_ROWS: usize = 1024;
const ATTENTION_STAGES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Module {
    Attention(AttentionShape),
    AttentionF32 { key_width: usize, value_width: usize },
    Ceilings,
    Checksum,
    Commit,
    Embed(Format),
    Index { key_width: usize, dtype: CacheDtype },
    Matmul { tile: Tile, block_scaled: bool },
    MixStreams { most_streams: usize },
    Randomize,
    RowPasses { most_streams: usize },
    Sample,
}

/// The shape of a product's blocks. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tile {
    Narrow,
    Medium,
    Wide,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionShape {
    pub key_width: usize,
    pub value_width: usize,
    pub dtype: CacheDtype,
    /// Whether the values have a pool of their own.
    pub has_values: bool,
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

    pub fn warps(self) -> usize {
        [1, 2, 8][self as usize]
    }

    pub fn outputs(self) -> usize {
        32 * self.warps()
    }

    pub fn sum_bytes(self) -> usize {
        4 * self.outputs() * self.tokens()
    }

    /// Space for the stages of `matmul.cu`: four, or as many as fit.
    pub fn shared_bytes(self, widest: Format) -> usize {
        let stage = self.warps() * 2 * (widest.code_bytes_per_step() + 64) + 128 * self.tokens();
        (4 * stage).min(PRODUCT_SHARED_BYTES)
    }
}

/// A product's most dynamic shared memory, which leaves some for its static variables.
const PRODUCT_SHARED_BYTES: usize = MOST_SHARED_BYTES - 16;

impl AttentionShape {
    /// How many warps share a head's channels, since one has the registers for only 144.
    fn shares(self) -> usize {
        if self.key_width > 128 { 4 } else { 1 }
    }

    fn tile_rows(self) -> usize {
        if self.shares() > 1 { 16 } else { 32 }
    }

    fn most_warps(self) -> usize {
        if self.shares() > 1 { 16 } else { 8 }
    }

    fn pools(self) -> usize {
        1 + usize::from(self.has_values)
    }

    pub fn most_lines(self) -> usize {
        16 * self.most_warps() / self.shares()
    }

    /// Rows of 128 channels need four warps to copy them quickly, even for few lines.
    pub fn threads(self, lines: usize) -> usize {
        32 * (lines.div_ceil(16) * self.shares()).max((self.key_width / 32).min(4))
    }

    pub fn part_bytes(self) -> usize {
        4 * (2 + self.value_width.next_multiple_of(2))
    }

    /// The size of `Shared` in `attention.cu`.
    pub fn shared_bytes(self) -> usize {
        let row = 2 * (self.key_width.next_multiple_of(16 * self.shares()) + 8);
        let steps = self.key_width.div_ceil(64);
        let quads = 2 + steps.saturating_sub(if steps == 8 { 5 } else { 7 });
        let own = if self.shares() > 1 { self.most_warps() } else { 1 } * quads * 512;
        self.pools() * (ATTENTION_STAGES * self.tile_rows() * row + 8 * PART_ROWS)
            + own
            + 8 * self.most_lines()
            + 16
    }
}

impl Module {
    pub fn file(self) -> &'static str {
        match self {
            Self::Attention(_) => "attention.cu",
            Self::AttentionF32 { .. } => "attention_f32.cu",
            Self::Ceilings => "ceilings.cu",
            Self::Checksum => "checksum.cu",
            Self::Commit => "commit.cu",
            Self::Embed(_) => "embed.cu",
            Self::Index { .. } => "index.cu",
            Self::Matmul { .. } => "matmul.cu",
            Self::MixStreams { .. } => "mix_streams.cu",
            Self::Randomize => "randomize.cu",
            Self::RowPasses { .. } => "row_passes.cu",
            Self::Sample => "sample.cu",
        }
    }

    pub fn defines(self) -> Vec<String> {
        let defines: &[(&str, usize)] = match self {
            Self::Attention(shape) => &[
                ("KEY_WIDTH", shape.key_width),
                ("VALUE_WIDTH", shape.value_width),
                ("CACHE_DTYPE", shape.dtype as usize),
                ("POOLS", shape.pools()),
                ("SHARES", shape.shares()),
                ("ROWS", shape.tile_rows()),
                ("STAGES", ATTENTION_STAGES),
                ("PART_ROWS", PART_ROWS),
                ("MOST_WARPS", shape.most_warps()),
                ("SHARED_BYTES", shape.shared_bytes()),
            ],
            Self::AttentionF32 { key_width, value_width } => {
                &[("KEY_WIDTH", key_width), ("VALUE_WIDTH", value_width)]
            }
            Self::Embed(format) => &[("ENCODING", format as usize)],
            Self::Index { key_width, dtype } => {
                &[("KEY_WIDTH", key_width), ("CACHE_DTYPE", dtype as usize)]
            }
            Self::Matmul { tile, block_scaled } => &[
                ("WARPS", tile.warps()),
                ("COLUMNS", tile.tokens() / 8),
                ("BLOCK_SCALED", block_scaled.into()),
                ("MOST_JOBS", MOST_JOBS),
                ("MOST_SHARED_BYTES", PRODUCT_SHARED_BYTES),
            ],
            Self::MixStreams { most_streams } => {
                &[("SLICE", HC_SLICE), ("TOKENS", HC_TOKENS), ("MAX_HC_MULT", most_streams)]
            }
            Self::RowPasses { most_streams } => {
                &[("MOST_PASSES", MOST_PASSES), ("MAX_HC_MULT", most_streams)]
            }
            Self::Sample => &[("MOST_LOGPROBS", MOST_LOGPROBS), ("CHUNK", LOGIT_CHUNK)],
            Self::Ceilings | Self::Checksum | Self::Commit | Self::Randomize => &[],
        };
        defines.iter().map(|(name, value)| format!("-D{name}={value}U")).collect()
    }
}

/// For each token, the indexer's shared memory has an f16 query and an f32 weight of each head.
pub fn index_shared_bytes(heads: usize, key_width: usize) -> usize {
    heads.next_multiple_of(8) * (2 * (key_width.next_multiple_of(32) + 32) + 4)
}
