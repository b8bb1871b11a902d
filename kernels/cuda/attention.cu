// Attention. The host defines KEY_WIDTH, VALUE_WIDTH, CACHE_DTYPE, POOLS (2 if the values have a
// pool of their own), SHARES, ROWS, STAGES, PART_ROWS, MOST_WARPS and SHARED_BYTES.
//
// A line is one head of one token. A block has some lines that see the same cached rows, and takes
// one part of those rows. They go by in tiles of ROWS, which are copied to shared memory ahead.
//
//                    | share 0 | share 1 | ...    of the channels
//   lines  0 to 15   | warp 0  | warp 1  |
//   lines 16 to 31   | warp SHARES ...
//
// A warp keeps its share of the queries and of the results in registers. The warps of the same
// lines add up their scores through shared memory. Lane `4 * g + t` has lines `g` and `g + 8`.
//
// Each part gives a softmax of its own, and the last block to arrive merges them in order. Tiles
// and parts count from a token's first visible row, so its bits do not depend on its block.
#include "visible.cuh"

// A share has so many steps of 16 channels.
constexpr u32 KEY_STEPS = ceil_div(KEY_WIDTH, 16 * SHARES);
constexpr u32 VALUE_STEPS = ceil_div(VALUE_WIDTH, 16 * SHARES);
// So many steps of the queries stay in registers, and the others in shared memory. Heads of
// eight steps keep fewer, since they also rotate.
constexpr u32 HELD_STEPS = SHARES == 1 || KEY_STEPS < 8 ? KEY_STEPS : KEY_STEPS == 8 ? 5 : 7;
constexpr u32 PADDED = 16 * SHARES * KEY_STEPS;
constexpr u32 PAIRS = ceil_div(VALUE_WIDTH, 2);
// Scores are kept as powers of two.
constexpr float LOG2_E = 1.44269504F;

// What a line's scores are multiplied by, and how many rows of the part it sees.
struct alignas(8) Scoring {
  float factor;
  int count;
};

// The tokens of a block, which are of one sequence.
struct alignas(16) Tokens {
  u32 first_row;
  u32 tokens;
  // How many rows the last one sees.
  u32 count;
  u32 has_nan;
};

// A block's shared memory. Seldom-read values are here too, since the widest heads leave no
// register to spare.
struct Shared {
  // Eight channels of padding avoid bank conflicts.
  u16 tiles[STAGES][POOLS][ROWS][PADDED + 8];
  // Two for scores on their way to the other shares, and then the steps of the queries.
  Quad own[SHARES > 1 ? MOST_WARPS : 1][2 + KEY_STEPS - HELD_STEPS][32];
  const u8* places[POOLS][PART_ROWS];
  Scoring scorings[16 * MOST_WARPS / SHARES];
  Tokens tokens;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host asks for this much");

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(dynamic_shared()); }

struct Line {
  u32 row;
  u32 head;
  // How many rows it sees.
  u32 count;
  bool exists;
};

DEVICE u32 own_line(u32 low) { return warp() / SHARES * 16 + lane() / 4 + 8 * low; }

// The lines of a block.
struct Lines : Tokens {
  const Attention& job;

  DEVICE explicit Lines(const Attention& job) : Tokens(shared().tokens), job(job) {}

  DEVICE u32 size() const { return tokens * job.block_heads; }

  DEVICE Line operator[](u32 at) const {
    const u32 token = at / job.block_heads;
    const u32 in_group =
        blockIdx.y % job.blocks_per_group() * job.block_heads + at % job.block_heads;
    return {first_row + token, job.cached_head() * job.group + in_group,
            count - (tokens - 1 - token), token < tokens && in_group < job.group};
  }

  DEVICE Line own(u32 low) const { return (*this)[own_line(low)]; }

  // A line's part is its largest score with its sum of weights, and then its mixed values.
  DEVICE Pair* part(const Line& line, u32 nth) const {
    const u64 number = u64(line.row - job.first_row) * job.heads + line.head;
    return job.parts + (number * gridDim.z + nth) * (1 + PAIRS);
  }
};

// Results and MLA's queries are rounded rows, and GQA's queries are not.
template <bool IS_ROUNDED>
DEVICE Span head_of(const Rows& rows, const Line& line, u32 width) {
  return Span({rows.start, rows.stride, IS_ROUNDED}, line.row).from(line.head * width);
}

