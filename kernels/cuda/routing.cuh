// MoE routing: chooses each token's top-k experts, and sorts the tokens by expert without the host.
#pragma once

#include "activations.cuh"
#include "topk.cuh"

DEVICE u32 count_above(const u64* sort_keys, u32 count, u64 sort_key) {
  u32 above = 0;
  for (u32 at = 0; at < count; ++at) above += sort_keys[at] > sort_key;
  return above;
}

// Zeroes the sort keys of the experts outside the `kept` groups whose best two scores sum highest.
template <class Score>
DEVICE void drop_worst_groups(u64* sort_keys, u32 experts, u64* group_keys, u32 groups, u32 kept,
                              Score score) {
  const u32 size = experts / groups;
  EACH_ITEM(group, groups) {
    u64 best = 0;
    u64 second = 0;
    for (u32 at = group * size; at < (group + 1) * size; ++at) {
      second = larger(second, smaller(best, sort_keys[at]));
      best = larger(best, sort_keys[at]);
    }
    group_keys[group] = sort_key_of(score(index_of(best)) + score(index_of(second)), group);
  }
  __syncthreads();
  EACH_ITEM(expert, experts) {
    if (count_above(group_keys, groups, group_keys[expert / size]) >= kept) sort_keys[expert] = 0;
  }
  __syncthreads();
}

DEVICE u32 id_or_nowhere(const Step& step, u32 row) {
  return step.tokens[row].is_idle() ? NOWHERE : step.token_id(row);
}

struct ListTokens {
  u32* ids;

  DEVICE void run(const Step& step, u32 row) const {
    if (threadIdx.x == 0) ids[row] = id_or_nowhere(step, row);
  }
};

enum Scoring : u32 { SIGMOID, SQRT_SOFTPLUS, SOFTMAX };

// Takes the token's row of `table` (hash routing), or else the top-k by score plus `bias`.
// Shared memory has a sort key for each expert, each group and each choice.
struct Route {
  // The token ids of gathered rows, or null for the step's own.
  const u32* ids;
  // The logits, which become the weights.
  float* all_scores;
  const float* bias;
  TopkIndices table;
  TopkIndices out;
  u32 experts;
  Scoring scoring;
  u32 groups;
  u32 kept_groups;
  u32 is_normalised;
  float factor;

  // The work of one warp, so that its sum is the same in a block of any size.
  DEVICE void softmax(float* scores) const {
    float top = scores[0];
    for (u32 at = lane(); at < experts; at += 32) top = Max{}(top, scores[at]);
    top = over_lanes(top, Max{});
    float sum = 0.0F;
    for (u32 at = lane(); at < experts; at += 32) sum += scores[at] = expf(scores[at] - top);
    sum = over_lanes(sum, Sum{});
    for (u32 at = lane(); at < experts; at += 32) scores[at] /= sum;
  }

  // Gives how many logits are NaN.
  DEVICE u32 score(float* scores) const {
    if (scoring == SOFTMAX) {
      if (warp() == 0) softmax(scores);
      __syncthreads();
    }
    u32 nans = 0;
    EACH_ITEM(expert, experts) {
      const float logit = scores[expert];
      if (scoring == SIGMOID) scores[expert] = sigmoid(logit);
      if (scoring == SQRT_SOFTPLUS)
        scores[expert] = sqrtf(logit > 20.0F ? logit : log1pf(expf(logit)));
      nans += is_nan(logit);
    }
    return over_block(nans, Sum{});
  }

  DEVICE void choose_best(const float* scores, u64* sort_keys, u64* chosen) const {
    const auto biased = [&](u32 expert) { return scores[expert] + bias[expert]; };
    EACH_ITEM(expert, experts) sort_keys[expert] = sort_key_of(biased(expert), expert);
    __syncthreads();
    if (kept_groups < groups) {
      drop_worst_groups(sort_keys, experts, sort_keys + experts, groups, kept_groups, biased);
    }
    EACH_ITEM(expert, experts) {
      const u32 place = count_above(sort_keys, experts, sort_keys[expert]);
      if (place < out.width) chosen[place] = u64(expert) << 32;
    }
  }

