// Attention of 16 heads over the rows that one token sees: its sliding window, then its entries.
// The host defines KEY_WIDTH and VALUE_WIDTH.
//
// Each 64 rows give a partial softmax (a part), and the parts are merged in order. A block either
// walks all of a token's parts, or computes one and leaves the merging to a second kernel
// (split-KV). Both give the same bits.
#include "rows.cuh"

constexpr u32 HEADS = 16;
constexpr u32 ROWS = 64;
constexpr u32 WARPS = 8;
constexpr u32 PADDED = ceil_div(KEY_WIDTH, 16) * 16;
// Eight channels of padding avoid bank conflicts in shared memory.
constexpr u32 STRIDE = PADDED + 8;
// Each warp mixes this many tiles of 16 channels.
constexpr u32 TILES = ceil_div(VALUE_WIDTH, 16 * WARPS);
// One head's part is its mixed values, its largest score and its sum of weights.
constexpr u32 PART = VALUE_WIDTH + 2;

struct KvSource {
  Paged keys;
  // Null for MLA, whose values are the first channels of the keys.
  Paged values;
  TopkIndices topk;
  Slotted window;
  // This step's rows of the window, which have not been stored in it yet.
  const u8* new_rows;
  // Each head's attention sink, or null.
  const float* sinks;
  u32 window_tokens;
  u32 heads;
  // How many query heads share a KV head.
  u32 group;
  float scale;
  // If not 0, each sequence has so many rows, which see each other and the whole window before.
  u32 block_tokens;
  u32 unused;
};

// The rows that the token at `blockIdx.x` attends to.
struct Visible {
  Token token;
  const u32* pages;
  const u32* chosen;
  // How many of the step's later rows it sees.
  u32 ahead;
  u32 in_window;
  u32 count;
  bool has_nan;

  DEVICE Visible(const Step& step, const KvSource& source)
      : token(step.tokens[blockIdx.x]),
        pages(step.pages + token.first_page),
        chosen(source.topk.lists && !token.is_idle() ? source.topk.of(blockIdx.x) : nullptr),
        ahead(source.block_tokens > 0 ? token.end_row - 1 - blockIdx.x : 0),
        in_window(smaller(token.position + ahead + 1, source.window_tokens + source.block_tokens)),
        count(in_window),
        has_nan(chosen && chosen[0] == HAS_NAN) {
    if (chosen) {
      count += has_nan ? 0 : chosen[0];
    } else if (source.keys.start) {
      count += (token.position + 1) / source.keys.tokens_per_entry;
    }
  }

  DEVICE const u8* locate(const KvSource& source, const Paged& pool, u32 head, u32 at) const {
    if (at >= count) return nullptr;
    if (at >= in_window) {
      return pool.locate(pages, head, chosen ? chosen[1 + at - in_window] : at - in_window);
    }
    const u32 age = in_window - 1 - at;
    if (age <= blockIdx.x + ahead - token.first_row) {
      return source.new_rows + u64(blockIdx.x + ahead - age) * pool.row.bytes;
    }
    const u64 place = (token.position + ahead - age) % source.window_tokens;
    return source.window.locate(token.slot) + place * pool.row.bytes;
  }
};

// One head's running softmax.
struct Softmax {
  float max_score = LOWEST;
  float total = 0.0F;
  float rescale = 0.0F;
  float weight = 0.0F;

  DEVICE void start(const float* sinks, u32 head) {
    if (sinks) *this = {sinks[head], 1.0F};
  }

  DEVICE void admit(float part_max, float part_total) {
    const float new_max = larger(max_score, part_max);
    rescale = expf(max_score - new_max);
    weight = expf(part_max - new_max);
    max_score = new_max;
    total = mix(total, part_total);
  }

  DEVICE float mix(float so_far, float part) const { return fmaf(so_far, rescale, part * weight); }
};

