// The choice of one token from one row of logits. The host defines MOST_LOGPROBS and CHUNK.
//
// Rows lie along x, and chunks of CHUNK logits along y. One kernel finds each chunk's best token.
// A second lists the tokens that have a chance beside the best, and its last block draws among
// them. Chances are whole numbers, so the order of the list changes nothing.
#include "topk.cuh"

struct Adjustment {
  u32 token;
  float bias;
  float repetition;
  float penalty;
};

struct Draw {
  double uniform;
  float temperature;
  float min_p;
  float top_p;
  u32 top_k;
  // Where its adjustments and its mask begin among the words.
  u32 first_adjustment;
  u32 adjustments;
  u32 first_allowed;
  u32 allowed;
  // NOWHERE if not even the token's own is wanted.
  u32 logprobs;
  u32 unused;
};

struct Alternative {
  u32 token;
  float logprob;
};

// The chosen token is NOWHERE if a logit was not finite, or if the mask leaves none.
struct Sampled {
  Alternative chosen;
  u32 logits_checksum;
  u32 rank;
  Alternative top[MOST_LOGPROBS];
};

struct Summary {
  // The sort key of the best adjusted logit.
  u64 best;
  u32 largest_magnitude;
  u32 checksum;
};

// What a row's blocks add up. It starts as zeros, and is left so.
struct Tally {
  u32 arrivals;
  u32 candidates;
  // Those that `min_p` keeps, though their chance may round to nothing.
  u32 kept;
};

// This block's logits in shared memory, with the draw's adjustments and mask.
struct Chunk {
  u32 first;
  u32 count;
  float* logits;

  DEVICE Chunk(const float* row, u32 vocabulary, const Draw& draw, const u32* words)
      : first(blockIdx.y * CHUNK),
        count(smaller(vocabulary - first, CHUNK)),
        logits(reinterpret_cast<float*>(dynamic_shared())) {
    EACH_ITEM(at, count) logits[at] = row[first + at];
    __syncthreads();
    EACH_ITEM(nth, draw.adjustments) {
      const auto change = reinterpret_cast<const Adjustment*>(words + draw.first_adjustment)[nth];
      if (change.token - first >= count) continue;
      float logit = logits[change.token - first] + change.bias;
      logit = logit > 0.0F ? logit / change.repetition : logit * change.repetition;
      logits[change.token - first] = smaller(larger(logit - change.penalty, LOWEST), -LOWEST);
    }
    __syncthreads();
    EACH_ITEM(at, count) {
      const u32 word = (first + at) / 32;
      if (word < draw.allowed && (words[draw.first_allowed + word] >> at % 32 & 1) == 0) {
        logits[at] = -__uint_as_float(INFINITE_BITS);
      }
    }
  }
};

KERNEL(survey_logits, 512, const float* logits, u32 vocabulary, const Draw* draws, const u32* words,
       Summary* summaries) {
  logits += u64(blockIdx.x) * vocabulary;
  const Chunk chunk(logits, vocabulary, draws[blockIdx.x], words);
  Summary own{};
  EACH_ITEM(at, chunk.count) {
    const u32 token = chunk.first + at;
    own.best = larger(own.best, sort_key_of(chunk.logits[at], token));
    own.largest_magnitude = larger(own.largest_magnitude, magnitude_bits(logits[token]));
    own.checksum += __float_as_uint(logits[token]) * (2 * token + 1);
  }
  own = {over_block(own.best, Max{}), over_block(own.largest_magnitude, Max{}),
         over_block(own.checksum, Sum{})};
  if (threadIdx.x == 0) summaries[blockIdx.x * gridDim.y + blockIdx.y] = own;
}

DEVICE u32 mass_of(float weight) { return u32(rintf(weight * 2147483648.0F)); }

