// Rows of activations, which are f32 or bf16 in memory and always f32 in registers.
#pragma once

#include "common.cuh"

// Visits the first of each eight channels that fall to this thread, where one block has a row.
#define EACH_EIGHT(first, width) \
  for (u32 first = 8 * threadIdx.x; (first) < (width); (first) += 8 * blockDim.x)

struct alignas(8) Pair {
  float low;
  float high;

  DEVICE u32 as_bf16() const { return bf16_pair(low, high); }
};

struct Eight {
  float values[8];

  DEVICE float& operator[](u32 at) { return values[at]; }
  DEVICE float operator[](u32 at) const { return values[at]; }

  DEVICE void add(const Eight& other, float factor = 1.0F) {
    EACH_OF(at, 8) values[at] = fmaf(other[at], factor, values[at]);
  }

  DEVICE Quad as_bf16() const {
    Quad pairs;
    EACH_OF(at, 4) pairs[at] = bf16_pair(values[2 * at], values[2 * at + 1]);
    return pairs;
  }
};

// One row, from some channel on. Where a `width` is given, channels beyond it read as zero and are
// not written.
struct Span {
  u8* start;
  bool is_rounded;

  DEVICE Span(const Rows& rows, u64 row) : start(rows.start), is_rounded(rows.is_rounded != 0) {
    start = place(row * rows.stride);
  }

  DEVICE explicit Span(const float* values)
      : start(reinterpret_cast<u8*>(const_cast<float*>(values))), is_rounded(false) {}

  DEVICE u8* place(u64 channel) const { return start + channel * (is_rounded ? 2 : 4); }

  DEVICE Span from(u32 channel) const {
    Span rest = *this;
    rest.start = place(channel);
    return rest;
  }

  DEVICE float operator[](u32 channel) const {
    return is_rounded ? low_bf16(*reinterpret_cast<const u16*>(place(channel)))
                      : *reinterpret_cast<const float*>(place(channel));
  }

  DEVICE void set(u32 channel, float value) const {
    if (is_rounded) {
      *reinterpret_cast<u16*>(place(channel)) = u16(bf16_pair(value, 0.0F));
    } else {
      *reinterpret_cast<float*>(place(channel)) = value;
    }
  }

  // For an even channel of one of a row's heads, which are WIDTH wide.
  template <u32 WIDTH>
  DEVICE Pair pair(u32 first) const {
    if (first >= WIDTH) return {};
    if (WIDTH % 2 == 1 || !is_rounded) {
      return {(*this)[first], first + 1 < WIDTH ? (*this)[first + 1] : 0.0F};
    }
    const u32 both = *reinterpret_cast<const u32*>(place(first));
    return {low_bf16(both), high_bf16(both)};
  }

  template <u32 WIDTH>
  DEVICE void set_pair(u32 first, Pair pair) const {
    if (WIDTH % 2 == 0 && is_rounded) {
      *reinterpret_cast<u32*>(place(first)) = pair.as_bf16();
      return;
    }
    set(first, pair.low);
    if (first + 1 < WIDTH) set(first + 1, pair.high);
  }

  DEVICE bool has_quads_at(u32 first, u32 width) const {
    return first + 8 <= width && u64(place(first)) % 16 == 0;
  }

  DEVICE Eight load(u32 first, u32 width) const {
    Eight eight;
    if (!has_quads_at(first, width)) {
      EACH_OF(at, 8) eight[at] = first + at < width ? (*this)[first + at] : 0.0F;
      return eight;
    }
    const Quad* from = reinterpret_cast<const Quad*>(place(first));
    if (is_rounded) {
      const Quad pairs = from[0];
      EACH_OF(at, 8) eight[at] = at % 2 == 0 ? low_bf16(pairs[at / 2]) : high_bf16(pairs[at / 2]);
    } else {
      const Quad quads[2] = {from[0], from[1]};
      EACH_OF(at, 8) eight[at] = __uint_as_float(quads[at / 4][at % 4]);
    }
    return eight;
  }

  DEVICE void store(u32 first, u32 width, const Eight& eight) const {
    if (!has_quads_at(first, width)) {
      EACH_OF(at, 8) {
        if (first + at < width) set(first + at, eight[at]);
      }
      return;
    }
    Quad* to = reinterpret_cast<Quad*>(place(first));
    if (is_rounded) {
      to[0] = eight.as_bf16();
      return;
    }
    EACH_OF(half, 2) {
      Quad quad;
      EACH_OF(at, 4) quad[at] = __float_as_uint(eight[4 * half + at]);
      to[half] = quad;
    }
  }
};

// RoPE for the `pairs` pairs of a head that begin at `first_channel`. With no pairs it does
// nothing.
struct Rotation {
  // Each row's cosines, and then its sines.
  const float* angles;
  u32 pairs;
  u32 first_channel;

  DEVICE Pair turn_nth(Pair pair, u32 row, u32 nth, float direction) const {
    const float cos = angles[u64(row) * 2 * pairs + nth];
    const float sin = angles[u64(row) * 2 * pairs + pairs + nth] * direction;
    return {pair.low * cos - pair.high * sin, pair.low * sin + pair.high * cos};
  }

  // For `channel` and the next, where neighbours are paired and both channels here are even.
  DEVICE Pair turn(Pair pair, u32 row, u32 channel, float direction = 1.0F) const {
    const u32 nth = (channel - first_channel) / 2;
    return nth < pairs ? turn_nth(pair, row, nth, direction) : pair;
  }
};

// The terms of a sum: `count` parts of each row side by side, from each of `ranks`.
struct Parts {
  Rows rows;
  u32 ranks;
  u32 rows_per_rank;
  u32 count;
  u32 width;

  // A sum of several rounded terms is rounded, as it is when it crosses between GPUs.
  DEVICE Eight sum(u32 row, u32 first) const {
    Eight total{};
    for (u32 rank = 0; rank < ranks; ++rank) {
      const Span own(rows, u64(rank) * rows_per_rank + row);
      for (u32 part = 0; part < count; ++part) total.add(own.from(part * width).load(first, width));
    }
    if (ranks * count > 1 && rows.is_rounded != 0) {
      EACH_OF(at, 8) total[at] = rounded(total[at]);
    }
    return total;
  }
};

// These comparisons let a NaN through.
DEVICE float swiglu(float gate, float up, float limit) {
  gate = smaller(gate, limit);
  return gate * sigmoid(gate) * larger(smaller(up, limit), -limit);
}
