// What a warp does together, with the fragment layouts of NVIDIA's PTX manual. In lane `4 * g + t`,
// with E elements to a register:
//
//   A, register r, element i: row g + 8 * (r % 2), depth 4 * E * (r / 2) + E * t + i
//   B, register r, element i: column g,            depth 4 * E * r + E * t + i
//   sums, value i:            row g + 8 * (i / 2), column 2 * t + i % 2
#include <immintrin.h>

#include "grid.h"

namespace emulator {
namespace {

using Lanes = Operands* const (&)[32];

float power_of_two(int exponent) { return __uint_as_float(u32(exponent + 127) << 23); }

template <u32 MANTISSA_BITS, int BIAS>
float magnitude_of(u32 code) {
  const int exponent = int(code >> MANTISSA_BITS);
  const u32 mantissa = code % (1 << MANTISSA_BITS) + (exponent > 0 ? 1 << MANTISSA_BITS : 0);
  return float(mantissa) * power_of_two((exponent > 0 ? exponent : 1) - BIAS - int(MANTISSA_BITS));
}

// The code of the nearest magnitude, and of two the even one.
template <u32 MANTISSA_BITS, int BIAS>
u32 nearest(float value, u32 largest) {
  const auto of = magnitude_of<MANTISSA_BITS, BIAS>;
  const float magnitude = __builtin_fabsf(value);
  u32 code = 0;
  for (u32 bit = 64; bit > 0; bit /= 2) {
    if (code + bit <= largest && of(code + bit) <= magnitude) code += bit;
  }
  const float middle = (of(code) + of(code + 1)) / 2;
  return code + (code < largest && (magnitude > middle || (magnitude == middle && code % 2 == 1)));
}

float from_bf16(u32 bits) { return __uint_as_float(bits << 16); }
[[gnu::target("f16c")]] float from_f16(u32 bits) { return _cvtsh_ss(u16(bits)); }
float from_e2m1(u32 bits) { return magnitude_of<1, 1>(bits & 7) * (bits & 8 ? -1.0F : 1.0F); }
float from_spread_e2m1(u32 bits) { return from_e2m1(bits >> 2); }

float from_e4m3(u32 bits) {
  if ((bits & 0x7F) == 0x7F) return __builtin_nanf("");
  return magnitude_of<3, 7>(bits & 0x7F) * (bits & 0x80 ? -1.0F : 1.0F);
}

float no_scale(u32 /*scales*/, u32 /*depth*/) { return 1.0F; }

float e8m0_scale(u32 scales, u32 /*depth*/) {
  return (scales & 0xFF) == 0xFF ? __builtin_nanf("") : power_of_two(int(scales & 0xFF) - 127);
}

template <u32 BITS, float DECODE_A(u32), float DECODE_B(u32), float SCALE(u32, u32)>
void multiply(Lanes lanes) {
  using Row = float __attribute__((vector_size(32)));
  constexpr u32 E = 32 / BITS;
  float a[16][8 * E];
  Row b[8 * E];
  for (u32 lane = 0; lane < 32; ++lane) {
    const u32 g = lane / 4;
#pragma GCC unroll 32
    for (u32 at = 0; at < 4 * E; ++at) {
      const u32 r = at / E;
      const u32 own = E * (lane % 4) + at % E;
      const u32 a_depth = 4 * E * (r / 2) + own;
      a[g + 8 * (r % 2)][a_depth] = DECODE_A(lanes[lane]->a[r] >> at % E * BITS) *
                                    SCALE(lanes[4 * g + r % 2]->scales[0], a_depth);
      if (r >= 2) continue;
      b[4 * E * r + own][g] = DECODE_B(lanes[lane]->b[r] >> at % E * BITS) *
                              SCALE(lanes[4 * g]->scales[1], 4 * E * r + own);
    }
  }
  Row products[16] = {};
  for (u32 depth = 0; depth < 8 * E; ++depth) {
    for (u32 row = 0; row < 16; ++row) products[row] += a[row][depth] * b[depth];
  }
  for (u32 lane = 0; lane < 32; ++lane) {
    for (u32 at = 0; at < 4; ++at) {
      lanes[lane]->sums[at] += products[lane / 4 + 8 * (at / 2)][2 * (lane % 4) + at % 2];
    }
  }
}

const char* load(Lanes lanes, bool transposed) {
  for (u32 lane = 0; lane < 32; ++lane) {
    if (u64(lanes[lane]->row) % 16 != 0) return "a matrix row in shared memory is not aligned";
    const u32 g = lane / 4;
    const u32 pair = 2 * (lane % 4);
    for (u32 square = 0; square < 4; ++square) {
      const auto at = [&](u32 row, u32 column) -> u32 {
        return static_cast<const u16*>(lanes[8 * square + row]->row)[column];
      };
      lanes[lane]->a[square] =
          transposed ? at(pair, g) | at(pair + 1, g) << 16 : at(g, pair) | at(g, pair + 1) << 16;
    }
  }
  return nullptr;
}

}  // namespace

u32 to_e4m3(float value) {
  if (__builtin_isnan(value)) return 0x7F;
  return nearest<3, 7>(value, 0x7E) | __float_as_uint(value) >> 31 << 7;
}

[[gnu::target("f16c")]] u32 to_f16(float value) { return _cvtss_sh(value, 0); }

const char* compute(Collective collective, Lanes lanes) {
  switch (collective) {
    case Collective::Shuffle:
      for (Operands* lane : lanes) lane->a[0] = lanes[lane->b[1] % 32]->b[0];
      break;
    case Collective::Sync:
      break;
    case Collective::Load:
    case Collective::LoadTransposed:
      return load(lanes, collective == Collective::LoadTransposed);
    case Collective::Bf16:
      multiply<16, from_bf16, from_bf16, no_scale>(lanes);
      break;
    case Collective::F16:
      multiply<16, from_f16, from_f16, no_scale>(lanes);
      break;
    case Collective::Fp8:
      multiply<8, from_e4m3, from_e4m3, e8m0_scale>(lanes);
      break;
    case Collective::MxFp4:
      multiply<8, from_spread_e2m1, from_e4m3, e8m0_scale>(lanes);
      break;
  }
  return nullptr;
}

}  // namespace emulator