// Only keys that are also the values come with a rotation.
DEVICE Pair turn(const Attention& job, Pair pair, u32 row, u32 channel, float direction) {
  if (POOLS > 1 || KEY_WIDTH != VALUE_WIDTH) return pair;
  return job.rotation.turn(pair, row, channel, direction);
}

// Starts the copy of a tile. Rows that do not exist are zeros.
DEVICE void fetch_tile(const Attention& job, u32 tile) {
  const RowFormat format = {Dtype(CACHE_DTYPE), KEY_WIDTH, job.keys.row.bf16_tail, 0};
#pragma unroll 1
  EACH_ITEM(item, POOLS * ROWS * PADDED / 8) {
    const u32 first = item % (PADDED / 8) * 8;
    const u32 nth = item / (PADDED / 8) % ROWS;
    const u32 pool = item / (PADDED / 8) / ROWS;
    const u8* row = shared().places[pool][tile * ROWS + nth];
    Quad* to = reinterpret_cast<Quad*>(&shared().tiles[tile % STAGES][pool][nth][first]);
    if (row && is_ready(format, row, first)) {
      copy_async(to, row + 2 * first);
    } else if (!row || first >= KEY_WIDTH) {
      *to = {};
    } else if (is_packed(format, first)) {
      *to = unpack_eight(format, row, first);
    } else {
#pragma unroll 1
      for (u32 at = 0; at < 4; ++at) (*to)[at] = decode_pair(format, row, first + 2 * at);
    }
  }
}

// Gives each warp the sums over all shares. The whole block must call it, with a barrier between
// two calls.
template <u32 COUNT>
DEVICE void add_shares(float (&values)[COUNT][4]) {
  if constexpr (SHARES > 1) {
    EACH_OF(nth, COUNT) {
      Quad own;
      EACH_OF(at, 4) own[at] = __float_as_uint(values[nth][at]);
      shared().own[warp()][nth][lane()] = own;
    }
    __syncthreads();
    EACH_OF(nth, COUNT) {
      EACH_OF(share, SHARES) {
        const Quad other = shared().own[warp() / SHARES * SHARES + share][nth][lane()];
        EACH_OF(at, 4) {
          values[nth][at] = (share > 0 ? values[nth][at] : 0.0F) + __uint_as_float(other[at]);
        }
      }
    }
  }
}

// One warp's share of the queries of its lines.
struct Queries {
  Quad held[HELD_STEPS];

  DEVICE Quad& operator[](u32 step) {
    return step < HELD_STEPS ? held[step] : shared().own[warp()][2 + step - HELD_STEPS][lane()];
  }

  // It also leaves each line's `Scoring`.
  DEVICE explicit Queries(const Lines& lines) {
    const Attention& job = lines.job;
    float squares[1][4] = {};
    EACH_OF(low, 2) {
      const Line line = lines.own(low).exists ? lines.own(low) : lines[0];
      const Span query = head_of<POOLS == 1>(job.queries, line, KEY_WIDTH);
      EACH_OF(at, 2 * KEY_STEPS) {
        const u32 channel = warp() % SHARES * 16 * KEY_STEPS + 8 * at + 2 * (lane() % 4);
        const Pair pair = query.pair<KEY_WIDTH>(channel);
        squares[0][low] = fmaf(pair.low, pair.low, fmaf(pair.high, pair.high, squares[0][low]));
        (*this)[at / 2][at % 2 * 2 + low] = turn(job, pair, line.row, channel, 1.0F).as_bf16();
      }
      squares[0][low] = over_lanes<4>(squares[0][low], Sum{});
    }
    add_shares(squares);
    EACH_OF(low, 2) {
      const float size = sqrtf(squares[0][low] / KEY_WIDTH + job.query_eps);
      const float factor = (job.query_eps < 0.0F ? job.scale : job.scale / size) * LOG2_E;
      if (warp() % SHARES > 0 || lane() % 4 > 0) continue;
      shared().scorings[own_line(low)] = {factor,
                                          int(lines.own(low).count - blockIdx.z * PART_ROWS)};
    }
  }