// Adds the sort keys of the chunk's weights to `candidates`. `most` is the row's best logit.
DEVICE void list_candidates(const Chunk& chunk, const Draw& draw, float most, Tally& tally,
                            u64* candidates) {
  __shared__ u32 first_place;
  u32 kept = 0;
  u32 own = 0;
  EACH_ITEM(at, chunk.count) {
    const float weight = expf((chunk.logits[at] - most) / draw.temperature);
    chunk.logits[at] = weight >= draw.min_p ? weight : 0.0F;
    kept += chunk.logits[at] > 0.0F;
    own += mass_of(chunk.logits[at]) > 0;
  }
  kept = over_block(kept, Sum{});
  u32 all = 0;
  candidates += take_places(own, all);
  if (threadIdx.x == 0) {
    first_place = atomicAdd(&tally.candidates, all);
    atomicAdd(&tally.kept, kept);
  }
  __syncthreads();
  candidates += first_place;
  EACH_ITEM(at, chunk.count) {
    const float weight = chunk.logits[at];
    if (mass_of(weight) > 0) *candidates++ = sort_key_of(weight, chunk.first + at);
  }
}

DEVICE u32 choose(const u64* candidates, const Tally& tally, const Draw& draw) {
  const u32 count = tally.candidates;
  const auto sort_key = [&](u32 at) { return candidates[at]; };
  u64 last = 0;
  const auto mass = [&](u32 at) {
    return candidates[at] >= last ? mass_of(score_of(candidates[at])) : 0;
  };
  const auto total_mass = [&] {
    u64 sum = 0;
    EACH_ITEM(at, count) sum += mass(at);
    return double(over_block(sum, Sum{}));
  };
  if (draw.top_k > 0 && draw.top_k < tally.kept) {
    last = kth_sort_key(count, sort_key, smaller(draw.top_k, count));
  }
  if (draw.top_p < 1.0F) {
    const u64 wanted = u64(ceil(draw.top_p * total_mass()));
    last = sort_key_at_mass(count, sort_key, mass, larger(wanted, u64(1)) - 1);
  }
  // As on the CPU, the draw walks by likelihood if that chose the candidates, and otherwise by id.
  const double total = total_mass();
  const auto order = [&](u32 at) {
    return last > 0 ? candidates[at] : candidates[at] << 40 | u32(candidates[at]);
  };
  const u64 target = smaller(u64(draw.uniform * total), u64(total) - 1);
  return index_of(sort_key_at_mass(count, order, mass, target));
}

DEVICE void find_logprobs(const float* logits, u32 vocabulary, u32 chosen, u32 wanted,
                          Sampled& out) {
  __shared__ u64 best[MOST_LOGPROBS];
  float most = LOWEST;
  EACH_ITEM(token, vocabulary) most = larger(most, logits[token]);
  most = over_block(most, Max{});
  float total = 0.0F;
  u32 likelier = 0;
  EACH_ITEM(token, vocabulary) {
    total += expf(logits[token] - most);
    likelier += logits[token] > logits[chosen];
  }
  const float log_total = logf(over_block(total, Sum{}));
  likelier = over_block(likelier, Sum{});
  if (threadIdx.x == 0) {
    out.chosen.logprob = logits[chosen] - most - log_total;
    out.rank = likelier + 1;
  }
  if (wanted == 0) return;

  const auto sort_key = [&](u32 token) { return sort_key_of(logits[token], token); };
  const u64 last = kth_sort_key(vocabulary, sort_key, wanted);
  u32 own = 0;
  u32 all = 0;
  EACH_ITEM(token, vocabulary) own += sort_key(token) >= last;
  u64* to = best + take_places(own, all);
  EACH_ITEM(token, vocabulary) {
    if (sort_key(token) >= last) *to++ = sort_key(token);
  }
  __syncthreads();
  EACH_ITEM(at, wanted) {
    u32 place = 0;
    for (u32 other = 0; other < wanted; ++other) place += best[other] > best[at];
    const u32 token = index_of(best[at]);
    out.top[place] = {token, logits[token] - most - log_total};
  }
}

