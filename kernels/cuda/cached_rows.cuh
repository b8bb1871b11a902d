// Cached rows to and from their format, byte for byte as on the CPU.
#pragma once

#include "activations.cuh"

constexpr u32 FP8_GROUP = 64;

// An fp8 row's tail may begin at an odd address.
DEVICE void store_bf16(u8* to, float value) {
  const u32 bits = bf16_pair(value, 0.0F);
  to[0] = u8(bits);
  to[1] = u8(bits >> 8);
}

DEVICE float load_bf16(const u8* from) { return low_bf16(from[0] | u32(from[1]) << 8); }

// The work of one warp.
DEVICE void encode_row(const RowFormat& format, const Span& row, u8* to) {
  const u32 packed = format.dtype == CACHE_FP8 ? format.width - format.bf16_tail : 0;
  for (u32 channel = packed + lane(); channel < format.width; channel += 32) {
    if (format.dtype == CACHE_F32) {
      reinterpret_cast<float*>(to)[channel] = row[channel];
    } else {
      store_bf16(to + packed + 2 * (channel - packed), row[channel]);
    }
  }
  if (format.dtype != CACHE_FP8) return;

  const u32 scales = packed + 2 * format.bf16_tail;
  const u32 groups = ceil_div(packed, FP8_GROUP);
  for (u32 group = 0; group < groups; ++group) {
    const u32 first = group * FP8_GROUP + 2 * lane();
    const float low = first < packed ? row[first] : 0.0F;
    const float high = first + 1 < packed ? row[first + 1] : 0.0F;
    const u32 own =
        larger(larger(magnitude_bits(low), magnitude_bits(high)), magnitude_bits(1e-4F));
    const u32 scale = scale_for(over_lanes(own, Max{}), 448.0F);
    const u32 codes = scale == 255 ? 0 : e4m3_pair(low / e8m0(scale), high / e8m0(scale));
    if (first < packed) to[first] = u8(codes);
    if (first + 1 < packed) to[first + 1] = u8(codes >> 8);
    if (lane() == 0) to[scales + group] = u8(scale);
  }
  if (scales + groups + lane() < format.bytes) to[scales + groups + lane()] = 0;
}

DEVICE float decode_channel(const RowFormat& format, const u8* row, u32 channel) {
  if (channel >= format.width) return 0.0F;
  if (format.dtype == CACHE_F32) return reinterpret_cast<const float*>(row)[channel];
  const u32 packed = format.dtype == CACHE_FP8 ? format.width - format.bf16_tail : 0;
  if (channel >= packed) return load_bf16(row + packed + 2 * (channel - packed));
  // A group that was not finite is stored as zeros under an infinite scale, which makes NaN.
  return e4m3(row[channel]) * e8m0(row[packed + 2 * format.bf16_tail + channel / FP8_GROUP]);
}

// Whether the eight channels from `first` lie in the row just as `decode_eight` gives them.
DEVICE bool is_ready(const RowFormat& format, const u8* row, u32 first) {
  return format.dtype == CACHE_BF16 && first + 8 <= format.width && u64(row) % 16 == 0;
}

// Whether the eight channels from `first` are all E4M3 codes.
DEVICE bool is_packed(const RowFormat& format, u32 first) {
  return format.dtype == CACHE_FP8 && first + 8 + format.bf16_tail <= format.width;
}

DEVICE Quad unpack_eight(const RowFormat& format, const u8* row, u32 first) {
  const u32 scale = e8m0_twice(row[format.width + format.bf16_tail + first / FP8_GROUP]);
  const u32* codes = reinterpret_cast<const u32*>(row + first);
  Quad pairs;
  EACH_OF(at, 4) pairs[at] = multiply_bf16_pairs(widen_e4m3(codes[at / 2], at % 2), scale);
  return pairs;
}

DEVICE u32 decode_pair(const RowFormat& format, const u8* row, u32 first) {
  return bf16_pair(decode_channel(format, row, first), decode_channel(format, row, first + 1));
}

// Eight channels as bf16, from a multiple of eight. Those beyond the row are zero.
DEVICE Quad decode_eight(const RowFormat& format, const u8* row, u32 first) {
  if (is_ready(format, row, first)) return *reinterpret_cast<const Quad*>(row + 2 * first);
  if (is_packed(format, first)) return unpack_eight(format, row, first);
  Quad pairs;
  EACH_OF(at, 4) pairs[at] = decode_pair(format, row, first + 2 * at);
  return pairs;
}