  // Each four `scores` are of eight rows.
  DEVICE void score(u32 tile, float (&scores)[ROWS / 8][4]) {
    const u16* own = &shared().tiles[tile % STAGES][0][lane() % 8 + lane() / 16 * 8]
                                    [warp() % SHARES * 16 * KEY_STEPS + lane() / 8 % 2 * 8];
    EACH_OF(step, KEY_STEPS) {
      const Quad query = (*this)[step];
      EACH_OF(nth, ROWS / 16) {
        const Quad keys = load_squares(own + 16 * nth * (PADDED + 8) + 16 * step);
        mma_bf16(scores[2 * nth], query, keys[0], keys[1]);
        mma_bf16(scores[2 * nth + 1], query, keys[2], keys[3]);
      }
    }
  }
};

// One warp's running softmax of one part.
struct Mixing {
  float max_scores[2] = {LOWEST, LOWEST};
  // This lane's share of each line's sum of weights.
  float totals[2] = {};
  // Each four are of eight channels.
  float mixed[2 * VALUE_STEPS][4] = {};

  // Turns one line's scores of a tile into weights.
  DEVICE void weigh(u32 tile, u32 low, const float (&scores)[ROWS / 8][4],
                    Quad (&weights)[ROWS / 16]) {
    const Scoring scoring = shared().scorings[own_line(low)];
    const int count = scoring.count - int(tile * ROWS);
    const auto is_seen = [&](u32 at) { return int(at / 2 * 8 + lane() % 4 * 2 + at % 2) < count; };
    const auto score = [&](u32 at) { return scores[at / 2][2 * low + at % 2] * scoring.factor; };
    float most = max_scores[low];
    EACH_OF(at, ROWS / 4) most = is_seen(at) ? larger(most, score(at)) : most;
    most = over_lanes<4>(most, Max{});
    if (most > max_scores[low]) {
      const float rescale = power_of_two(max_scores[low] - most);
      max_scores[low] = most;
      totals[low] *= rescale;
      EACH_OF(at, 4 * VALUE_STEPS) mixed[at / 2][2 * low + at % 2] *= rescale;
    }
    const auto weight = [&](u32 at) { return is_seen(at) ? power_of_two(score(at) - most) : 0.0F; };
    EACH_OF(nth, ROWS / 8) {
      const u32 pair = bf16_pair(weight(2 * nth), weight(2 * nth + 1));
      weights[nth / 2][nth % 2 * 2 + low] = pair;
      totals[low] += low_bf16(pair) + high_bf16(pair);
    }
  }

  DEVICE void mix(u32 tile, const Quad (&weights)[ROWS / 16]) {
    const u16* own = &shared().tiles[tile % STAGES][POOLS - 1][lane() % 16]
                                    [warp() % SHARES * 16 * VALUE_STEPS + lane() / 16 * 8];
    EACH_OF(nth, ROWS / 16) {
      EACH_OF(step, VALUE_STEPS) {
        const Quad values = load_squares_transposed(own + 16 * nth * (PADDED + 8) + 16 * step);
        mma_bf16(mixed[2 * step], weights[nth], values[0], values[1]);
        mma_bf16(mixed[2 * step + 1], weights[nth], values[2], values[3]);
      }
    }
  }
};

// One line's softmax over its parts.
struct Merging {
  float max_score = LOWEST;
  float total = 0.0F;
  float rescale = 0.0F;
  float weight = 0.0F;

  DEVICE Merging(const Attention& job, const Line& line) {
    if (!job.sinks) return;
    max_score = job.sinks[line.head] * LOG2_E;
    total = 1.0F;
  }

  // `part` has its largest score, and its sum of weights.
  DEVICE void admit(Pair part) {
    const float new_max = larger(max_score, part.low);
    rescale = power_of_two(max_score - new_max);
    weight = power_of_two(part.low - new_max);
    max_score = new_max;
    total = fmaf(total, rescale, part.high * weight);
  }

  DEVICE Pair mix(Pair so_far, Pair part) const {
    return {fmaf(so_far.low, rescale, part.low * weight),
            fmaf(so_far.high, rescale, part.high * weight)};
  }
};

DEVICE void write(const Attention& job, const Line& line, u32 channel, Pair mixed, float factor) {
  const Pair mean = turn(job, {mixed.low * factor, mixed.high * factor}, line.row, channel, -1.0F);
  head_of<true>(job.out, line, VALUE_WIDTH).set_pair<VALUE_WIDTH>(channel, mean);
}

