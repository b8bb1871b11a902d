// The kernels that write the KV cache and a request's state. Rows lie along x.
#include "rows.cuh"

// Heads lie along y.
KERNEL(store, 32, Step step, const float* rows, Paged to) {
  const Token token = step.tokens[blockIdx.x];
  if (token.is_idle() || (token.position + 1) % to.tokens_per_entry != 0) return;
  const u32 entry = token.position / to.tokens_per_entry;
  encode_row(to.row, rows + (u64(blockIdx.x) * gridDim.y + blockIdx.y) * to.row.width,
             to.locate(step.pages + token.first_page, blockIdx.y, entry));
}

KERNEL(store_window, 32, Step step, const float* rows, RowFormat format, Ring to) {
  const Token token = step.tokens[blockIdx.x];
  if (token.is_idle() || blockIdx.x + to.tokens < token.draft_row) return;
  encode_row(format, rows + u64(blockIdx.x) * format.width, to.destination(token, blockIdx.x));
}

// Accepts each draft as far as it has the tokens that were drawn, and moves those tokens' held
// rows into the state. Drafts lie along x, and rings along y.
KERNEL(commit, 256, Step step, const Draft* drafts, const Ring* rings) {
  const Draft draft = drafts[blockIdx.x];
  const Ring ring = rings[blockIdx.y];
  const Token* tokens = step.tokens + draft.first_row;
  const u32 drafted = tokens->end_row - draft.first_row;
  u32 accepted = 0;
  while (accepted < drafted && tokens[accepted].id == step.sampled[draft.first_draw + accepted]) {
    ++accepted;
  }
  for (u32 nth = accepted - smaller(accepted, ring.tokens); nth < accepted; ++nth) {
    const Token token = tokens[nth];
    const auto* from = reinterpret_cast<const u16*>(ring.destination(token, draft.first_row + nth));
    auto* to = reinterpret_cast<u16*>(ring.locate(token.slot, token.position));
    EACH_ITEM(at, ring.row_bytes / 2) to[at] = from[at];
  }
}

KERNEL(preceding, 256, Step step, const float* rows, Slotted last, float* to, u32 width) {
  const u64 row = blockIdx.x;
  const Token token = step.tokens[row];
  const float* from = row == token.first_row
                          ? reinterpret_cast<const float*>(last.locate(token.slot))
                          : rows + (row - 1) * width;
  EACH_CHANNEL(channel, width) {
    to[row * width + channel] = token.position == 0 ? 0.0F : from[channel];
  }
}

// Rounds a step's window rows as later steps will find them.
KERNEL(encode_rows, 32, const float* rows, RowFormat format, u8* to) {
  encode_row(format, rows + u64(blockIdx.x) * format.width, to + u64(blockIdx.x) * format.bytes);
}

struct RunningSoftmax {
  float max_gate = LOWEST;
  float total = 0.0F;
  float mixed = 0.0F;

  DEVICE void absorb(float value, float gate) {
    const float new_max = larger(max_gate, gate);
    const float rescale = expf(max_gate - new_max);
    const float weight = expf(gate - new_max);
    *this = {new_max, total * rescale + weight, mixed * rescale + weight * value};
  }

  DEVICE void load(const float* from, u32 width) {
    *this = {from[0], from[width], from[2 * width]};
  }

  DEVICE void store(float* to, u32 width) const {
    to[0] = max_gate;
    to[width] = total;
    to[2 * width] = mixed;
  }
};

// A thread pools one channel of one group, token by token. An entry depends on its own group and at
// most the one before, so the thread replays that one first. The thread of a sequence's first row
// in the step does the two groups that depend on the stored carry, and then gives the carry after
// the last known token and after each draft token.
KERNEL(compress, 256, Step step, const float* values, const float* gates, const float* bias,
       Ring carry, u32 group, u32 overlaps, float* to, u32 width) {
  const u32 row = blockIdx.x;
  const Token token = step.tokens[row];
  if (token.is_idle()) return;
  const u32 start = token.position - (row - token.first_row);
  const u32 carried_end = smaller(token.end_row, token.first_row + 2 * group - start % group);
  if (row != token.first_row && (row < carried_end || token.position % group != 0)) return;

  const u32 wide = overlaps ? 2 * width : width;
  EACH_CHANNEL(channel, width) {
    RunningSoftmax next;
    RunningSoftmax present;
    const auto walk = [&](u32 from, u32 end, bool writes) {
      for (u64 at = from; at < end; ++at) {
        const u32 position = start + u32(at) - token.first_row;
        if (position % group == 0) {
          present = position == 0 ? RunningSoftmax{} : next;
          next = RunningSoftmax{};
        }
        const u64 item = at * wide + channel;
        const float* own_bias = bias + position % group * wide + channel;
        const u32 last = wide - width;
        if (overlaps) next.absorb(values[item], gates[item] + own_bias[0]);
        present.absorb(values[item + last], gates[item + last] + own_bias[last]);
        if (writes) to[at * width + channel] = present.mixed / present.total;
        if (row == token.first_row && at + 1 >= token.draft_row) {
          float* sums = reinterpret_cast<float*>(carry.destination(token, at)) + channel;
          if (overlaps) next.store(sums, width);
          present.store(sums + 3 * last, width);
        }
      }
    };
    if (row != token.first_row) {
      if (overlaps) walk(row - group, row, false);
      walk(row, smaller(token.end_row, row + group), true);
      continue;
    }
    const float* sums = reinterpret_cast<float*>(carry.locate(token.slot, 0)) + channel;
    if (overlaps) next.load(sums, width);
    present.load(sums + 3 * (wide - width), width);
    walk(row, carried_end, true);
    const u32 last_two = 2 * group - (group - 1 - (start + token.draft_row - row - 1) % group);
    walk(larger(carried_end + last_two, token.draft_row) - last_two, token.end_row, false);
  }
}
