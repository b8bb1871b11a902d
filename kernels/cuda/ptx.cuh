// Everything that only a GPU can do. The emulator has its own version of this file, and of no
// other.
#ifndef BATON_PTX
#define BATON_PTX

#include "types.cuh"

#define DEVICE __device__ __forceinline__
// Asking for one resident block keeps the compiler from spilling to fit more.
#define KERNEL(name, threads, ...) \
  extern "C" __global__ void __launch_bounds__(threads, 1) name(__VA_ARGS__)
// A parameter that is read in place, so that it can be indexed without a copy.
#define IN_PLACE(type) const __grid_constant__ type

DEVICE u8* dynamic_shared() {
  extern __shared__ Quad dynamic[];
  return reinterpret_cast<u8*>(dynamic);
}

// The value of the lane whose number is `lane`. The whole warp must take part.
DEVICE u32 shuffle(u32 value, u32 lane) { return __shfl_sync(~0U, value, lane); }

// Lets the next kernel start, and waits for the one before. Only sm_90 and later can overlap them.
DEVICE void overlap_with_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// Keeps the compiler from reusing what it has worked out from `value` before.
DEVICE u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts a copy of 16 bytes, which has landed only after `await_copies`.
DEVICE void copy_async(void* to_shared, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to_shared)),
               "l"(from)
               : "memory");
}

DEVICE void copy_word_async(void* to_shared, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to_shared)),
               "l"(from)
               : "memory");
}

// Makes a group of the copies that this thread has started since the last one.
DEVICE void group_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the `LATER` latest.
template <u32 LATER>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LATER) : "memory");
}

// Byte `low` of `first` and byte `high` of `second`, each extended by its sign to 16 bits.
DEVICE u32 extend_signs(u32 first, u32 low, u32 second, u32 high) {
  u32 pair;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(pair)
      : "r"(first), "r"(second), "r"(low * 0x0011 + high * 0x1100 + 0xC480));
  return pair;
}

// Four squares of 8 by 8 bf16. Lane `8 * square + row` names a row.
DEVICE Quad load_squares(const void* row) {
  Quad value;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(value[0]), "=r"(value[1]), "=r"(value[2]), "=r"(value[3])
               : "r"(shared_address(row))
               : "memory");
  return value;
}

DEVICE Quad load_squares_transposed(const void* row) {
  Quad value;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(value[0]), "=r"(value[1]), "=r"(value[2]), "=r"(value[3])
               : "r"(shared_address(row))
               : "memory");
  return value;
}

// Good to about two units in the last place.
DEVICE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// Conversions round to the nearest, ties to even, and put their first argument in the low bits.
DEVICE u32 bf16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 f16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#if __CUDA_ARCH__ >= 890
#define HAS_E4M3_CONVERSION
DEVICE u32 e4m3_pair(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

DEVICE u32 multiply_bf16_pairs(u32 a, u32 b) {
  u32 product;
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
  // Older GPUs have only the fused form. Adding a negative zero changes no product.
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000U));
#endif
  return product;
}

// `sums += a · b`, with 16 rows, 8 columns and a depth of 16.
#define MMA(name, types)                                                                \
  DEVICE void name(float(&sums)[4], Quad a, u32 b0, u32 b1) {                           \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types                         \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));       \
  }

MMA(mma_bf16, "bf16.bf16")
MMA(mma_f16, "f16.f16")

// The rest exists only on sm_120a.

// Lane `4 * g + t` gives the scales of row `g + 8 * t` if `t` is 0 or 1, and of column `g` if it is
// 0.
#define SCALED_MMA(name, instruction)                                                           \
  DEVICE void name(float(&sums)[4], Quad a, u32 b0, u32 b1, u32 a_scales, u32 b_scales) {       \
    asm volatile("mma.sync.aligned." instruction                                                \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, "            \
                 "%10, {0, 0}, %11, {0, 0};"                                                    \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(a_scales), \
                   "r"(b_scales));                                                              \
  }

SCALED_MMA(mma_fp8,
           "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X"
           ".f32.e4m3.e4m3.f32.ue8m0")
// Each E2M1 code has a byte of its own, in which it is shifted left by two.
SCALED_MMA(mma_mxfp4,
           "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X"
           ".f32.e2m1.e4m3.f32.ue8m0")

#endif
