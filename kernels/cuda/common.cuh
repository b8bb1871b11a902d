// Number formats, and sums over a warp or a block whose order is fixed.
#pragma once

#include "ptx.cuh"

constexpr float LOWEST = -3.40282347e38F;
constexpr u32 INFINITE_BITS = 0x7F800000;

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 warp() { return threadIdx.x / 32; }
constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

template <class T>
DEVICE T smaller(T a, T b) {
  return b < a ? b : a;
}

// The larger of the two, or `most` if `value` is NaN.
template <class T>
DEVICE T larger(T most, T value) {
  return value > most ? value : most;
}

DEVICE float not_a_number() { return __uint_as_float(0x7FC00000); }
// Orders as the magnitude does, with NaN above infinity.
DEVICE u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7FFFFFFF; }
DEVICE bool is_nan(float value) { return magnitude_bits(value) > INFINITE_BITS; }
DEVICE float sigmoid(float x) { return 1.0F / (1.0F + expf(-x)); }

DEVICE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xFFFF0000); }
DEVICE float rounded(float value) { return low_bf16(bf16_pair(value, 0.0F)); }
DEVICE float e8m0(u32 code) { return __uint_as_float(code << 23); }
DEVICE u32 e8m0_twice(u32 code) { return code * 0x00800080; }

// The pair of bf16 factors that makes up for the bias of E4M3's exponent.
constexpr u32 E4M3_BIAS = (127 + 120) * 0x00800080;

// Moves the fields of codes `2 * pair` and the next to those of two bf16, which are then too small
// by 2^120 or 2^126.
DEVICE u32 spread_e4m3(u32 codes, u32 pair) {
  return extend_signs(codes, 2 * pair, codes, 2 * pair + 1) << 4 & 0x87F087F0;
}

DEVICE u32 spread_e2m1(u32 codes, u32 pair) {
  return extend_signs(codes << 4, pair, codes, pair) << 2 & 0x81C081C0;
}

DEVICE u32 widen_e4m3(u32 codes, u32 pair) {
  return multiply_bf16_pairs(spread_e4m3(codes, pair), E4M3_BIAS);
}

DEVICE float e4m3(u32 code) { return low_bf16(widen_e4m3(code, 0)); }

// The code of the nearest E4M3 number, ties to even, saturating at 448.
DEVICE u32 to_e4m3(float value) {
  if (is_nan(value)) return 0x7F;
  const u32 magnitude = smaller(magnitude_bits(value), magnitude_bits(448.0F));
  const u32 normal = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - (120 << 3);
  const u32 subnormal = u32(rintf(__uint_as_float(magnitude) * 512.0F));
  return (magnitude >= 121 << 23 ? normal : subnormal) | __float_as_uint(value) >> 31 << 7;
}

#ifndef HAS_E4M3_CONVERSION
DEVICE u32 e4m3_pair(float low, float high) { return to_e4m3(low) | to_e4m3(high) << 8; }
#endif

// The E8M0 code of the least power of two that brings a magnitude within `limit`.
DEVICE u32 scale_for(u32 magnitude, float limit) {
  if (magnitude >= INFINITE_BITS) return 255;
  return ceil_div(__float_as_uint(__uint_as_float(magnitude) / limit), 1 << 23);
}

DEVICE float shuffle(float value, u32 from) {
  return __uint_as_float(shuffle(__float_as_uint(value), from));
}

DEVICE u64 shuffle(u64 value, u32 from) {
  return u64(shuffle(u32(value >> 32), from)) << 32 | shuffle(u32(value), from);
}

struct Sum {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return larger(a, b);
  }
};

// Gives each of `LANES` neighbouring lanes the reduction of their values.
template <u32 LANES = 32, class T, class Merge>
DEVICE T over_lanes(T value, Merge merge) {
#pragma unroll
  for (u32 apart = LANES / 2; apart > 0; apart /= 2) {
    value = merge(value, shuffle(value, lane() ^ apart));
  }
  return value;
}

template <class T, class Merge>
DEVICE T over_block(T value, Merge merge) {
  __shared__ T of_warps[32];
  value = over_lanes(value, merge);
  if (lane() == 0) of_warps[warp()] = value;
  __syncthreads();
  value = of_warps[0];
  for (u32 other = 1; other < blockDim.x / 32; ++other) value = merge(value, of_warps[other]);
  __syncthreads();
  return value;
}

template <class T>
DEVICE T sum_of_lanes_before(T value) {
  T through = value;
#pragma unroll
  for (u32 apart = 1; apart < 32; apart *= 2) {
    const T before = shuffle(through, (lane() - apart) % 32);
    through += lane() >= apart ? before : 0;
  }
  return through - value;
}

// An exclusive prefix sum over the block, starting from `total`, to which it then adds all values.
DEVICE u32 take_places(u32 value, u32& total) {
  __shared__ u32 of_warps[32];
  u32 before = total + sum_of_lanes_before(value);
  if (lane() == 31) of_warps[warp()] = before - total + value;
  __syncthreads();
  for (u32 other = 0; other < blockDim.x / 32; ++other) {
    before += other < warp() ? of_warps[other] : 0;
    total += of_warps[other];
  }
  __syncthreads();
  return before;
}

// Whether this is the last of `blocks` blocks to come here, which then sees what the others have
// written. `arrivals` starts as zero, and is left so.
DEVICE bool is_last_to_arrive(u32* arrivals, u32 blocks) {
  __shared__ bool is_last;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    is_last = atomicAdd(arrivals, 1U) == blocks - 1;
    if (is_last) *arrivals = 0;
  }
  __syncthreads();
  __threadfence();
  return is_last;
}

// Gives `visit` the first row and the length of each sequence's stretch of some rows. The whole
// block must call it.
template <class Visit>
DEVICE void each_sequence(const Step& step, u32 row, u32 end_row, Visit visit) {
  while (row < end_row && !step.tokens[row].is_idle()) {
    visit(row, smaller(end_row, step.tokens[row].end_row) - row);
    __syncthreads();
    row = step.tokens[row].end_row;
  }
}

// Visits the channels of a row that fall to this thread. A row's blocks lie along y.
#define EACH_CHANNEL(channel, width)                                             \
  for (u32 channel = blockIdx.y * blockDim.x + threadIdx.x; (channel) < (width); \
       (channel) += gridDim.y * blockDim.x)

// Visits the items that fall to this thread, where one block has them all.
#define EACH_ITEM(item, count) for (u32 item = threadIdx.x; (item) < (count); (item) += blockDim.x)

// A loop that is unrolled, so that the arrays which it indexes stay in registers.
#define EACH_OF(at, count) _Pragma("unroll") for (u32 at = 0; (at) < (count); ++(at))
