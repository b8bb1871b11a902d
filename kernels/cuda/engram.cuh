// Engram's passes over the rows that the host has looked up.
#pragma once

#include "streams.cuh"

// Each token has `width` E4M3 codes, and then an E8M0 scale for each 32. An idle row has none.
struct Widen {
  const u8* from;
  Rows to;
  u32 width;

  DEVICE void run(const Step& step, u32 row) const {
    const u8* codes = from + u64(row) * (width + width / 32);
    EACH_EIGHT(first, width) {
      Eight eight{};
      if (!step.tokens[row].is_idle()) {
        const u32 scale = codes[width + first / 32];
        EACH_OF(at, 8) {
          const u32 code = codes[first + at];
          eight[at] =
              (code & 0x7F) == 0x7F || scale == 255 ? not_a_number() : e4m3(code) * e8m0(scale);
        }
      }
      Span(to, row).store(first, width, eight);
    }
  }
};

// Each stream takes as much of the value as it matches its key. A warp to a stream.
struct AddGated {
  Streams streams;
  // The keys, and then the value.
  Rows found;
  const float* gains[2];
  float eps;

  DEVICE float gate(Span stream, Span key, u32 first_gain) const {
    float product = 0.0F;
    float squares[2] = {};
    for (u32 at = lane(); at < streams.width; at += 32) {
      const float gain = gains[0][first_gain + at] * gains[1][first_gain + at];
      product = fmaf(gain * stream[at], key[at], product);
      squares[0] = fmaf(stream[at], stream[at], squares[0]);
      squares[1] = fmaf(key[at], key[at], squares[1]);
    }
    const float width = float(streams.width);
    product = over_lanes(product, Sum{}) / sqrtf(width);
    EACH_OF(at, 2) product /= sqrtf(over_lanes(squares[at], Sum{}) / width + eps);
    const float root = sqrtf(larger(__uint_as_float(magnitude_bits(product)), 1e-6F));
    return sigmoid(product < 0.0F ? -root : root);
  }

  DEVICE void run(const Step& /*step*/, u32 row) const {
    const u32 width = streams.width;
    const Span value = Span(found, row).from(streams.count * width);
    for (u32 nth = warp(); nth < streams.count; nth += blockDim.x / 32) {
      const Span stream = streams.of(row, nth);
      const float share = gate(stream, Span(found, row).from(nth * width), nth * width);
      for (u32 at = lane(); at < width; at += 32)
        stream.set(at, fmaf(value[at], share, stream[at]));
    }
  }
};