// Writes the result if this is the only part, and otherwise the part.
DEVICE void write_part(const Lines& lines, const Mixing& mixing) {
  EACH_OF(low, 2) {
    const Line line = lines.own(low);
    const float total = over_lanes<4>(mixing.totals[low], Sum{});
    const Pair softmax = {mixing.max_scores[low], lines.has_nan ? not_a_number() : total};
    if (!line.exists) continue;
    const u32 first = warp() % SHARES * 16 * VALUE_STEPS + 2 * (lane() % 4);
    const auto each_pair = [&](auto visit) {
      EACH_OF(nth, 2 * VALUE_STEPS) {
        const Pair own = {mixing.mixed[nth][2 * low], mixing.mixed[nth][2 * low + 1]};
        if (first + 8 * nth < VALUE_WIDTH) visit(first + 8 * nth, own);
      }
    };
    if (lines.count > PART_ROWS) {
      Pair* part = lines.part(line, blockIdx.z);
      if (first == 0) part[0] = softmax;
      each_pair([&](u32 channel, Pair own) { part[1 + channel / 2] = own; });
      continue;
    }
    Merging alone(lines.job, line);
    alone.admit(softmax);
    const float factor = 1.0F / alone.total;
    each_pair([&](u32 channel, Pair own) {
      write(lines.job, line, channel, alone.mix({}, own), factor);
    });
  }
}

DEVICE void merge_parts(const Lines& lines) {
  EACH_ITEM(item, lines.size() * PAIRS) {
    const Line line = lines[item / PAIRS];
    if (!line.exists) continue;
    Merging merging(lines.job, line);
    Pair mixed = {};
#pragma unroll 8
    for (u32 nth = 0; nth < ceil_div(line.count, PART_ROWS); ++nth) {
      const Pair* part = lines.part(line, nth);
      merging.admit(part[0]);
      mixed = merging.mix(mixed, part[1 + item % PAIRS]);
    }
    write(lines.job, line, item % PAIRS * 2, mixed, 1.0F / merging.total);
  }
}

// How many tiles this block's part has, if the token sees `count` rows.
DEVICE u32 tiles_of(u32 count) {
  return ceil_div(smaller(count - blockIdx.z * PART_ROWS, PART_ROWS), ROWS);
}

DEVICE void attend_tokens(const Step& step, const Attention& job, u32 first_row, u32 tokens) {
  const Visible last(step, job, first_row + tokens - 1);
  const u32 start = blockIdx.z * PART_ROWS;
  if (start > 0 && start >= last.count) return;
  EACH_ITEM(at, tiles_of(last.count) * ROWS) {
    EACH_OF(pool, POOLS) {
      shared().places[pool][at] =
          last.locate(job, pool == 0 ? job.keys : job.values, job.cached_head(), start + at);
    }
  }
  if (threadIdx.x == 0) shared().tokens = {first_row, tokens, last.count, last.has_nan};
  __syncthreads();
  const auto fetch = [&](u32 tile) {
    if (tile < tiles_of(shared().tokens.count)) fetch_tile(job, tile);
    group_copies();
  };
  for (u32 tile = 0; tile < STAGES - 1; ++tile) fetch(tile);

  Queries queries{Lines(job)};
  // A warp without lines only helps to copy.
  const bool has_lines = SHARES > 1 || 16 * warp() < tokens * job.block_heads;
  Mixing mixing;
  for (u32 tile = 0; tile < tiles_of(shared().tokens.count); ++tile) {
    await_copies<STAGES - 2>();
    __syncthreads();
    fetch(tile + STAGES - 1);
    float scores[ROWS / 8][4] = {};
    if (has_lines) queries.score(tile, scores);
    add_shares(scores);
    if (!has_lines) continue;
    Quad weights[ROWS / 16];
    EACH_OF(low, 2) mixing.weigh(tile, low, scores, weights);
    mixing.mix(tile, weights);
  }
  const Lines lines(job);
  write_part(lines, mixing);
  if (lines.count <= PART_ROWS) return;
  u32* arrivals = job.arrivals + (lines.first_row - job.first_row) * gridDim.y + blockIdx.y;
  if (is_last_to_arrive(arrivals, ceil_div(lines.count, PART_ROWS))) merge_parts(lines);
}

// Tokens lie along x, heads along y, and parts along z.
KERNEL(attend, 32 * MOST_WARPS, Step step, IN_PLACE(Attention) job) {
  const u32 first_row = job.first_row + blockIdx.x * job.block_tokens;
  each_sequence(step, first_row, smaller(job.end_row, first_row + job.block_tokens),
                [&](u32 row, u32 tokens) { attend_tokens(step, job, row, tokens); });
}
