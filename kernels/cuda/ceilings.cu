// Kernels that do one thing as fast as a GPU can, for others to be measured against.
#include "common.cuh"

KERNEL(ceiling_copy, 256, const Quad* from, Quad* to, u32 quads) {
  const u32 at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < quads) to[at] = from[at];
}

// Each warp makes `8 * rounds` MMAs. Operands are not zeros, on which a GPU draws less power.
KERNEL(ceiling_mma, 256, u32 rounds, float* out) {
  const u32 operand = 0x3C803C80 ^ (threadIdx.x * 0x9E3779B9 & 0x807F807F);
  const Quad rows = {{operand, operand ^ 0x00110022, operand ^ 0x80330044, operand ^ 0x00558066}};
  float sums[8][4] = {};
  for (u32 round = 0; round < rounds; ++round) {
#pragma unroll
    for (u32 chain = 0; chain < 8; ++chain) mma_bf16(sums[chain], rows, operand ^ chain, rows[2]);
  }
  float total = 0.0F;
#pragma unroll
  for (u32 at = 0; at < 32; ++at) total += sums[at / 4][at % 4];
  out[blockIdx.x * blockDim.x + threadIdx.x] = total;
}

KERNEL(ceiling_launch, 32, u32 overlaps) {
  if (overlaps) overlap_with_next_launch();
}
