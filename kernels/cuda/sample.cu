// The choice of one token from one row of logits. The host defines MOST_LOGPROBS.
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

DEVICE void adjust(float* work, u32 vocabulary, const Draw& draw, const u32* words) {
  EACH_ITEM(at, draw.adjustments) {
    const Adjustment change =
        reinterpret_cast<const Adjustment*>(words + draw.first_adjustment)[at];
    float logit = work[change.token] + change.bias;
    logit = logit > 0.0F ? logit / change.repetition : logit * change.repetition;
    work[change.token] = smaller(larger(logit - change.penalty, LOWEST), -LOWEST);
  }
  __syncthreads();
  EACH_ITEM(token, smaller(vocabulary, 32 * draw.allowed)) {
    if ((words[draw.first_allowed + token / 32] >> token % 32 & 1) == 0) {
      work[token] = -__uint_as_float(INFINITE_BITS);
    }
  }
}

DEVICE u32 choose(float* work, u32 vocabulary, const Draw& draw) {
  const auto sort_key = [&](u32 token) { return sort_key_of(work[token], token); };
  u64 best = 0;
  EACH_ITEM(token, vocabulary) best = larger(best, sort_key(token));
  best = over_block(best, Max{});
  const float most = work[index_of(best)];
  if (most < LOWEST) return NOWHERE;
  if (draw.temperature == 0.0F) return index_of(best);
  __syncthreads();

  u32 kept = 0;
  EACH_ITEM(token, vocabulary) {
    const float weight = expf((work[token] - most) / draw.temperature);
    work[token] = weight >= draw.min_p ? weight : 0.0F;
    kept += work[token] > 0.0F;
  }
  kept = over_block(kept, Sum{});

  // Masses are whole numbers, so that their sums have no order.
  u64 last = 0;
  const auto mass = [&](u32 token) {
    return sort_key(token) >= last ? u32(rintf(work[token] * 2147483648.0F)) : 0;
  };
  const auto total_mass = [&] {
    u64 sum = 0;
    EACH_ITEM(token, vocabulary) sum += mass(token);
    return double(over_block(sum, Sum{}));
  };
  if (draw.top_k > 0 && draw.top_k < kept) last = kth_sort_key(vocabulary, sort_key, draw.top_k);
  if (draw.top_p < 1.0F) {
    const u64 wanted = u64(ceil(draw.top_p * total_mass()));
    last = sort_key_at_mass(vocabulary, sort_key, mass, larger(wanted, u64(1)) - 1);
  }
  // As on the CPU, the draw walks by likelihood if that chose the candidates, and otherwise by id.
  const double total = total_mass();
  const auto order = [&](u32 token) {
    return last > 0 ? sort_key(token) : u64(~token) << 40 | ~token;
  };
  const u64 target = smaller(u64(draw.uniform * total), u64(total) - 1);
  return index_of(sort_key_at_mass(vocabulary, order, mass, target));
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

// A block to a row.
// `results` are in host memory. `kept` may be null; it gets a valid token even if the draw fails.
KERNEL(sample, 512, const float* logits, u32 vocabulary, const Draw* draws, const u32* words,
       float* work, Sampled* results, u32* kept) {
  logits += u64(blockIdx.x) * vocabulary;
  work += u64(blockIdx.x) * vocabulary;
  const Draw draw = draws[blockIdx.x];
  Sampled& out = results[blockIdx.x];
  const auto give = [&](u32 token) {
    if (threadIdx.x != 0) return;
    out.chosen.token = token;
    if (kept) kept[blockIdx.x] = token == NOWHERE ? 0 : token;
  };
  u32 largest = 0;
  u32 checksum = 0;
  EACH_ITEM(token, vocabulary) {
    const float logit = work[token] = logits[token];
    largest = larger(largest, magnitude_bits(logit));
    checksum += __float_as_uint(logit) * (2 * token + 1);
  }
  if (over_block(largest, Max{}) >= INFINITE_BITS) return give(NOWHERE);
  checksum = over_block(checksum, Sum{});
  if (threadIdx.x == 0) out.logits_checksum = checksum;
  adjust(work, vocabulary, draw, words);
  const u32 chosen = choose(work, vocabulary, draw);
  give(chosen);
  if (chosen == NOWHERE || draw.logprobs == NOWHERE) return;
  find_logprobs(logits, vocabulary, chosen, draw.logprobs, out);
}

struct Drafted {
  u32 token;
  float confidence;
};

// Takes the likeliest token of one slot of a block draft, and makes it the next slot's token.
// Sequences lie along x. `results` are in host memory.
KERNEL(draft_slot, 512, Token* tokens, u32 slot, u32 block_tokens, const float* logits,
       const float* bias, u32 vocabulary, const float* hidden, u32 hidden_size,
       const float* embedding, u32 rank, const float* weights, Drafted* results) {
  const u64 sequence = blockIdx.x;
  const u64 row = sequence * block_tokens + slot;
  if (tokens[row].is_idle()) return;
  u64 best = 0;
  EACH_ITEM(token, vocabulary) {
    const float logit = logits[row * vocabulary + token] + bias[sequence * vocabulary + token];
    best = larger(best, sort_key_of(logit, token));
  }
  const u32 token = index_of(over_block(best, Max{}));

  float sum = 0.0F;
  EACH_ITEM(at, hidden_size) sum = fmaf(hidden[row * hidden_size + at], weights[at], sum);
  EACH_ITEM(at, rank) sum = fmaf(embedding[sequence * rank + at], weights[hidden_size + at], sum);
  const float confidence = over_block(sum, Sum{});
  if (threadIdx.x != 0) return;
  results[row] = {token, confidence};
  if (slot + 1 < block_tokens) tokens[row + 1].id = token;
}
