// MoE routing: chooses each token's top-k experts, and sorts the tokens by expert without the host.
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

KERNEL(list_tokens, 32, Step step, u32* ids) {
  if (threadIdx.x == 0) ids[blockIdx.x] = id_or_nowhere(step, blockIdx.x);
}

// `ids` are those of gathered rows, or null for the step's own.
// One block for each token. It takes the token's row of `table` (hash routing), or else the top-k
// by score plus `bias`. Shared memory has a sort key for each expert, each group and each choice.
KERNEL(route, 256, Step step, const u32* ids, float* scores, u32 experts, u32 softplus,
       TopkIndices table, const float* bias, u32 groups, u32 kept_groups, u32 normalised,
       float factor, TopkIndices out) {
  u64* sort_keys = reinterpret_cast<u64*>(dynamic_shared());
  u64* chosen = sort_keys + experts + groups;
  const u32 id = ids ? ids[blockIdx.x] : id_or_nowhere(step, blockIdx.x);
  const u32 count = id == NOWHERE ? 0 : u32(out.width);
  u32* list = out.of(blockIdx.x);
  if (threadIdx.x == 0) list[0] = count;
  if (id == NOWHERE) return;

  scores += u64(blockIdx.x) * experts;
  const auto biased = [&](u32 expert) { return scores[expert] + bias[expert]; };
  u32 nans = 0;
  EACH_ITEM(expert, experts) {
    const float logit = scores[expert];
    scores[expert] =
        !softplus ? sigmoid(logit) : sqrtf(logit > 20.0F ? logit : log1pf(expf(logit)));
    nans += is_nan(logit);
    if (!table.lists) sort_keys[expert] = sort_key_of(biased(expert), expert);
  }
  nans = over_block(nans, Sum{});
  if (table.lists) {
    EACH_ITEM(at, count) chosen[at] = u64(table.of(id)[1 + at]) << 32 | at;
  } else {
    if (kept_groups < groups) {
      drop_worst_groups(sort_keys, experts, sort_keys + experts, groups, kept_groups, biased);
    }
    EACH_ITEM(expert, experts) {
      const u32 place = count_above(sort_keys, experts, sort_keys[expert]);
      if (place < count) chosen[place] = u64(expert) << 32;
    }
  }
  __syncthreads();
  EACH_ITEM(at, count) list[count - count_above(chosen, count, chosen[at])] = u32(chosen[at] >> 32);
  __syncthreads();
  float sum = 0.0F;
  for (u32 at = 1; at <= count; ++at) sum += scores[list[at]];
  __syncthreads();
  // A NaN score outside the top-k must still show in the result.
  const float divisor = nans > 0 ? not_a_number() : normalised ? sum + 1e-20F : 1.0F;
  EACH_ITEM(expert, experts) scores[expert] = scores[expert] / divisor * factor;
}

// One block sorts the visits to this rank's experts by expert, and cuts each expert's into runs.
// The order of one expert's visits depends on atomics, but changes no row's bits.
// Shared memory has a counter for each expert.
KERNEL(plan_visits, 256, TopkIndices topk, u32 tokens, u32 first, u32 experts, u32 run_length,
       Run* runs, u32 max_runs, u32* token_of_visit, u32* visit_of_choice) {
  u32* counters = reinterpret_cast<u32*>(dynamic_shared());
  const u32 width = u32(topk.width);
  const auto expert_of = [&](u32 choice) {
    const u32* list = topk.of(choice / width);
    return choice % width < list[0] ? list[1 + choice % width] - first : NOWHERE;
  };
  EACH_ITEM(expert, experts) counters[expert] = 0;
  EACH_ITEM(run, max_runs) runs[run].visits = 0;
  __syncthreads();
  EACH_ITEM(choice, tokens * width) {
    if (expert_of(choice) < experts) atomicAdd(&counters[expert_of(choice)], 1U);
  }
  __syncthreads();
  u32 all_visits = 0;
  u32 all_runs = 0;
  for (u32 start = 0; start < experts; start += blockDim.x) {
    const u32 expert = start + threadIdx.x;
    const u32 visits = expert < experts ? counters[expert] : 0;
    const u32 first_visit = take_places(visits, all_visits);
    Run* run = runs + take_places(ceil_div(visits, run_length), all_runs);
    for (u32 done = 0; done < visits; done += run_length) {
      *run++ = {expert, first_visit + done, smaller(visits - done, run_length)};
    }
    if (expert < experts) counters[expert] = first_visit;
  }
  __syncthreads();
  EACH_ITEM(choice, tokens * width) {
    const u32 expert = expert_of(choice);
    visit_of_choice[choice] = expert < experts ? atomicAdd(&counters[expert], 1U) : NOWHERE;
    if (expert < experts) token_of_visit[visit_of_choice[choice]] = choice / width;
  }
}

// A row of `out` has this rank's parts of the sum, from `first_part` on, each of `width`.
KERNEL(add_visits, 256, const float* results, const u32* visit_of_choice, TopkIndices topk,
       const float* weights, u32 experts, u32 parts, u32 first_part, float* out, u32 out_width,
       u32 width) {
  const u64 token = blockIdx.x;
  const u32* list = topk.of(blockIdx.x);
  EACH_CHANNEL(item, out_width) {
    float sum = out[token * out_width + item];
    for (u32 at = 0; at < list[0]; ++at) {
      const u32 expert = list[1 + at];
      const u64 visit = visit_of_choice[token * topk.width + at];
      if (visit == NOWHERE || expert * parts / experts != first_part + item / width) continue;
      sum = fmaf(results[visit * width + item % width], weights[token * experts + expert], sum);
    }
    out[token * out_width + item] = sum;
  }
}
