// The operands of a product in the module's ENCODING, as one lane holds them.
//
// A matrix is cut into tiles of 16 outputs, and those into steps of 64 inputs. Of a step, lane
// `4 * g + t` has four runs of eight: run `2 * half + low` is output `g + 8 * low`, from input
// `32 * half + 8 * t`. The lanes' first quads are stored together, then their second, and so on.
// A step's scales are one f32 for FP8, and each output's two or four bytes for MXFP4 or NVFP4.
#pragma once

#include "common.cuh"

constexpr u32 BITS = ENCODING == F32 ? 32 : ENCODING == BF16 ? 16 : ENCODING == FP8 ? 8 : 4;
constexpr u32 QUADS = BITS / 4;

struct Packed {
  Quad quads[QUADS];
  u32 scales[2];

  DEVICE u32 word(u32 run, u32 at) const {
    return quads[(run * QUADS + at) / 4][(run * QUADS + at) % 4];
  }
};

// `step` counts from the start of the matrix.
DEVICE Packed load_weights(const Matrix& matrix, u64 step, u32 own_lane) {
  Packed packed{};
#pragma unroll
  for (u32 quad = 0; quad < QUADS; ++quad) {
    packed.quads[quad] = load_streaming(matrix.codes + (step * QUADS + quad) * 32 + own_lane);
  }
#pragma unroll
  for (u32 low = 0; low < 2; ++low) {
    const u64 output = step * 16 + own_lane / 4 + 8 * low;
    if (ENCODING == FP8) packed.scales[low] = reinterpret_cast<const u32*>(matrix.scales)[step];
    if (ENCODING == MXFP4) packed.scales[low] = reinterpret_cast<const u16*>(matrix.scales)[output];
    if (ENCODING == NVFP4) packed.scales[low] = reinterpret_cast<const u32*>(matrix.scales)[output];
  }
  return packed;
}

// Elements `pair` and `pair + 4` of a run as bf16. That is exact for all but F32, with every scale
// applied except FP8's and the overall one.
DEVICE u32 widen(const Packed& packed, u32 run, u32 pair, u32 own_lane) {
  if constexpr (ENCODING == F32) {
    return bf16_pair(__uint_as_float(packed.word(run, pair)),
                     __uint_as_float(packed.word(run, pair + 4)));
  } else if constexpr (ENCODING == BF16) {
    return __byte_perm(packed.word(run, pair / 2), packed.word(run, 2 + pair / 2),
                       pair % 2 == 0 ? 0x5410 : 0x7632);
  } else if constexpr (ENCODING == FP8) {
    return widen_e4m3(
        __byte_perm(packed.word(run, 0), packed.word(run, 1), 0x4000 + pair * 0x1010));
  } else {
    const u32 block = ENCODING == MXFP4 ? run / 2 : run / 2 * 2 + own_lane % 4 / 2;
    const u32 code = packed.scales[run % 2] >> 8 * block & 0xFF;
    const u32 scale = ENCODING == MXFP4 ? e8m0_twice(code) : widen_e4m3(code * 0x01000100);
    return multiply_bf16_pairs(widen_e2m1(packed.word(run, 0) << (12 - 4 * pair)), scale);
  }
}

// The activations of lane `4 * g + t`: token `g`'s two runs, at the same inputs as the weights'.
struct Channels {
  float runs[2][8];
};

// A null row, and inputs beyond its end, are zeros.
DEVICE Channels load_channels(const float* row, u32 inputs, u32 step) {
  Channels channels{};
  if (!row) return channels;
#pragma unroll
  for (u32 part = 0; part < 4; ++part) {
    const u32 first = 64 * step + 32 * (part / 2) + 8 * (lane() % 4) + 4 * (part % 2);
    float* to = channels.runs[part / 2] + 4 * (part % 2);
    if (first + 4 <= inputs && u64(row) % 16 == 0) {
      const Quad quad = *reinterpret_cast<const Quad*>(row + first);
#pragma unroll
      for (u32 at = 0; at < 4; ++at) to[at] = __uint_as_float(quad[at]);
    } else {
#pragma unroll
      for (u32 at = 0; at < 4; ++at) to[at] = first + at < inputs ? row[first + at] : 0.0F;
    }
  }
  return channels;
}

// Channels as the tensor cores take them, with any scales.
struct Operand {
  Quad halves[2];
};

#if BLOCK_SCALED
#include "block_scaled.cuh"
#else

DEVICE Operand round_channels(const Channels& channels) {
  Operand operand;
#pragma unroll
  for (u32 at = 0; at < 8; ++at) {
    const float* run = channels.runs[at / 4];
    operand.halves[at / 4][at % 4] = bf16_pair(run[at % 4], run[at % 4 + 4]);
  }
  return operand;
}

// A step's weights as four MMAs take them. F32 needs four more, for what bf16 leaves over.
struct Fragments {
  Quad mmas[ENCODING == F32 ? 8 : 4];
  float scale;

  Fragments() = default;

  DEVICE explicit Fragments(const Packed& packed) : scale(__uint_as_float(packed.scales[0])) {
#pragma unroll
    for (u32 at = 0; at < 16; ++at) {
      const u32 run = at / 8 * 2 + at % 2;
      const u32 pair = at % 8 / 2;
      const u32 most = mmas[at / 4][at % 4] = widen(packed, run, pair, lane());
      if constexpr (ENCODING == F32) {
        mmas[4 + at / 4][at % 4] =
            bf16_pair(__uint_as_float(packed.word(run, pair)) - low_bf16(most),
                      __uint_as_float(packed.word(run, pair + 4)) - high_bf16(most));
      }
    }
  }

  DEVICE void multiply(const Operand& operand, float (&sums)[4]) const {
    float unscaled[4] = {};
#pragma unroll
    for (u32 mma = 0; mma < sizeof(mmas) / sizeof(Quad); ++mma) {
      const Quad& half = operand.halves[mma % 4 / 2];
      mma_bf16(ENCODING == FP8 ? unscaled : sums, mmas[mma], half[mma % 2 * 2],
               half[mma % 2 * 2 + 1]);
    }
    if constexpr (ENCODING == FP8) {
#pragma unroll
      for (u32 at = 0; at < 4; ++at) sums[at] = fmaf(unscaled[at], scale, sums[at]);
    }
  }
};

#endif
