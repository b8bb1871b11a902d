// Hyper-connections (mHC) in f32. A token's mixes are the projections that become its weights:
// `pre` and `post` for each residual stream, and `comb` for each pair of streams.
// The host defines SLICE, TOKENS and MAX_HC_MULT.
#include "common.cuh"

constexpr u32 MAX_MIXES = MAX_HC_MULT * (2 + MAX_HC_MULT);

// Multiplies SLICE channels of TOKENS rows by the projection, and squares them for the norm, which
// counts as one more mix. `parts` has a row of these for each token and slice.
KERNEL(project_streams, 256, const float* streams, u32 rows, u32 width, const float* projection,
       u32 mixes, float* parts) {
  const u32 first = blockIdx.y * SLICE + lane();
  for (u32 mix = warp(); mix <= mixes; mix += blockDim.x / 32) {
    float weights[SLICE / 32];
#pragma unroll
    for (u32 at = 0; at < SLICE / 32; ++at) {
      const bool exists = mix < mixes && first + 32 * at < width;
      weights[at] = exists ? projection[u64(mix) * width + first + 32 * at] : 0.0F;
    }
    for (u64 row = blockIdx.x * TOKENS; row < smaller(rows, (blockIdx.x + 1) * TOKENS); ++row) {
      float sum = 0.0F;
#pragma unroll
      for (u32 at = 0; at < SLICE / 32; ++at) {
        const float value = first + 32 * at < width ? streams[row * width + first + 32 * at] : 0.0F;
        sum = fmaf(value, mix < mixes ? weights[at] : value, sum);
      }
      sum = over_lanes(sum, Sum{});
      if (lane() == 0) parts[(row * gridDim.y + blockIdx.y) * (mixes + 1) + mix] = sum;
    }
  }
}

// The work of one warp, with a lane for each line of the square.
DEVICE void sinkhorn(float* square, u32 side, float eps, u32 rounds) {
  const u32 length = lane() < side ? side : 0;
  float* row = square + lane() * length;
  float max_logit = LOWEST;
  float total = 0.0F;
  for (u32 at = 0; at < length; ++at) max_logit = larger(max_logit, row[at]);
  for (u32 at = 0; at < length; ++at) total += row[at] = expf(row[at] - max_logit);
  for (u32 at = 0; at < length; ++at) row[at] = row[at] / total + eps;
  // Columns, and then rows and columns in turn.
  for (u32 pass = 0; pass < 2 * larger(rounds, 1U) - 1; ++pass) {
    __syncwarp();
    const u32 first = pass % 2 == 0 ? lane() : lane() * side;
    const u32 stride = pass % 2 == 0 ? side : 1;
    total = 0.0F;
    for (u32 at = 0; at < length; ++at) total += square[first + at * stride];
    for (u32 at = 0; at < length; ++at) square[first + at * stride] /= total + eps;
  }
  __syncwarp();
}

// Sums the parts into the weights, and mixes the streams by `pre`. Each of a row's blocks computes
// `pre` for itself, and the last one also computes `comb` and stores all the weights.
KERNEL(read_streams, 256, const float* streams, u32 count, u32 width, const float* parts,
       u32 slices, u32 mixes, const float* base, const float* scale, float norm_eps, float eps,
       u32 rounds, float* weights, float* to) {
  __shared__ float sums[MAX_MIXES + 1];
  __shared__ float found[MAX_MIXES];
  const u64 row = blockIdx.x;
  EACH_ITEM(mix, mixes + 1) {
    float sum = 0.0F;
    for (u32 slice = 0; slice < slices; ++slice) {
      sum += parts[(row * slices + slice) * (mixes + 1) + mix];
    }
    sums[mix] = sum;
  }
  __syncthreads();
  const float norm = 1.0F / sqrtf(sums[mixes] / float(count * width) + norm_eps);
  EACH_ITEM(mix, mixes) {
    const u32 kind = smaller(mix / count, 2U);
    const float value = sums[mix] * norm * scale[kind] + base[mix];
    found[mix] = kind == 0 ? sigmoid(value) + eps : kind == 1 ? 2.0F * sigmoid(value) : value;
  }
  __syncthreads();

  EACH_CHANNEL(channel, width) {
    float sum = 0.0F;
    for (u32 stream = 0; stream < count; ++stream) {
      sum = fmaf(streams[(row * count + stream) * width + channel], found[stream], sum);
    }
    to[row * width + channel] = sum;
  }
  if (blockIdx.y + 1 < gridDim.y || warp() > 0) return;
  if (mixes > count) sinkhorn(found + 2 * count, count, eps, rounds);
  for (u32 at = lane(); at < mixes; at += 32) weights[row * mixes + at] = found[at];
}

// Mixes the streams by `comb`, and adds `update` by `post`.
KERNEL(write_streams, 256, float* streams, u32 count, u32 width, const float* weights,
       const float* update) {
  const u64 row = blockIdx.x;
  const float* post = weights + row * count * (2 + count) + count;
  const float* comb = post + count;
  streams += row * count * width;
  EACH_CHANNEL(channel, width) {
    float before[MAX_HC_MULT];
#pragma unroll
    for (u32 from = 0; from < MAX_HC_MULT; ++from) {
      before[from] = from < count ? streams[from * width + channel] : 0.0F;
    }
    for (u32 to = 0; to < count; ++to) {
      float sum = post[to] * update[row * width + channel];
#pragma unroll
      for (u32 from = 0; from < MAX_HC_MULT; ++from) {
        if (from < count) sum = fmaf(before[from], comb[from * count + to], sum);
      }
      streams[to * width + channel] = sum;
    }
  }
}
