// Exact top-k by a radix search. It adds only integers, so no order of threads changes it.
#pragma once

#include "common.cuh"

// An integer that orders as `score` does, with ties won by the lower `index`.
DEVICE u64 sort_key_of(float score, u32 index) {
  // Adding zero turns -0.0 into 0.0, so that they tie.
  const u32 bits = __float_as_uint(score + 0.0F);
  return u64(bits >> 31 == 1 ? ~bits : bits | 1U << 31) << 32 | ~index;
}

DEVICE u32 index_of(u64 sort_key) { return ~u32(sort_key); }

DEVICE float score_of(u64 sort_key) {
  const u32 bits = u32(sort_key >> 32);
  return __uint_as_float(bits >> 31 == 1 ? bits & 0x7FFFFFFF : ~bits);
}

struct Histogram {
  // Shared memory has no native 64-bit addition.
  u32 low[256];
  u32 high[256];
  u32 members[256];
  // The sort key of a bin's member, if it has exactly one.
  u64 member[256];
  u32 found;
  u64 above_found;

  DEVICE u64 mass(u32 bin) const { return u64(high[bin]) << 32 | low[bin]; }

  DEVICE void add(u32 bin, u64 sort_key, u32 measure) {
    if (atomicAdd(&low[bin], measure) + measure < measure) atomicAdd(&high[bin], 1U);
    if (atomicAdd(&members[bin], 1U) == 0) member[bin] = sort_key;
  }

  // The work of one warp: finds the highest bin at which the mass from the top exceeds `target`.
  DEVICE void search(u64 target) {
    const u32 top = 255 - 8 * lane();
    u64 own = 0;
    for (u32 step = 0; step < 8; ++step) own += mass(top - step);
    u64 above = sum_of_lanes_before(own);
    for (u32 step = 0; step < 8; above += mass(top - step++)) {
      if (above <= target && target < above + mass(top - step)) {
        found = top - step;
        above_found = above;
      }
    }
  }
};

// Gives the sort key at which the items' measures, summed from the highest key down, first exceed
// `target`. If they never do it gives 0, whose index is NOWHERE. The whole block must call it, and
// finds one byte of the key in each round.
template <class SortKey, class Measure>
DEVICE u64 sort_key_at_mass(u32 count, SortKey sort_key, Measure measure, u64 target) {
  __shared__ Histogram bins;
  u64 prefix = 0;
  for (u32 shift = 56;; shift -= 8) {
    __syncthreads();
    EACH_ITEM(bin, 256) bins.low[bin] = bins.high[bin] = bins.members[bin] = 0;
    if (threadIdx.x == 0) bins.found = NOWHERE;
    __syncthreads();
    EACH_ITEM(item, count) {
      const u64 own = sort_key(item);
      const u32 weight = own >> shift >> 8 == prefix ? measure(item) : 0;
      if (weight > 0) bins.add(u32(own >> shift) & 0xFF, own, weight);
    }
    __syncthreads();
    if (warp() == 0) bins.search(target);
    __syncthreads();
    if (bins.found == NOWHERE) return 0;
    if (bins.members[bins.found] == 1 || shift == 0) return bins.member[bins.found];
    prefix = prefix << 8 | bins.found;
    target -= bins.above_found;
  }
}

// The `wanted`th highest sort key. `wanted` must be from 1 to `count`.
template <class SortKey>
DEVICE u64 kth_sort_key(u32 count, SortKey sort_key, u32 wanted) {
  return sort_key_at_mass(
      count, sort_key, [](u32) { return 1U; }, wanted - 1);
}
