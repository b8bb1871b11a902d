// Activations as a product takes them: in steps of 64 inputs, filled up with zeros.
//
//   PLAIN    128 bytes of bf16. Rounded rows of whole steps are already like this.
//   TWOFOLD  such a step, and then another with what the rounding left over.
//   SCALED   64 bytes of E4M3, and then 16 that begin with each half's E8M0 scale. Inputs
//            `32 * half + 8 * t` and the next seven are at byte `16 * t + 8 * half`.
//
// `src/selftest/rounding.rs` rounds in the same way.
#pragma once

#include "activations.cuh"

constexpr u32 STEP_INPUTS = 64;
constexpr u32 BF16_STEP_BYTES = 128;
constexpr u32 SCALED_STEP_BYTES = 80;

struct Operands {
  u8* start;
  u64 row_bytes;
};

// The pass that makes them.
struct Round {
  Rows from;
  Operands to;
  u32 width;
  u32 operand;

  // Four neighbouring lanes share a scale. Values are rounded to bf16 first, as rows that have
  // crossed between GPUs are.
  DEVICE static void store_scaled(Eight eight, u8* step, u32 nth, bool exists) {
    u32 most = magnitude_bits(1e-30F);
    EACH_OF(at, 8) most = larger(most, magnitude_bits(eight[at] = rounded(eight[at])));
    const u32 scale = scale_for(over_lanes<4>(most, Max{}), 448.0F);
    if (!exists) return;
    const float inverse = 1.0F / e8m0(scale);
    u64 codes = 0;
    EACH_OF(at, 4) {
      codes |= u64(e4m3_pair(eight[2 * at] * inverse, eight[2 * at + 1] * inverse)) << 16 * at;
    }
    reinterpret_cast<u64*>(step)[nth % 4 * 2 + nth / 4] = codes;
    if (nth % 4 == 0) step[STEP_INPUTS + nth / 4] = u8(scale);
  }

  DEVICE void run(const Step& /*step*/, u32 row) const {
    u8* start = to.start + row * to.row_bytes;
    const u32 steps = ceil_div(width, STEP_INPUTS);
    EACH_ITEM(item, ceil_div(8 * steps, 32) * 32) {
      const u64 step = item / 8;
      Eight eight = Span(from, row).load(8 * item, width);
      if (operand == SCALED) {
        store_scaled(eight, start + step * SCALED_STEP_BYTES, item % 8, step < steps);
      } else if (step < steps) {
        Quad* own = reinterpret_cast<Quad*>(start) + 8 * (step << operand) + item % 8;
        own[0] = eight.as_bf16();
        EACH_OF(at, 8) eight[at] -= rounded(eight[at]);
        if (operand == TWOFOLD) own[8] = eight.as_bf16();
      }
    }
  }
};
