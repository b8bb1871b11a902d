// Reads rows out of a packed matrix, so that a tied embedding needs no copy of its own.
// The host defines ENCODING.
#include "weights.cuh"

// A thread unpacks the two runs that one lane has of the token's row in one step.
DEVICE void look_up(const Matrix& table, u32 id, float* to) {
  const u32 steps = ceil_div(table.inputs, 64);
  EACH_CHANNEL(item, 4 * steps) {
    const u32 own_lane = id % 8 * 4 + item % 4;
    const u64 step = u64(id / 16) * steps + item / 4;
    const Packed<ENCODING> packed(table.codes + step * quads_of(ENCODING) * 32,
                                  table.scales + step * scale_bytes_of(ENCODING), own_lane);
    const float scale = ENCODING == FP8 ? __uint_as_float(packed.scales[0])
                                        : table.overall * Packed<ENCODING>::SHORTFALL;
#pragma unroll
    for (u32 at = 0; at < 32; ++at) {
      const u32 run = at / 8;
      const u32 input = item / 4 * 64 + run / 2 * 32 + item % 4 * 8 + at % 8;
      if (run % 2 != id % 16 / 8 || input >= table.inputs) continue;
      const u32 pair = packed.widen(run, at % 8 / 2);
      float value = at % 2 == 0 ? low_bf16(pair) : high_bf16(pair);
      if constexpr (ENCODING == F32) value = __uint_as_float(packed.word(run, at % 8));
      to[u64(blockIdx.x) * table.inputs + input] = value * scale;
    }
  }
}

KERNEL(embed, 256, Step step, Matrix table, float* to) {
  look_up(table, step.token_id(blockIdx.x), to);
}

// The sequences of a block draft lie along x.
KERNEL(embed_slot, 256, Step step, u32 slot, u32 block_tokens, Matrix table, float* to) {
  look_up(table, step.tokens[blockIdx.x * block_tokens + slot].id, to);
}
