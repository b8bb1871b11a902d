// The passes of hyper-connections (mHC). A token's mixes are the projections that become its
// weights: `pre` and `post` for each residual stream, and `comb` for each pair of streams.
// The host defines MAX_HC_MULT.
#pragma once

#include "activations.cuh"

constexpr u32 MAX_MIXES = MAX_HC_MULT * (2 + MAX_HC_MULT);

struct Streams {
  Rows rows;
  u32 count;
  u32 width;

  DEVICE Span of(u32 row, u32 stream) const { return Span(rows, row).from(stream * width); }
};

// Mixes the streams by `comb`, and adds a sublayer's output by `post`.
struct WriteStreams {
  Streams streams;
  Parts update;
  const float* weights;

  // Gives `stored` each stream's new channels, as they are now in memory.
  template <class Stored>
  DEVICE void write(u32 row, u32 first, Stored stored) const {
    const u32 count = streams.count;
    const float* post = weights + u64(row) * count * (2 + count) + count;
    const float* comb = post + count;
    Eight before[MAX_HC_MULT];
    EACH_OF(from, MAX_HC_MULT) {
      if (from < count) before[from] = streams.of(row, from).load(first, streams.width);
    }
    const Eight output = update.sum(row, first);
    for (u32 to = 0; to < count; ++to) {
      Eight sum{};
      sum.add(output, post[to]);
      EACH_OF(from, MAX_HC_MULT) {
        if (from < count) sum.add(before[from], comb[from * count + to]);
      }
      streams.of(row, to).store(first, streams.width, sum);
      EACH_OF(at, 8) sum[at] = streams.rows.is_rounded ? rounded(sum[at]) : sum[at];
      stored(to, sum);
    }
  }

  DEVICE void run(const Step& /*step*/, u32 row) const {
    EACH_EIGHT(first, streams.width) write(row, first, [](u32, const Eight&) {});
  }
};

// What `mix_streams.cu` has found: for each token and slice, its mixes and then its sum of squares.
struct Projection {
  const float* sums;
  const float* base;
  const float* scale;
  u32 slices;
  u32 mixes;
  float norm_eps;
  float eps;

  // The sum of a mix over the slices. It is the work of one warp.
  DEVICE float total(u32 row, u32 mix) const {
    float sum = 0.0F;
    for (u32 slice = lane(); slice < slices; slice += 32) {
      sum += sums[(u64(row) * (mixes + 1) + mix) * slices + slice];
    }
    return over_lanes(sum, Sum{});
  }

  // The token's first `wanted` weights in shared memory, with `comb` still as logits.
  DEVICE float* weights(const Streams& streams, u32 row, u32 wanted) const {
    __shared__ float found[MAX_MIXES];
    const float mean_square = total(row, mixes) / float(streams.count * streams.width);
    const float norm = 1.0F / sqrtf(mean_square + norm_eps);
    for (u32 mix = warp(); mix < wanted; mix += blockDim.x / 32) {
      const u32 kind = smaller(mix / streams.count, 2U);
      const float value = total(row, mix) * norm * scale[kind] + base[mix];
      if (lane() > 0) continue;
      found[mix] = kind == 0 ? sigmoid(value) + eps : kind == 1 ? 2.0F * sigmoid(value) : value;
    }
    __syncthreads();
    return found;
  }
};

// Mixes the streams by `pre`.
struct ReadStreams {
  Streams streams;
  Projection projection;
  // Another sublayer's weights, if they take the place of the projection.
  const float* earlier;
  Rows to;

  DEVICE void run(const Step& /*step*/, u32 row) const {
    const float* pre = earlier ? earlier + u64(row) * streams.count * (2 + streams.count)
                               : projection.weights(streams, row, streams.count);
    EACH_EIGHT(first, streams.width) {
      Eight sum{};
#pragma unroll 4
      for (u32 stream = 0; stream < streams.count; ++stream) {
        sum.add(streams.of(row, stream).load(first, streams.width), pre[stream]);
      }
      Span(to, row).store(first, streams.width, sum);
    }
  }
};

// The work of one warp. Each lane holds a row of the square in its registers.
DEVICE void sinkhorn(float* square, u32 side, float eps, u32 rounds) {
  const bool has_row = lane() < side;
  float row[MAX_HC_MULT];
  const auto each = [&](auto visit) {
    EACH_OF(at, MAX_HC_MULT) {
      if (at < side) visit(row[at], at);
    }
  };
  float most = LOWEST;
  float total = 0.0F;
  each([&](float& own, u32 at) { own = has_row ? square[lane() * side + at] : 0.0F; });
  each([&](float& own, u32) { most = larger(most, own); });
  each([&](float& own, u32) { total += own = expf(own - most); });
  each([&](float& own, u32) { own = own / total + eps; });
  for (u32 round = 0; round < larger(rounds, 1U); ++round) {
    if (round > 0) {
      total = 0.0F;
      each([&](float& own, u32) { total += own; });
      each([&](float& own, u32) { own /= total + eps; });
    }
    each([&](float& own, u32) {
      own /= over_lanes<MAX_HC_MULT>(has_row ? own : 0.0F, Sum{}) + eps;
    });
  }
  each([&](float& own, u32 at) {
    if (has_row) square[lane() * side + at] = own;
  });
}

// Keeps all the weights. No pass waits for it, so it runs in a block beside `ReadStreams`.
struct WeighStreams {
  Streams streams;
  Projection projection;
  float* to;
  u32 rounds;

  DEVICE void run(const Step& /*step*/, u32 row) const {
    const u32 mixes = projection.mixes;
    float* found = projection.weights(streams, row, mixes);
    if (warp() > 0) return;
    const u32 count = streams.count;
    if (mixes > count) sinkhorn(found + 2 * count, count, projection.eps, rounds);
    __syncwarp();
    for (u32 mix = lane(); mix < mixes; mix += 32) to[u64(row) * mixes + mix] = found[mix];
  }
};

// The mean of the streams.
struct MeanStreams {
  Streams streams;
  Rows to;

  DEVICE void run(const Step& /*step*/, u32 row) const {
    EACH_EIGHT(first, streams.width) {
      Eight sum{};
      for (u32 stream = 0; stream < streams.count; ++stream) {
        sum.add(streams.of(row, stream).load(first, streams.width));
      }
      EACH_OF(at, 8) sum[at] /= float(streams.count);
      Span(to, row).store(first, streams.width, sum);
    }
  }
};
