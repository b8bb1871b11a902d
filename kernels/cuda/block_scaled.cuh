// Products on sm_120's block-scaled MMA, for which activations are rounded as
// `src/selftest/rounding.rs` says. It is a part of `weights.cuh`.
#pragma once

DEVICE u32 largest_of(const float (&run)[8]) {
  u32 most = magnitude_bits(1e-30F);
#pragma unroll
  for (const float value : run) most = larger(most, magnitude_bits(value));
  return most;
}

// Gives both halves' codes and their E4M3 scales, then the factors of the two tokens whose sums
// this lane holds.
DEVICE Operand round_to_nvfp4(const Channels& channels) {
  const u32 blocks[2] = {over_lanes<2>(largest_of(channels.runs[0]), Max{}),
                         over_lanes<2>(largest_of(channels.runs[1]), Max{})};
  const u32 code = scale_for(over_lanes<4>(larger(blocks[0], blocks[1]), Max{}), 6.0F * 448.0F);
  const float factor = code == 255 ? not_a_number() : e8m0(code);
  Operand operand{};
  u32 scales = 0;
#pragma unroll
  for (u32 half = 0; half < 2; ++half) {
    const u32 scale = e4m3_pair(__uint_as_float(blocks[half]) / factor / 6.0F, 0.0F);
    const float inverse = scale == 0 ? 0.0F : 1.0F / (e4m3(scale) * factor);
    const float* run = channels.runs[half];
#pragma unroll
    for (u32 at = 0; at < 8; at += 2) {
      operand.halves[0][half] |= e2m1_pair(run[at] * inverse, run[at + 1] * inverse) << 4 * at;
    }
    scales |= scale << 8 * (2 * half + lane() % 4 / 2);
  }
  operand.halves[0][2] = scales | shuffle(scales, lane() ^ 2);
  operand.halves[1][0] = shuffle(__float_as_uint(factor), 8 * (lane() % 4));
  operand.halves[1][1] = shuffle(__float_as_uint(factor), 8 * (lane() % 4) + 4);
  return operand;
}

// Gives each half's two words of codes and its E8M0 scale.
DEVICE Operand round_to_fp8(const Channels& channels) {
  // MXFP4 weights are spread to bytes as the even inputs and then the odd ones.
  constexpr u32 WITHIN = ENCODING == MXFP4 ? 2 : 1;
  constexpr u32 BETWEEN = ENCODING == MXFP4 ? 1 : 4;
  Operand operand{};
#pragma unroll
  for (u32 half = 0; half < 2; ++half) {
    const u32 scale = scale_for(over_lanes<4>(largest_of(channels.runs[half]), Max{}), 448.0F);
    const float inverse = 1.0F / e8m0(scale);
#pragma unroll
    for (u32 pair = 0; pair < 4; ++pair) {
      const float* first = channels.runs[half] + pair / 2 * BETWEEN + pair % 2 * 2 * WITHIN;
      operand.halves[half][pair / 2] |= e4m3_pair(first[0] * inverse, first[WITHIN] * inverse)
                                        << pair % 2 * 16;
    }
    operand.halves[half][2] = scale;
  }
  return operand;
}

// They are rounded to bf16 first, as rows that have crossed between GPUs are.
DEVICE Operand round_channels(Channels channels) {
#pragma unroll
  for (u32 at = 0; at < 16; ++at) {
    float& value = channels.runs[at / 8][at % 8];
    value = low_bf16(bf16_pair(value, 0.0F));
  }
  return ENCODING == NVFP4 ? round_to_nvfp4(channels) : round_to_fp8(channels);
}

struct Fragments {
  Packed packed;

  Fragments() = default;

  DEVICE explicit Fragments(const Packed& packed) : packed(packed) {}

  DEVICE void multiply(const Operand& operand, float (&sums)[4]) const {
    const u32 scales = lane() % 2 == 0 ? packed.scales[0] : packed.scales[1];
    float unscaled[4] = {};
    if constexpr (ENCODING == NVFP4) {
      const Quad& b = operand.halves[0];
      mma_nvfp4(unscaled, packed.quads[0], b[0], b[1], scales, b[2]);
    }
#pragma unroll
    for (u32 half = 0; ENCODING != NVFP4 && half < 2; ++half) {
      const Quad& b = operand.halves[half];
      Quad a;
#pragma unroll
      for (u32 at = 0; at < 4; ++at) {
        const u32 run = 2 * half + at % 2;
        a[at] = ENCODING == FP8 ? packed.word(run, at / 2)
                                : (packed.word(run, 0) >> at / 2 * 4 & 0x0F0F0F0F) << 2;
      }
      if constexpr (ENCODING == FP8) mma_fp8(unscaled, a, b[0], b[1], 127, b[2]);
      if constexpr (ENCODING == MXFP4) mma_mxfp4(sums, a, b[0], b[1], scales >> 8 * half, b[2]);
    }
#pragma unroll
    for (u32 at = 0; ENCODING != MXFP4 && at < 4; ++at) {
      const u32 scale = ENCODING == FP8 ? scales : operand.halves[1][at % 2];
      sums[at] = fmaf(unscaled[at], __uint_as_float(scale), sums[at]);
    }
  }
};
