// Adds a sublayer's output to the residual streams, and projects them for the next sublayer while
// they are at hand. The host defines SLICE, TOKENS and MAX_HC_MULT.
//
// A block has SLICE channels of every stream of TOKENS tokens, in shared memory as
// [token][stream][channel]. Tokens lie along x, and slices along y. A thread first writes eight
// channels of one token. Then each warp takes some of the mixes, with four channels to a lane.
#include "streams.cuh"

static_assert(SLICE == 4 * 32);

// Without weights in `post`, the streams are only read. The squares count as one more mix.
KERNEL(mix_streams, MAX_HC_MULT <= 4 ? 512 : 256, IN_PLACE(WriteStreams) post, u32 rows,
       const float* projection, u32 mixes, float* sums) {
  Quad* tile = reinterpret_cast<Quad*>(dynamic_shared());
  const Streams& streams = post.streams;
  const u32 count = streams.count;
  const u32 first_row = blockIdx.x * TOKENS;
  const u32 tokens = smaller(rows - first_row, TOKENS);
  EACH_ITEM(item, tokens * SLICE / 8) {
    const u32 token = item / (SLICE / 8);
    const u32 channel = item % (SLICE / 8) * 8;
    const u32 first = blockIdx.y * SLICE + channel;
    const auto keep = [&](u32 stream, const Eight& eight) {
      Span(reinterpret_cast<float*>(tile))
          .from((token * count + stream) * SLICE)
          .store(channel, SLICE, eight);
    };
    if (post.weights) {
      post.write(first_row + token, first, keep);
      continue;
    }
    for (u32 stream = 0; stream < count; ++stream) {
      keep(stream, streams.of(first_row + token, stream).load(first, streams.width));
    }
  }
  __syncthreads();

  const u32 first = blockIdx.y * SLICE + 4 * lane();
  for (u32 mix = warp(); mix <= mixes; mix += blockDim.x / 32) {
    float weights[MAX_HC_MULT][4];
    EACH_OF(at, 4 * MAX_HC_MULT) {
      const bool exists = mix < mixes && at / 4 < count && first + at % 4 < streams.width;
      const u64 place = (u64(mix) * count + at / 4) * streams.width + first + at % 4;
      weights[at / 4][at % 4] = exists ? projection[place] : 0.0F;
    }
    for (u32 token = 0; token < tokens; ++token) {
      float sum = 0.0F;
      EACH_OF(stream, MAX_HC_MULT) {
        if (stream >= count) break;
        const Quad own = tile[(token * count + stream) * 32 + lane()];
        EACH_OF(at, 4) {
          const float value = __uint_as_float(own[at]);
          sum = fmaf(value, mix < mixes ? weights[stream][at] : value, sum);
        }
      }
      sum = over_lanes(sum, Sum{});
      const u64 line = u64(first_row + token) * (mixes + 1) + mix;
      if (lane() == 0) sums[line * gridDim.y + blockIdx.y] = sum;
    }
  }
}
