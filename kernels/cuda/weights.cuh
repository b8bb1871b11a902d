// Packed weights, as one lane holds them.
//
// A matrix is cut into tiles of 16 outputs, and those into steps of 64 inputs. Of a step, lane
// `4 * g + t` has four runs of eight: run `2 * half + low` is output `g + 8 * low`, from input
// `32 * half + 8 * t`. The two runs of a half alternate word by word, as an MMA takes them. The
// lanes' first quads are stored together, then their second, and so on.
//
// A step's scales are:
//   FP8    one f32.
//   MXFP8  for each half a power of two, as a bf16 that also makes up for E4M3's bias.
//   MXFP4  each output's two E8M0 bytes.
//   NVFP4  each output's four E4M3 bytes.
#pragma once

#include "common.cuh"

// How many quads a lane has of a step.
constexpr u32 quads_of(u32 encoding) {
  return encoding == F32 ? 8 : encoding == BF16 ? 4 : encoding <= MXFP8 ? 2 : 1;
}

constexpr u32 scale_bytes_of(u32 encoding) {
  return encoding <= BF16 ? 0 : encoding <= MXFP8 ? 4 : encoding == MXFP4 ? 32 : 64;
}

template <u32 CODES>
struct Packed {
  static constexpr u32 QUADS = quads_of(CODES);

  // FP4 is widened too small by this factor, so that a scale and E2M1's bias fit in one bf16.
  static constexpr float SHORTFALL = CODES == MXFP4 ? 0x1p32F : CODES == NVFP4 ? 0x1p8F : 1.0F;

  Quad quads[QUADS];
  // The scales of the lane's two outputs. For NVFP4 the lane's own two come first.
  u32 scales[2] = {};

  // `codes` and `step_scales` point at one step of one tile.
  DEVICE Packed(const Quad* codes, const void* step_scales, u32 own_lane) {
    EACH_OF(quad, QUADS) quads[quad] = codes[32 * quad + own_lane];
    const u32* words = static_cast<const u32*>(step_scales);
    EACH_OF(low, 2) {
      const u32 output = own_lane / 4 + 8 * low;
      if (CODES == FP8 || CODES == MXFP8) scales[low] = words[0];
      if (CODES == MXFP4) scales[low] = static_cast<const u16*>(step_scales)[output];
      if (CODES == NVFP4) scales[low] = words[output] >> own_lane % 4 / 2 * 8;
    }
  }

  DEVICE u32 word(u32 run, u32 at) const {
    const u32 nth = 2 * (run / 2 * QUADS + at) + run % 2;
    return quads[nth / 4][nth % 4];
  }

  // Elements `2 * pair` and the next of a run as bf16. That is exact for all but F32. They lack
  // FP8's scale, the overall one and `SHORTFALL`.
  DEVICE u32 widen(u32 run, u32 pair) const {
    const u32 half = run / 2;
    const u32 own = scales[run % 2];
    if constexpr (CODES == F32) {
      return bf16_pair(__uint_as_float(word(run, 2 * pair)),
                       __uint_as_float(word(run, 2 * pair + 1)));
    } else if constexpr (CODES == BF16) {
      return word(run, pair);
    } else if constexpr (CODES == FP8) {
      return widen_e4m3(word(run, pair / 2), pair % 2);
    } else if constexpr (CODES == MXFP8) {
      const u32 factor = __byte_perm(own, 0, half == 0 ? 0x1010 : 0x3232);
      return multiply_bf16_pairs(spread_e4m3(word(run, pair / 2), pair % 2), factor);
    } else if constexpr (CODES == MXFP4) {
      const u32 factor = e8m0_twice((own >> 8 * half & 0xFF) + 126 - 32);
      return multiply_bf16_pairs(spread_e2m1(word(run, 0), pair), factor);
    } else {
      const u32 scale = widen_e4m3(__byte_perm(own, 0, 0x22 * half), 0);
      const u32 factor = multiply_bf16_pairs(scale, e8m0_twice(127 + 126 - 8));
      return multiply_bf16_pairs(spread_e2m1(word(run, 0), pair), factor);
    }
  }

  // What `widen` leaves over of F32.
  DEVICE u32 remainder(u32 run, u32 pair) const {
    const u32 most = widen(run, pair);
    return bf16_pair(__uint_as_float(word(run, 2 * pair)) - low_bf16(most),
                     __uint_as_float(word(run, 2 * pair + 1)) - high_bf16(most));
  }
};
