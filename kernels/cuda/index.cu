// The indexer: scores a sequence's entries and keeps the top-k. The host defines KEY_WIDTH and
// CACHE_DTYPE.
//
// A block has the queries of a few tokens in shared memory, and a range of entries. Each warp holds
// the keys of 16 entries in registers, multiplies them by all those queries, and loads the next 16
// meanwhile. The product is in f16, which holds normalised keys exactly, and rounds the queries
// eight times as finely as bf16 would. So fewer choices flip.
#include "cached_rows.cuh"
#include "topk.cuh"

constexpr u32 PADDED = ceil_div(KEY_WIDTH, 32) * 32;
// The padding avoids bank conflicts.
constexpr u32 STRIDE = PADDED + 32;

DEVICE u32 visible_to(const Token& token, u32 tokens_per_entry) {
  return token.is_idle() ? 0 : (token.position + 1) / tokens_per_entry;
}

struct Indexing {
  Rows queries;
  Rotation rotation;
  const float* weights;
  Paged keys;
  // Each token from `first_row` on has `stride` of them.
  float* scores;
  u32 stride;
  u32 heads;
  // A token that sees no more entries than this needs no scores.
  u32 wanted;
  u32 first_row;
  u32 end_row;
  // What one block takes.
  u32 tokens;
  u32 entries;

  DEVICE u32 padded_heads() const { return ceil_div(heads, 8) * 8; }
  DEVICE u16* staged_queries() const { return reinterpret_cast<u16*>(dynamic_shared()); }
  DEVICE float* staged_weights() const {
    return reinterpret_cast<float*>(staged_queries() + tokens * padded_heads() * STRIDE);
  }
};

DEVICE void stage_queries(const Indexing& job, u32 first_row, u32 tokens) {
  const u32 padded_heads = job.padded_heads();
  EACH_ITEM(item, tokens * padded_heads * PADDED / 2) {
    const u32 line = item / (PADDED / 2);
    const u32 channel = item % (PADDED / 2) * 2;
    const u32 row = first_row + line / padded_heads;
    const u32 head = line % padded_heads;
    const Span query = Span(job.queries, row).from(head * KEY_WIDTH);
    const Pair pair = head < job.heads ? query.pair<KEY_WIDTH>(channel) : Pair{};
    const Pair turned = job.rotation.turn(pair, row, channel);
    *reinterpret_cast<u32*>(job.staged_queries() + line * STRIDE + channel) =
        f16_pair(turned.low, turned.high);
    if (channel > 0) continue;
    job.staged_weights()[line] = head < job.heads ? job.weights[u64(row) * job.heads + head] : 0.0F;
  }
}

// Lane `4 * g + t` has of entries `g` and `g + 8` the same channels as it takes of a query, so
// their order does not matter.
struct Keys {
  Quad eights[2][PADDED / 32];

  DEVICE Keys(const Paged& pool, const u32* pages, u32 first, u32 end) {
    const RowFormat format = {Dtype(CACHE_DTYPE), KEY_WIDTH, pool.row.bf16_tail, pool.row.bytes};
    EACH_OF(low, 2) {
      const u8* key = pool.locate(pages, 0, smaller(first + lane() / 4 + 8 * low, end - 1));
      EACH_OF(at, PADDED / 32)
      eights[low][at] = decode_eight(format, key, 32 * at + lane() % 4 * 8);
    }
  }

  DEVICE Keys as_f16() const {
    Keys narrowed = *this;
    EACH_OF(at, PADDED / 4) {
      u32& pair = narrowed.eights[at / 4 % 2][at / 8][at % 4];
      pair = f16_pair(low_bf16(pair), high_bf16(pair));
    }
    return narrowed;
  }

  // Gives the scores of this lane's two entries.
  DEVICE Pair score(const u16* queries, const float* weights, u32 heads) const {
    float sums[2] = {};
#pragma unroll 4
    for (u32 head = 0; head < heads; head += 8) {
      const Quad* own = reinterpret_cast<const Quad*>(queries + (head + lane() / 4) * STRIDE);
      float dots[4] = {};
      EACH_OF(at, PADDED / 32) {
        const Quad query = own[4 * at + lane() % 4];
        const Quad& upper = eights[0][at];
        const Quad& lower = eights[1][at];
        mma_f16(dots, {{upper[0], lower[0], upper[1], lower[1]}}, query[0], query[1]);
        mma_f16(dots, {{upper[2], lower[2], upper[3], lower[3]}}, query[2], query[3]);
      }
      EACH_OF(at, 4) {
        // `larger` keeps a NaN only in its first argument.
        const float weight = weights[head + 2 * (lane() % 4) + at % 2];
        sums[at / 2] = fmaf(weight, larger(dots[at], 0.0F), sums[at / 2]);
      }
    }
    return {over_lanes<4>(sums[0], Sum{}), over_lanes<4>(sums[1], Sum{})};
  }
};

// For f32 keys, which rounds nothing.
DEVICE float score_in_f32(const Indexing& job, u32 row, const u8* key) {
  const Span channels(reinterpret_cast<const float*>(key));
  float sum = 0.0F;
  for (u32 head = 0; head < job.heads; ++head) {
    const Span query = Span(job.queries, row).from(head * KEY_WIDTH);
    float dot = 0.0F;
    for (u32 channel = 0; channel < KEY_WIDTH; channel += 2) {
      const Pair own = job.rotation.turn(query.pair<KEY_WIDTH>(channel), row, channel);
      const Pair other = channels.pair<KEY_WIDTH>(channel);
      dot = fmaf(own.low, other.low, fmaf(own.high, other.high, dot));
    }
    sum = fmaf(job.weights[u64(row) * job.heads + head], larger(dot, 0.0F), sum);
  }
  return sum;
}

