// The passes that need nothing but a token's own rows.
#pragma once

#include "activations.cuh"

// Copies `width` channels of each head. A `from_stride` of 0 repeats one head.
struct CopyHeads {
  // Null for zeros.
  Rows from;
  Rows to;
  // The row of `from` for each row, or null if they are the same.
  const u32* sources;
  u32 heads;
  u32 width;
  u32 from_stride;
  u32 to_stride;

  DEVICE void run(const Step& /*step*/, u32 row) const {
    const Span source(from, sources ? sources[row] : row);
    const u32 eights = ceil_div(width, 8);
    EACH_ITEM(item, heads * eights) {
      const u32 head = item / eights;
      const u32 first = item % eights * 8;
      const Eight own = from.start ? source.from(head * from_stride).load(first, width) : Eight{};
      Span(to, row).from(head * to_stride).store(first, width, own);
    }
  }
};

// A stride of 0 in `other` adds the same to every row.
struct Add {
  Rows rows;
  Rows other;
  u32 width;

  DEVICE void run(const Step& /*step*/, u32 row) const {
    EACH_EIGHT(first, width) {
      Eight sum = Span(rows, row).load(first, width);
      sum.add(Span(other, row).load(first, width));
      Span(rows, row).store(first, width, sum);
    }
  }
};

struct SumParts {
  Parts parts;
  Rows to;

  DEVICE void run(const Step& /*step*/, u32 row) const {
    EACH_EIGHT(first, parts.width) Span(to, row).store(first, parts.width, parts.sum(row, first));
  }
};

// RMSNorm of each head. `to` may be `from`.
struct Norm {
  // Up to this width a head is the work of one warp. A wider one needs a whole block of 256.
  static constexpr u32 WARP_WIDTH = 512;

  Rows from;
  Rows to;
  const float* gain;
  float eps;
  u32 heads;
  u32 width;

  DEVICE void run(const Step& /*step*/, u32 row) const {
    const u32 team = width <= WARP_WIDTH ? 32 : blockDim.x;
    const u32 own = 8 * (threadIdx.x % team);
    for (u32 head = threadIdx.x / team; head < heads; head += blockDim.x / team) {
      const Span values = Span(from, row).from(head * width);
      float squares = 0.0F;
      for (u32 first = own; first < width; first += 8 * team) {
        const Eight eight = values.load(first, width);
        EACH_OF(at, 8) squares = fmaf(eight[at], eight[at], squares);
      }
      squares = team == 32 ? over_lanes(squares, Sum{}) : over_block(squares, Sum{});
      const float scale = 1.0F / sqrtf(squares / float(width) + eps);
      for (u32 first = own; first < width; first += 8 * team) {
        Eight eight = values.load(first, width);
        const Eight gains = Span(gain).load(first, width);
        EACH_OF(at, 8) eight[at] = eight[at] * scale * gains[at];
        Span(to, row).from(head * width).store(first, width, eight);
      }
    }
  }
};

// The work of one warp.
struct Centre {
  Rows rows;
  u32 width;

  DEVICE void run(const Step& /*step*/, u32 row) const {
    if (warp() > 0) return;
    const Span values(rows, row);
    float sum = 0.0F;
    for (u32 at = lane(); at < width; at += 32) sum += values[at];
    const float mean = over_lanes(sum, Sum{}) / float(width);
    for (u32 at = lane(); at < width; at += 32) values.set(at, values[at] - mean);
  }
};

struct Swiglu {
  Rows gates;
  Rows ups;
  Rows to;
  float limit;
  u32 width;

  DEVICE void run(const Step& /*step*/, u32 row) const {
    EACH_EIGHT(first, width) {
      Eight gate = Span(gates, row).load(first, width);
      const Eight up = Span(ups, row).load(first, width);
      EACH_OF(at, 8) gate[at] = swiglu(gate[at], up[at], limit);
      Span(to, row).store(first, width, gate);
    }
  }
};

struct Angles {
  const float* frequencies;
  float* to;
  u32 pairs;
  u32 group_tokens;

  DEVICE void run(const Step& step, u32 row) const {
    const u32 position = step.tokens[row].position / group_tokens * group_tokens;
    float* own = to + u64(row) * 2 * pairs;
    EACH_ITEM(at, pairs) sincosf(float(position) * frequencies[at], &own[pairs + at], &own[at]);
  }
};

struct Rope {
  Rows rows;
  Rotation rotation;
  u32 heads;
  u32 head_width;
  u32 is_interleaved;
  float direction;

  DEVICE void run(const Step& /*step*/, u32 row) const {
    const u32 pairs = rotation.pairs;
    EACH_ITEM(item, heads * pairs) {
      const Span head = Span(rows, row).from(item / pairs * head_width + rotation.first_channel);
      const u32 nth = item % pairs;
      const u32 low = is_interleaved ? 2 * nth : nth;
      const u32 high = is_interleaved ? low + 1 : low + pairs;
      const Pair turned = rotation.turn_nth({head[low], head[high]}, row, nth, direction);
      head.set(low, turned.low);
      head.set(high, turned.high);
    }
  }
};
