// What a kernel sees of the emulated GPU. It takes the place of `cuda/ptx.cuh`.
#ifndef BATON_PTX
#define BATON_PTX

#include "../cuda/types.cuh"

namespace emulator {

struct Extent {
  u32 x, y, z;
};

// What a whole warp does together.
enum class Collective { Shuffle, Sync, Load, LoadTransposed, Bf16, F16, Fp8, MxFp4 };

// One lane's side of a collective. Its result replaces `a`, or is added to `sums`.
struct Operands {
  Quad a;
  u32 b[2];
  u32 scales[2];
  float* sums;
  const void* row;
};

#ifdef EMULATED_MODULE
// A module has no variables but its `__shared__` ones, so they are all of its zeroed section.
// NOLINTNEXTLINE(bugprone-reserved-identifier): the names are the linker's.
extern "C" u8 __bss_start[], _end[];
#define EMULATED_STATICS __bss_start, _end
#else
#define EMULATED_STATICS nullptr, nullptr
#endif

struct Kernel {
  void (*call)(void* const* arguments);
  u32 most_threads;
  u32 arguments;
  u32 argument_bytes[16];
  // Its module's `__shared__` variables, which each block finds poisoned.
  u8* statics;
  u8* statics_end;
};

extern u8* dynamic_shared;

void join(Collective collective, Operands& operands);
void barrier();
void start_copy(void* to, const void* from, u32 bytes);
void group_copies();
void finish_copies(u32 later_groups);
u32 to_e4m3(float value);
u32 to_f16(float value);

template <class... Arguments>
struct Caller {
  template <auto body, class... Taken>
  static void call(void* const* /*rest*/, const Taken&... taken) {
    body(taken...);
  }
};

template <class First, class... Rest>
struct Caller<First, Rest...> {
  template <auto body, class... Taken>
  static void call(void* const* rest, const Taken&... taken) {
    Caller<Rest...>::template call<body>(rest + 1, taken..., *static_cast<const First*>(*rest));
  }
};

template <class First, class... Rest>
struct Caller<const First&, Rest...> : Caller<First, Rest...> {};

template <auto body, class... Arguments>
constexpr Kernel describe(void (* /*signature*/)(Arguments...), u32 most_threads) {
  return {[](void* const* arguments) { Caller<Arguments...>::template call<body>(arguments); },
          most_threads,
          sizeof...(Arguments),
          // NOLINTNEXTLINE(bugprone-sizeof-expression): some arguments are pointers.
          {sizeof(Arguments)...},
          EMULATED_STATICS};
}

}  // namespace emulator

extern emulator::Extent threadIdx, blockIdx, blockDim, gridDim;

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.

// Blocks run one after another, so they can all have the same shared memory.
#define __shared__ static
#define DEVICE inline
#define IN_PLACE(type) const type&
#define KERNEL(name, threads, ...)                                                 \
  static void name##_body(__VA_ARGS__);                                            \
  extern "C" [[gnu::visibility("default")]] const emulator::Kernel kernel_##name = \
      emulator::describe<name##_body>(name##_body, threads);                       \
  static void name##_body(__VA_ARGS__)

extern "C" {
float expf(float);
float exp2f(float);
float logf(float);
float log1pf(float);
float rintf(float);
float sqrtf(float);
float fmaf(float, float, float);
double ceil(double);
void sincosf(float, float*, float*);
}

inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }

inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
  const auto byte = [&](u32 at) {
    return (u32((u64(high) << 32 | low) >> 8 * (selectors >> 4 * at & 7)) & 0xFF) << 8 * at;
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

inline void __syncthreads() { emulator::barrier(); }
inline void __threadfence() {}

inline void __syncwarp() {
  emulator::Operands nothing{};
  emulator::join(emulator::Collective::Sync, nothing);
}

// NOLINTEND(bugprone-reserved-identifier)

// Threads take turns only at barriers and collectives.
inline u32 atomicAdd(u32* to, u32 more) { return (*to += more) - more; }

inline u8* dynamic_shared() { return emulator::dynamic_shared; }

inline u32 shuffle(u32 value, u32 lane) {
  emulator::Operands own;
  own.b[0] = value;
  own.b[1] = lane;
  emulator::join(emulator::Collective::Shuffle, own);
  return own.a[0];
}

inline void overlap_with_next_launch() {}
inline u32 opaque(u32 value) { return value; }
inline void copy_async(void* to, const void* from) { emulator::start_copy(to, from, 16); }
inline void copy_word_async(void* to, const void* from) { emulator::start_copy(to, from, 4); }
using emulator::group_copies;

template <u32 LATER>
inline void await_copies() {
  emulator::finish_copies(LATER);
}

inline float power_of_two(float exponent) { return exp2f(exponent); }

inline u32 extend_signs(u32 first, u32 low, u32 second, u32 high) {
  const auto extend = [](u32 word, u32 at) { return u32(int(word << (24 - 8 * at)) >> 24); };
  return (extend(first, low) & 0xFFFF) | extend(second, high) << 16;
}

template <emulator::Collective KIND>
inline Quad emulated_load(const void* row) {
  emulator::Operands own;
  own.row = row;
  emulator::join(KIND, own);
  return own.a;
}

template <emulator::Collective KIND>
inline void emulated_mma(float (&sums)[4], Quad a, u32 b0, u32 b1, u32 a_scales, u32 b_scales) {
  emulator::Operands own = {a, {b0, b1}, {a_scales, b_scales}, sums, nullptr};
  emulator::join(KIND, own);
}

constexpr auto load_squares = emulated_load<emulator::Collective::Load>;
constexpr auto load_squares_transposed = emulated_load<emulator::Collective::LoadTransposed>;
constexpr auto mma_fp8 = emulated_mma<emulator::Collective::Fp8>;
constexpr auto mma_mxfp4 = emulated_mma<emulator::Collective::MxFp4>;

inline void mma_bf16(float (&sums)[4], Quad a, u32 b0, u32 b1) {
  emulated_mma<emulator::Collective::Bf16>(sums, a, b0, b1, 0, 0);
}

inline void mma_f16(float (&sums)[4], Quad a, u32 b0, u32 b1) {
  emulated_mma<emulator::Collective::F16>(sums, a, b0, b1, 0, 0);
}

inline u32 f16_pair(float low, float high) {
  return emulator::to_f16(low) | emulator::to_f16(high) << 16;
}

inline u32 bf16_pair(float low, float high) {
  const auto narrow = [](float value) {
    const u32 bits = __float_as_uint(value);
    return __builtin_isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return narrow(low) | narrow(high) << 16;
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 890
#define HAS_E4M3_CONVERSION
inline u32 e4m3_pair(float low, float high) {
  return emulator::to_e4m3(low) | emulator::to_e4m3(high) << 8;
}
#endif

inline u32 multiply_bf16_pairs(u32 a, u32 b) {
  // In f64 no bf16 is subnormal, which would be slow, and every product is exact.
  const auto product = [](u32 x, u32 y) {
    volatile const double wide = __uint_as_float(x);
    return float(wide * __uint_as_float(y));
  };
  return bf16_pair(product(a << 16, b << 16), product(a & 0xFFFF0000, b & 0xFFFF0000));
}

#endif
