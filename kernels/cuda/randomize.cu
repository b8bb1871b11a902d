// Random weights, packed as `weights.cuh` says. `src/noise.rs` makes the same ones on the host.
#include "common.cuh"

struct Noise {
  u32 seed;
  u32 keep;
  u32 base;
  // The value of every word of the scales.
  u32 scales;
  // The matrix is a part of a larger one from this corner, or the transpose of such a part.
  u32 first_row;
  u32 first_column;
  u32 transposed;
  // The bits in each code.
  u32 bits;
};

DEVICE u32 scramble(u32 value) {
  value = (value ^ value >> 16) * 0x85EBCA6B;
  value = (value ^ value >> 13) * 0xC2B2AE35;
  return value ^ value >> 16;
}

DEVICE u32 code_at(const Noise& noise, u32 output, u32 input) {
  const u32 row = noise.first_row + (noise.transposed ? input : output);
  const u32 column = noise.first_column + (noise.transposed ? output : input);
  return (scramble(scramble(noise.seed + row) ^ column) & noise.keep) + noise.base;
}

// A block to a tile of 16 outputs. Each step of 64 inputs has `scale_words` of scales.
KERNEL(randomize, 256, Noise noise, u32 outputs, u32 inputs, u32* codes, u32* scales,
       u32 scale_words) {
  const u32 steps = ceil_div(inputs, 64);
  const u32 step_words = 32 * noise.bits;
  const u32 run_words = noise.bits / 4;
  const u32 codes_per_word = 32 / noise.bits;
  EACH_ITEM(at, steps * step_words) {
    const u32 owner = at / 4 % 32;
    const u32 owners_word = at % step_words / 128 * 4 + at % 4;
    const u32 run = owners_word / 2 / run_words * 2 + owners_word % 2;
    const u32 output = 16 * blockIdx.x + owner / 4 + 8 * (run % 2);
    const u32 first_input = at / step_words * 64 + 32 * (run / 2) + 8 * (owner % 4) +
                            owners_word / 2 % run_words * codes_per_word;
    u32 word = 0;
    for (u32 nth = 0; nth < codes_per_word; ++nth) {
      if (output < outputs && first_input + nth < inputs) {
        word |= code_at(noise, output, first_input + nth) << nth * noise.bits;
      }
    }
    codes[u64(blockIdx.x) * steps * step_words + at] = word;
  }
  EACH_ITEM(at, steps * scale_words)
  scales[u64(blockIdx.x) * steps * scale_words + at] = noise.scales;
}
