// The passes of the KV compressor, which pools each group of tokens into one entry.
//
// A thread pools one channel, token by token. An entry depends on its own group and at most the one
// before, so the thread replays those, or goes on from the stored carry if they began earlier.
#pragma once

#include "activations.cuh"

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

// One channel of the carry. Only overlapping groups have a `next`.
struct Pooling {
  RunningSoftmax next;
  RunningSoftmax present;
};

struct Compressor {
  const float* values;
  const float* gates;
  const float* bias;
  Ring carry;
  u32 group;
  u32 overlaps;
  u32 width;

  DEVICE u32 last_half() const { return overlaps ? width : 0; }

  DEVICE void absorb(Pooling& sums, u64 row, u32 position, u32 channel) const {
    if (position % group == 0) sums = {{}, position == 0 ? RunningSoftmax{} : sums.next};
    const u32 wide = width + last_half();
    const u64 item = row * wide + channel;
    const float* own_bias = bias + position % group * wide + channel;
    if (overlaps) sums.next.absorb(values[item], gates[item] + own_bias[0]);
    const u64 last = item + last_half();
    sums.present.absorb(values[last], gates[last] + own_bias[last_half()]);
  }

  // The sums after `row`, which has `token`.
  DEVICE Pooling through(const Token& token, u32 row, u32 channel) const {
    const u32 needed = smaller(token.position, token.position % group + (overlaps ? group : 0));
    const u32 in_step = row - token.first_row;
    Pooling sums;
    if (needed > in_step) {
      const float* stored = reinterpret_cast<const float*>(carry.locate(token.slot, 0)) + channel;
      if (overlaps) sums.next.load(stored, width);
      sums.present.load(stored + 3 * last_half(), width);
    }
    for (u32 at = row - smaller(needed, in_step); at <= row; ++at) {
      absorb(sums, at, token.position - (row - at), channel);
    }
    return sums;
  }
};

// A token that completes no entry gets zeros.
struct Pool {
  Compressor compressor;
  Rows to;

  DEVICE void run(const Step& step, u32 row) const {
    const Token token = step.tokens[row];
    const bool completes = !token.is_idle() && (token.position + 1) % compressor.group == 0;
    EACH_ITEM(channel, compressor.width) {
      const auto sums = completes ? compressor.through(token, row, channel).present
                                  : RunningSoftmax{0.0F, 1.0F, 0.0F};
      Span(to, row).set(channel, sums.mixed / sums.total);
    }
  }
};

// The block of a sequence's last known token gives the carry after it, and after each draft token.
struct StoreCarry {
  Compressor compressor;

  DEVICE void run(const Step& step, u32 row) const {
    const Token token = step.tokens[row];
    if (token.is_idle() || row + 1 != larger(token.draft_row, token.first_row + 1)) return;
    const u32 width = compressor.width;
    EACH_ITEM(channel, width) {
      Pooling sums = compressor.through(token, row, channel);
      for (u32 at = row; at < token.end_row; ++at) {
        if (at > row) compressor.absorb(sums, at, token.position + at - row, channel);
        float* to = reinterpret_cast<float*>(compressor.carry.destination(token, at)) + channel;
        if (compressor.overlaps) sums.next.store(to, width);
        sums.present.store(to + 3 * compressor.last_half(), width);
      }
    }
  }
};
