// The indexer: scores a sequence's entries and keeps the top-k. The host defines KEY_WIDTH.
//
// Tokens lie along x from `first_token`, and each has `stride` scores of scratch.
#include "rows.cuh"
#include "topk.cuh"

constexpr u32 PADDED = ceil_div(KEY_WIDTH, 32) * 32;
constexpr u32 STRIDE = PADDED + 32;

DEVICE u32 visible_to(const Token& token, u32 tokens_per_entry) {
  return token.is_idle() ? 0 : (token.position + 1) / tokens_per_entry;
}

// Ranges of `share` entries lie along y. Shared memory has a query and a weight for each head.
KERNEL(score_entries, 256, Step step, u32 first_token, const float* queries, const float* weights,
       u32 heads, Paged keys, u32 wanted, u32 share, float* scores, u32 stride) {
  const u64 row = first_token + blockIdx.x;
  const Token token = step.tokens[row];
  const u32 visible = visible_to(token, keys.tokens_per_entry);
  if (visible <= wanted || blockIdx.y * share >= visible) return;

  const u32 padded_heads = ceil_div(heads, 8) * 8;
  u16* staged = reinterpret_cast<u16*>(dynamic_shared());
  float* factors = reinterpret_cast<float*>(staged + padded_heads * STRIDE);
  stage_heads(queries + row * heads * KEY_WIDTH, heads, KEY_WIDTH, padded_heads, PADDED, STRIDE,
              staged);
  EACH_ITEM(head, padded_heads) factors[head] = head < heads ? weights[row * heads + head] : 0.0F;
  __syncthreads();

  const u32 g = lane() / 4;
  const u32 t = lane() % 4;
  const u32 end = smaller(visible, (blockIdx.y + 1) * share);
  for (u32 first = blockIdx.y * share + 16 * warp(); first < end; first += blockDim.x / 2) {
    // A lane has the same eight channels of keys and of queries, so their order does not matter.
    Quad own[2][PADDED / 32];
#pragma unroll
    for (u32 low = 0; low < 2; ++low) {
      const u32 entry = smaller(first + g + 8 * low, end - 1);
      const u8* key = keys.locate(step.pages + token.first_page, 0, entry);
#pragma unroll
      for (u32 at = 0; at < PADDED / 32; ++at) {
        own[low][at] = decode_eight(keys.row, key, 32 * at + 8 * t);
      }
    }
    float sums[2] = {};
    for (u32 head = 0; head < heads; head += 8) {
      float dots[4] = {};
#pragma unroll
      for (u32 at = 0; at < PADDED / 32; ++at) {
        const Quad query = reinterpret_cast<const Quad*>(staged + (head + g) * STRIDE)[4 * at + t];
        const Quad& upper = own[0][at];
        const Quad& lower = own[1][at];
        mma_bf16(dots, {{upper[0], lower[0], upper[1], lower[1]}}, query[0], query[1]);
        mma_bf16(dots, {{upper[2], lower[2], upper[3], lower[3]}}, query[2], query[3]);
      }
#pragma unroll
      for (u32 at = 0; at < 4; ++at) {
        // `larger` keeps a NaN only in its first argument.
        sums[at / 2] = fmaf(factors[head + 2 * t + at % 2], larger(dots[at], 0.0F), sums[at / 2]);
      }
    }
#pragma unroll
    for (u32 low = 0; low < 2; ++low) {
      const float score = over_lanes<4>(sums[low], Sum{});
      const u32 entry = first + g + 8 * low;
      if (t == 0 && entry < end) scores[u64(blockIdx.x) * stride + entry] = score;
    }
  }
}

KERNEL(pick_entries, 512, Step step, u32 first_token, u32 tokens_per_entry, const float* scores,
       u32 stride, TopkIndices out) {
  const u32 visible = visible_to(step.tokens[first_token + blockIdx.x], tokens_per_entry);
  u32* list = out.of(first_token + blockIdx.x);
  if (visible <= out.width) {
    EACH_ITEM(entry, visible) list[1 + entry] = entry;
    if (threadIdx.x == 0) list[0] = visible;
    return;
  }
  scores += u64(blockIdx.x) * stride;
  const auto sort_key = [&](u32 entry) { return sort_key_of(scores[entry], entry); };
  const u64 last = kth_sort_key(visible, sort_key, u32(out.width));

  // Each thread takes a contiguous range, so that the indices come out in ascending order.
  const u32 start = smaller(visible, threadIdx.x * ceil_div(visible, blockDim.x));
  const u32 end = smaller(visible, start + ceil_div(visible, blockDim.x));
  u32 chosen = 0;
  u32 nans = 0;
  for (u32 entry = start; entry < end; ++entry) {
    chosen += sort_key(entry) >= last;
    nans += is_nan(scores[entry]);
  }
  u32 total = 0;
  u32* to = list + 1 + take_places(chosen, total);
  for (u32 entry = start; entry < end; ++entry) {
    if (sort_key(entry) >= last) *to++ = entry;
  }
  nans = over_block(nans, Sum{});
  if (threadIdx.x == 0) list[0] = nans > 0 ? HAS_NAN : total;
}