  DEVICE void run(const Step& step, u32 row) const {
    const u32 id = ids ? ids[row] : id_or_nowhere(step, row);
    const u32 count = id == NOWHERE ? 0 : u32(out.width);
    u32* list = out.of(row);
    if (threadIdx.x == 0) list[0] = count;
    if (id == NOWHERE) return;

    u64* sort_keys = reinterpret_cast<u64*>(dynamic_shared());
    u64* chosen = sort_keys + experts + groups;
    float* scores = all_scores + u64(row) * experts;
    const u32 nans = score(scores);
    if (table.lists) {
      EACH_ITEM(at, count) chosen[at] = u64(table.of(id)[1 + at]) << 32 | at;
    } else {
      choose_best(scores, sort_keys, chosen);
    }
    __syncthreads();
    EACH_ITEM(at, count) {
      list[count - count_above(chosen, count, chosen[at])] = u32(chosen[at] >> 32);
    }
    __syncthreads();
    float sum = 0.0F;
    for (u32 at = 1; at <= count; ++at) sum += scores[list[at]];
    __syncthreads();
    // A NaN score outside the top-k must still show in the result.
    const float divisor = nans > 0 ? not_a_number() : is_normalised ? sum + 1e-20F : 1.0F;
    EACH_ITEM(expert, experts) scores[expert] = scores[expert] / divisor * factor;
  }
};

// The last block to arrive sorts the visits to this rank's experts by expert, and cuts each
// expert's into runs. The order of one expert's visits depends on atomics, but changes no row's
// bits. Shared memory has a counter for each expert.
struct PlanVisits {
  TopkIndices topk;
  Run* runs;
  u32* token_of_visit;
  u32* visit_of_choice;
  u32* arrivals;
  u32 tokens;
  u32 first_expert;
  u32 experts;
  u32 run_length;
  u32 max_runs;

  DEVICE u32 expert_of(u32 choice) const {
    const u32* list = topk.of(choice / u32(topk.width));
    const u32 nth = choice % u32(topk.width);
    return nth < list[0] ? list[1 + nth] - first_expert : NOWHERE;
  }

  // Turns each expert's count of visits into the number of its first one.
  DEVICE void cut_runs(u32* counters) const {
    u32 all_visits = 0;
    u32 all_runs = 0;
    for (u32 start = 0; start < experts; start += blockDim.x) {
      const u32 expert = start + threadIdx.x;
      const u32 visits = expert < experts ? counters[expert] : 0;
      const u32 first_visit = take_places(visits, all_visits);
      Run* own = runs + take_places(ceil_div(visits, run_length), all_runs);
      for (u32 done = 0; done < visits; done += run_length) {
        *own++ = {expert, first_visit + done, smaller(visits - done, run_length)};
      }
      if (expert < experts) counters[expert] = first_visit;
    }
  }

  DEVICE void run(const Step& /*step*/, u32 /*row*/) const {
    if (!is_last_to_arrive(arrivals, tokens)) return;
    u32* counters = reinterpret_cast<u32*>(dynamic_shared());
    const u32 choices = tokens * u32(topk.width);
    EACH_ITEM(expert, experts) counters[expert] = 0;
    EACH_ITEM(at, max_runs) runs[at].visits = 0;
    __syncthreads();
    EACH_ITEM(choice, choices) {
      if (expert_of(choice) < experts) atomicAdd(&counters[expert_of(choice)], 1U);
    }
    __syncthreads();
    cut_runs(counters);
    __syncthreads();
    EACH_ITEM(choice, choices) {
      const u32 expert = expert_of(choice);
      visit_of_choice[choice] = expert < experts ? atomicAdd(&counters[expert], 1U) : NOWHERE;
      if (expert < experts) token_of_visit[visit_of_choice[choice]] = choice / u32(topk.width);
    }
  }
};

// Adds a token's visits, by their weights, to this rank's parts of its sum.
struct AddVisits {
  Rows results;
  Rows to;
  TopkIndices topk;
  const u32* visit_of_choice;
  const float* weights;
  u32 experts;
  u32 parts;
  u32 first_part;
  u32 own_parts;
  u32 width;

  DEVICE void run(const Step& /*step*/, u32 row) const {
    const u32* list = topk.of(row);
    for (u32 part = 0; part < own_parts; ++part) {
      const Span sums = Span(to, row).from(part * width);
      EACH_EIGHT(first, width) {
        Eight sum = sums.load(first, width);
        for (u32 at = 0; at < list[0]; ++at) {
          const u32 expert = list[1 + at];
          const u32 visit = visit_of_choice[row * topk.width + at];
          if (visit == NOWHERE || expert * parts / experts != first_part + part) continue;
          sum.add(Span(results, visit).load(first, width), weights[u64(row) * experts + expert]);
        }
        sums.store(first, width, sum);
      }
    }
  }
};