struct Shared {
  u16 queries[HEADS][STRIDE];
  u16 rows[ROWS][STRIDE];
  u16 weights[HEADS][ROWS + 8];
  float max_scores[WARPS][HEADS];
  float totals[WARPS][HEADS];
  const u8* places[ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host asks for this much");

// Begins and ends with a barrier. Rows that do not exist are zeros.
DEVICE void load_rows(Shared& shared, const Visible& visible, const KvSource& source,
                      const Paged& pool, u32 head, u32 part) {
  if (threadIdx.x < ROWS) {
    shared.places[threadIdx.x] = visible.locate(source, pool, head, part * ROWS + threadIdx.x);
  }
  __syncthreads();
  EACH_ITEM(item, ROWS * PADDED / 8) {
    const u32 first = item % (PADDED / 8) * 8;
    const u8* row = shared.places[item / (PADDED / 8)];
    Quad* to = reinterpret_cast<Quad*>(&shared.rows[item / (PADDED / 8)][first]);
    if (row && is_ready(pool.row, row, first)) {
      copy_async(to, row + 2 * first);
    } else {
      *to = row ? decode_eight(pool.row, row, first) : Quad{};
    }
  }
  await_copies();
  __syncthreads();
}

// Computes the softmax weights, with a warp for each eight of the `count` rows. `max_scores` gets
// the largest score of each of this lane's two heads.
DEVICE void weigh(Shared& shared, u32 count, float scale, float (&max_scores)[2]) {
  const u32 g = lane() / 4;
  const u32 row = 8 * warp() + 2 * (lane() % 4);
  float scores[4] = {};
  for (u32 first = 0; first < (8 * warp() < count ? PADDED : 0); first += 16) {
    const u32* key = reinterpret_cast<const u32*>(&shared.rows[8 * warp() + g][first]) + lane() % 4;
    const Quad queries = load_squares(&shared.queries[lane() % 16][first + lane() / 16 * 8]);
    mma_bf16(scores, queries, key[0], key[4]);
  }
#pragma unroll
  for (u32 at = 0; at < 4; ++at) scores[at] = row + at % 2 < count ? scores[at] * scale : LOWEST;
#pragma unroll
  for (u32 low = 0; low < 2; ++low) {
    const float own = larger(larger(LOWEST, scores[2 * low]), scores[2 * low + 1]);
    const float max_score = over_lanes<4>(own, Max{});
    if (lane() % 4 == 0) shared.max_scores[warp()][g + 8 * low] = max_score;
  }
  __syncthreads();
#pragma unroll
  for (u32 low = 0; low < 2; ++low) {
    max_scores[low] = LOWEST;
    for (const auto& of_warp : shared.max_scores)
      max_scores[low] = larger(max_scores[low], of_warp[g + 8 * low]);
    const u32 pair = bf16_pair(expf(scores[2 * low] - max_scores[low]),
                               expf(scores[2 * low + 1] - max_scores[low]));
    *reinterpret_cast<u32*>(&shared.weights[g + 8 * low][row]) = pair;
    const float total = over_lanes<4>(low_bf16(pair) + high_bf16(pair), Sum{});
    if (lane() % 4 == 0) shared.totals[warp()][g + 8 * low] = total;
  }
}

// Tokens lie along x, and tiles of heads along y. If there are `parts`, those lie along z.
KERNEL(attend, 256, Step step, KvSource source, const float* queries, float* parts, float* out) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const Visible visible(step, source);
  const u32 end = smaller(ceil_div(visible.count, ROWS), parts ? blockIdx.z + 1 : NOWHERE);
  if (visible.token.is_idle() || (parts && blockIdx.z >= end)) return;
  const u32 cached_head = blockIdx.y / ceil_div(source.group, HEADS);
  const u32 skipped = blockIdx.y % ceil_div(source.group, HEADS) * HEADS;
  const u32 first_head = cached_head * source.group + skipped;
  const u32 heads = smaller(source.group - skipped, HEADS);
  const u64 first_query = u64(blockIdx.x) * source.heads + first_head;
  stage_heads(queries + first_query * KEY_WIDTH, heads, KEY_WIDTH, HEADS, PADDED, STRIDE,
              shared.queries[0]);

  // Value `at` of a tile's eight is of this lane's head `at / 2 % 2`, and of this channel.
  const auto channel_of = [](u32 tile, u32 at) {
    return 16 * (tile * WARPS + warp()) + at / 4 * 8 + 2 * (lane() % 4) + at % 2;
  };
  const u32 own_heads[2] = {lane() / 4, lane() / 4 + 8};
  const auto part_of = [&](u32 low) {
    return parts + ((first_query + own_heads[low]) * gridDim.z + blockIdx.z) * PART;
  };
  Softmax softmax[2];
  float mixed[TILES][8] = {};
#pragma unroll
  for (u32 low = 0; low < 2; ++low) {
    if (own_heads[low] < heads) softmax[low].start(source.sinks, first_head + own_heads[low]);
  }

  for (u32 part = blockIdx.z; part < end; ++part) {
    const u32 count = smaller(visible.count - part * ROWS, ROWS);
    float max_scores[2];
    load_rows(shared, visible, source, source.keys, cached_head, part);
    weigh(shared, count, source.scale, max_scores);
    if (source.values.start) load_rows(shared, visible, source, source.values, cached_head, part);
    __syncthreads();
#pragma unroll
    for (u32 low = 0; low < 2; ++low) {
      float total = 0.0F;
      for (const auto& of_warp : shared.totals) total += of_warp[own_heads[low]];
      softmax[low].admit(max_scores[low], total);
      if (parts && own_heads[low] < heads && warp() == 0 && lane() % 4 == 0) {
        part_of(low)[VALUE_WIDTH] = max_scores[low];
        part_of(low)[VALUE_WIDTH + 1] = total;
      }
    }

    float sums[TILES][2][4] = {};
    for (u32 first = 0; first < (16 * warp() < VALUE_WIDTH ? count : 0); first += 16) {
      const Quad weights = load_squares(&shared.weights[lane() % 16][first + lane() / 16 * 8]);
#pragma unroll
      for (u32 tile = 0; tile < TILES; ++tile) {
        const u32 channel = 16 * (tile * WARPS + warp());
        if (channel >= VALUE_WIDTH) break;
        const Quad values =
            load_squares_transposed(&shared.rows[first + lane() % 16][channel + lane() / 16 * 8]);
        mma_bf16(sums[tile][0], weights, values[0], values[1]);
        mma_bf16(sums[tile][1], weights, values[2], values[3]);
      }
    }
#pragma unroll
    for (u32 item = 0; item < TILES * 8; ++item) {
      const u32 tile = item / 8;
      const u32 at = item % 8;
      const float sum = sums[tile][at / 4][at % 4];
      mixed[tile][at] = softmax[at / 2 % 2].mix(mixed[tile][at], sum);
      if (parts && own_heads[at / 2 % 2] < heads && channel_of(tile, at) < VALUE_WIDTH) {
        part_of(at / 2 % 2)[channel_of(tile, at)] = sum;
      }
    }
  }

#pragma unroll
  for (u32 item = 0; item < TILES * 8; ++item) {
    const u32 low = item / 2 % 2;
    const u32 channel = channel_of(item / 8, item % 8);
    if (parts || own_heads[low] >= heads || channel >= VALUE_WIDTH) continue;
    out[(first_query + own_heads[low]) * VALUE_WIDTH + channel] =
        visible.has_nan ? not_a_number() : mixed[item / 8][item % 8] / softmax[low].total;
  }
}

// Tokens lie along x, and heads along y. Each head has space for `max_parts`.
KERNEL(merge_parts, 256, Step step, KvSource source, const float* parts, u32 max_parts,
       float* out) {
  const Visible visible(step, source);
  if (visible.token.is_idle()) return;
  const u64 query = u64(blockIdx.x) * source.heads + blockIdx.y;
  EACH_ITEM(channel, VALUE_WIDTH) {
    Softmax softmax;
    softmax.start(source.sinks, blockIdx.y);
    float mixed = 0.0F;
    for (u32 part = 0; part < ceil_div(visible.count, ROWS); ++part) {
      const float* own = parts + (query * max_parts + part) * PART;
      softmax.admit(own[VALUE_WIDTH], own[VALUE_WIDTH + 1]);
      mixed = softmax.mix(mixed, own[channel]);
    }
    out[query * VALUE_WIDTH + channel] = visible.has_nan ? not_a_number() : mixed / softmax.total;
  }
}