// `results` are in host memory. `kept` may be null; it gets a valid token even if the draw fails.
KERNEL(sample, 512, const float* logits, u32 vocabulary, const Draw* draws, const u32* words,
       const Summary* summaries, Tally* tallies, u64* candidates, Sampled* results, u32* kept) {
  logits += u64(blockIdx.x) * vocabulary;
  candidates += u64(blockIdx.x) * vocabulary;
  const Draw draw = draws[blockIdx.x];
  Tally& tally = tallies[blockIdx.x];
  Summary all{};
  for (u32 chunk = 0; chunk < gridDim.y; ++chunk) {
    const Summary own = summaries[blockIdx.x * gridDim.y + chunk];
    all = {larger(all.best, own.best), larger(all.largest_magnitude, own.largest_magnitude),
           all.checksum + own.checksum};
  }
  const bool is_possible = all.largest_magnitude < INFINITE_BITS && score_of(all.best) >= LOWEST;
  const bool is_random = is_possible && draw.temperature != 0.0F;
  if (is_random) {
    const Chunk chunk(logits, vocabulary, draw, words);
    list_candidates(chunk, draw, score_of(all.best), tally, candidates);
  }
  if (!is_last_to_arrive(&tally.arrivals, gridDim.y)) return;

  u32 chosen = is_possible ? index_of(all.best) : NOWHERE;
  if (is_random) chosen = choose(candidates, tally, draw);
  Sampled& out = results[blockIdx.x];
  if (threadIdx.x == 0) {
    tally = {};
    out.chosen.token = chosen;
    out.logits_checksum = all.checksum;
    if (kept) kept[blockIdx.x] = chosen == NOWHERE ? 0 : chosen;
  }
  if (chosen == NOWHERE || draw.logprobs == NOWHERE) return;
  find_logprobs(logits, vocabulary, chosen, draw.logprobs, out);
}

// Puts the ranks' shares of each row of logits side by side.
KERNEL(join_shares, 256, const float* shares, u32 share, float* logits, u32 vocabulary) {
  EACH_CHANNEL(token, vocabulary) {
    const u64 row = u64(token / share) * gridDim.x + blockIdx.x;
    logits[u64(blockIdx.x) * vocabulary + token] = shares[row * share + token % share];
  }
}

struct Drafted {
  u32 token;
  float confidence;
};

// Takes the likeliest token of one slot of a block draft, and makes it the next slot's token.
// Sequences lie along x. `results` are in host memory.
KERNEL(draft_slot, 512, Token* tokens, u32 slot, u32 block_tokens, const float* logits,
       const float* bias, u32 vocabulary, const float* hidden, u32 hidden_size,
       const float* embedding, u32 rank, const float* weights, u64* bests, u32* arrivals,
       Drafted* results) {
  const u64 sequence = blockIdx.x;
  const u64 row = sequence * block_tokens + slot;
  if (tokens[row].is_idle()) return;
  u64 best = 0;
  EACH_CHANNEL(token, vocabulary) {
    const float logit = logits[row * vocabulary + token] + bias[sequence * vocabulary + token];
    best = larger(best, sort_key_of(logit, token));
  }
  best = over_block(best, Max{});
  bests += sequence * gridDim.y;
  if (threadIdx.x == 0) bests[blockIdx.y] = best;
  if (!is_last_to_arrive(arrivals + sequence, gridDim.y)) return;
  EACH_ITEM(block, gridDim.y) best = larger(best, bests[block]);
  const u32 token = index_of(over_block(best, Max{}));

  float sum = 0.0F;
  EACH_ITEM(at, hidden_size) sum = fmaf(hidden[row * hidden_size + at], weights[at], sum);
  EACH_ITEM(at, rank) sum = fmaf(embedding[sequence * rank + at], weights[hidden_size + at], sum);
  const float confidence = over_block(sum, Sum{});
  if (threadIdx.x != 0) return;
  results[row] = {token, confidence};
  if (slot + 1 < block_tokens) tokens[row + 1].id = token;
}
