// One step of one tile of weights, as the tensor cores take it. `multiply` is given the two quads
// that this lane has of a token's step, as `operands.cuh` lays it out.
#pragma once

#include "weights.cuh"

template <u32 CODES>
DEVICE void add_scaled(const float (&unscaled)[4], float scale, float (&sums)[4]) {
  if constexpr (CODES == FP8) {
    EACH_OF(at, 4) sums[at] = fmaf(unscaled[at], scale, sums[at]);
  }
}

// Widened to bf16, for four MMAs.
template <u32 CODES>
struct Widened {
  static constexpr u32 ENCODING = CODES;
  static constexpr bool IS_SCALED = false;
  static constexpr float SHORTFALL = Packed<CODES>::SHORTFALL;
  // F32 is multiplied a second time, by what bf16 leaves over.
  static constexpr u32 ROUNDS = CODES == F32 ? 2 : 1;

  Quad mmas[4];
  float scale;

  DEVICE void take(const Packed<CODES>& packed, u32 round) {
    scale = __uint_as_float(packed.scales[0]);
    EACH_OF(at, 16) {
      const u32 run = at / 8 * 2 + at % 2;
      mmas[at / 4][at % 4] = packed.widen(run, at % 8 / 2);
      if constexpr (CODES == F32) {
        if (round == 1) mmas[at / 4][at % 4] = packed.remainder(run, at % 8 / 2);
      }
    }
  }

  DEVICE void multiply(const Quad (&halves)[2], float (&sums)[4]) const {
    float unscaled[4] = {};
    EACH_OF(mma, 4) {
      const Quad& half = halves[mma / 2];
      mma_bf16(CODES == FP8 ? unscaled : sums, mmas[mma], half[mma % 2 * 2], half[mma % 2 * 2 + 1]);
    }
    add_scaled<CODES>(unscaled, scale, sums);
  }
};

// Left narrow, for two of sm_120's block-scaled MMAs with FP8 activations.
template <u32 CODES>
struct BlockScaled {
  static constexpr u32 ENCODING = CODES;
  static constexpr bool IS_SCALED = true;
  static constexpr float SHORTFALL = 1.0F;
  static constexpr u32 ROUNDS = 1;

  Quad mmas[2];
  // The E8M0 code of each half.
  u32 powers[2];
  float scale;

  // Each of four E2M1 codes in a byte of its own, shifted left by two.
  DEVICE static u32 spread(u32 codes, u32 four) {
    return __byte_perm(codes << 2, codes >> 2, four == 0 ? 0x5140 : 0x7362) & 0x3C3C3C3C;
  }

  DEVICE void take(const Packed<CODES>& packed, u32 /*round*/) {
    const u32 own = lane() % 2 == 0 ? packed.scales[0] : packed.scales[1];
    scale = __uint_as_float(own);
    EACH_OF(half, 2) {
      powers[half] = CODES == FP8     ? 127
                     : CODES == MXFP8 ? (own >> (7 + 16 * half) & 0xFF) - 120
                                      : own >> 8 * half;
      EACH_OF(at, 4) {
        const u32 run = 2 * half + at % 2;
        mmas[half][at] =
            CODES == MXFP4 ? spread(packed.word(run, 0), at / 2) : packed.word(run, at / 2);
      }
    }
  }

  DEVICE void multiply(const Quad (&operand)[2], float (&sums)[4]) const {
    float unscaled[4] = {};
    EACH_OF(half, 2) {
      const u32 b0 = operand[0][2 * half];
      const u32 b1 = operand[0][2 * half + 1];
      const u32 power = operand[1][0] >> 8 * half;
      if constexpr (CODES == MXFP4) {
        mma_mxfp4(sums, mmas[half], b0, b1, powers[half], power);
      } else {
        mma_fp8(CODES == FP8 ? unscaled : sums, mmas[half], b0, b1, powers[half], power);
      }
    }
    add_scaled<CODES>(unscaled, scale, sums);
  }
};