// The tokens are of one sequence. A token may get scores beyond those that it sees.
DEVICE void score_tokens(const Step& step, const Indexing& job, u32 first_row, u32 tokens) {
  const Token last = step.tokens[first_row + tokens - 1];
  const u32 visible = visible_to(last, job.keys.tokens_per_entry);
  const u32 start = blockIdx.y * job.entries;
  if (visible <= job.wanted || start >= visible) return;
  const u32 end = smaller(visible, start + job.entries);
  const u32* pages = step.pages + last.first_page;
  if constexpr (CACHE_DTYPE == CACHE_F32) {
    EACH_ITEM(item, tokens * (end - start)) {
      const u32 row = first_row + item % tokens;
      const u32 entry = start + item / tokens;
      job.scores[u64(row - job.first_row) * job.stride + entry] =
          score_in_f32(job, row, job.keys.locate(pages, 0, entry));
    }
    return;
  }
  Keys next(job.keys, pages, start + 16 * warp(), end);
  stage_queries(job, first_row, tokens);
  __syncthreads();
  for (u32 first = start + 16 * warp(); first < end; first += blockDim.x / 2) {
    const Keys keys = next.as_f16();
    next = Keys(job.keys, pages, first + blockDim.x / 2, end);
    for (u32 token = 0; token < tokens; ++token) {
      const u32 line = token * job.padded_heads();
      const Pair found =
          keys.score(job.staged_queries() + line * STRIDE, job.staged_weights() + line, job.heads);
      float* scores = job.scores + u64(first_row + token - job.first_row) * job.stride;
      const u32 entry = first + lane() / 4 + 8 * (lane() % 4);
      if (lane() % 4 < 2 && entry < end) scores[entry] = lane() % 4 == 0 ? found.low : found.high;
    }
  }
}

// Tokens lie along x, and ranges of entries along y.
KERNEL(score_entries, 256, Step step, IN_PLACE(Indexing) job) {
  const u32 first_row = job.first_row + blockIdx.x * job.tokens;
  each_sequence(step, first_row, smaller(job.end_row, first_row + job.tokens),
                [&](u32 row, u32 tokens) { score_tokens(step, job, row, tokens); });
}

// Lists the `wanted` best of `count` items in ascending order, or all if there are no more.
template <class Score>
DEVICE void pick(u32 count, Score score, u32 wanted, u32* list) {
  if (count <= wanted) {
    EACH_ITEM(item, count) list[1 + item] = item;
    if (threadIdx.x == 0) list[0] = count;
    return;
  }
  const auto sort_key = [&](u32 item) { return sort_key_of(score(item), item); };
  const u64 last = kth_sort_key(count, sort_key, wanted);

  // Each thread takes a contiguous range, so that the indices come out in ascending order.
  const u32 start = smaller(count, threadIdx.x * ceil_div(count, blockDim.x));
  const u32 end = smaller(count, start + ceil_div(count, blockDim.x));
  u32 chosen = 0;
  u32 nans = 0;
  for (u32 item = start; item < end; ++item) {
    chosen += sort_key(item) >= last;
    nans += is_nan(score(item));
  }
  u32 total = 0;
  u32* to = list + 1 + take_places(chosen, total);
  for (u32 item = start; item < end; ++item) {
    if (sort_key(item) >= last) *to++ = item;
  }
  nans = over_block(nans, Sum{});
  if (threadIdx.x == 0) list[0] = nans > 0 ? HAS_NAN : total;
}

// Candidate blocks of consecutive entries. Their lists are null if there are none.
struct Blocks {
  TopkIndices lists;
  u32 entries;
  u32 are_given;

  // A block has the score of its best entry, but the newest always stays.
  DEVICE void propose(u32 token, const float* scores, u32 visible) const {
    const u32 count = ceil_div(visible, entries);
    const auto score = [&](u32 block) {
      if (block + 1 == count) return __uint_as_float(INFINITE_BITS);
      float best = -__uint_as_float(INFINITE_BITS);
      for (u32 at = 0; at < entries; ++at) best = larger(best, scores[block * entries + at]);
      return best;
    };
    pick(count, score, u32(lists.width), lists.of(token));
  }

  // Gives the entries of all other blocks the lowest score. The newest block is always listed.
  DEVICE void confine(u32 token, float* scores, u32 visible) const {
    const u32* list = lists.of(token);
    EACH_ITEM(block, (visible - 1) / entries) {
      u32 low = 1;
      for (u32 high = list[0]; low < high;) {
        const u32 middle = (low + high) / 2;
        if (list[middle] < block) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      if (list[low] == block) continue;
      for (u32 at = 0; at < entries; ++at) {
        scores[block * entries + at] = -__uint_as_float(INFINITE_BITS);
      }
    }
    __syncthreads();
  }
};

// Tokens lie along x from `first_token`, and each has `stride` scores.
KERNEL(pick_entries, 512, Step step, u32 first_token, u32 tokens_per_entry, float* scores,
       u32 stride, Blocks blocks, TopkIndices out) {
  const u32 token = first_token + blockIdx.x;
  const u32 visible = visible_to(step.tokens[token], tokens_per_entry);
  scores += u64(blockIdx.x) * stride;
  if (blocks.lists.lists && blocks.are_given == 0) blocks.propose(token, scores, visible);
  if (blocks.are_given != 0 && visible > out.width) blocks.confine(token, scores, visible);
  pick(
      visible, [&](u32 entry) { return scores[entry]; }, u32(out.width), out.of(token));
}
