//! [`Simd`] for x86-64. Holding an `Avx2` or `Avx512` proves that the processor has it.
#![allow(unsafe_code)]

use std::arch::x86_64::{__m256, __m512, _MM_HINT_T0, _MM_HINT_T1, _mm_prefetch, _mm256_cvtph_ps};

use bytemuck::{bytes_of, cast};

use super::simd::{E4M3_IN_F16, Simd, first};
use crate::weights::E2M1;

pulp::simd_type!({
    pub struct Avx2 {
        pub sse2: f!("sse2"),
        pub ssse3: f!("ssse3"),
        pub avx: f!("avx"),
        pub avx2: f!("avx2"),
        pub fma: f!("fma"),
        pub f16c: f!("f16c"),
    }

    pub struct Avx512 {
        pub avx: f!("avx"),
        pub avx2: f!("avx2"),
        pub fma: f!("fma"),
        pub avx512f: f!("avx512f"),
        pub avx512bw: f!("avx512bw"),
        pub avx512dq: f!("avx512dq"),
        pub avx512vl: f!("avx512vl"),
    }
});

const HIGH_HALF: i32 = !0xFFFF;

/// One byte of each E2M1 code's f32.
const fn e2m1_bytes(byte: usize) -> [u8; 16] {
    let mut bytes = [0; 16];
    let mut code = 0;
    while code < 16 {
        bytes[code] = E2M1[code].to_le_bytes()[byte];
        code += 1;
    }
    bytes
}

/// Each E2M1 code's bf16, twice over, since a lookup of words reads five bits.
const fn e2m1_words() -> [u16; 32] {
    let mut words = [0; 32];
    let mut code = 0;
    while code < 32 {
        words[code] = (E2M1[code % 16].to_bits() >> 16) as u16;
        code += 1;
    }
    words
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const TILE_ROWS: usize = 6;
    type F32s = __m256;

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        self.avx._mm256_set1_ps(value)
    }

    #[inline(always)]
    fn mul_add(self, a: __m256, b: __m256, sum: __m256) -> __m256 {
        self.fma._mm256_fmadd_ps(a, b, sum)
    }

    #[inline(always)]
    fn bf16_pairs(self, bytes: &[u8]) -> [__m256; 2] {
        let words = first(bytes);
        let high = self.avx2._mm256_and_si256(words, self.avx._mm256_set1_epi32(HIGH_HALF));
        [cast(self.avx2._mm256_slli_epi32::<16>(words)), cast(high)]
    }

    #[inline(always)]
    fn f16s(self, bytes: &[u8]) -> __m256 {
        // SAFETY: `self` proves that the processor has F16C, which pulp does not wrap.
        unsafe { _mm256_cvtph_ps(first(bytes)) }
    }

    #[inline(always)]
    fn mul(self, a: __m256, b: __m256) -> __m256 {
        self.avx._mm256_mul_ps(a, b)
    }

    #[inline(always)]
    fn e8m0s(self, bytes: &[u8]) -> __m256 {
        let codes = self.avx2._mm256_cvtepu8_epi32(cast([first::<u64>(bytes), 0]));
        cast(self.avx2._mm256_slli_epi32::<23>(codes))
    }

    #[inline(always)]
    fn e4m3_pairs(self, bytes: &[u8]) -> [__m256; 2] {
        // A product with 128 picks one code of each pair, extends its sign and shifts it.
        let sse = self.sse2;
        let pairs = first(bytes);
        let low = self.ssse3._mm_maddubs_epi16(sse._mm_set1_epi16(128), pairs);
        let high = sse._mm_srai_epi16::<1>(pairs);
        let mask = sse._mm_set1_epi16(E4M3_IN_F16);
        let [low, high] = [sse._mm_and_si128(low, mask), sse._mm_and_si128(high, mask)];
        [self.f16s(bytes_of(&low)), self.f16s(bytes_of(&high))]
    }

    #[inline(always)]
    fn nibble_of(self, code: usize) -> usize {
        2 * ((code & 8) + code % 4 * 2 + code / 16) + code / 4 % 2
    }

    #[inline(always)]
    fn e2m1_pairs(self, bytes: &[u8], lane: usize) -> [__m256; 2] {
        let avx2 = self.avx2;
        let twice = cast([first::<u128>(bytes); 2]);
        let codes = avx2._mm256_srlv_epi32(twice, cast([[0; 4], [4; 4]]));
        let codes = avx2._mm256_and_si256(codes, self.avx._mm256_set1_epi8(15));
        // The two bytes of each code's bf16 are looked up apart.
        let low = cast(const { [e2m1_bytes(2); 2] });
        let high = cast(const { [e2m1_bytes(3); 2] });
        let low = avx2._mm256_shuffle_epi8(low, codes);
        let high = avx2._mm256_shuffle_epi8(high, codes);
        self.bf16_pairs(bytes_of(&match lane {
            0 => avx2._mm256_unpacklo_epi8(low, high),
            _ => avx2._mm256_unpackhi_epi8(low, high),
        }))
    }

    #[inline(always)]
    fn transpose(self, square: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
        transpose(self.avx, square)
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const TILE_ROWS: usize = 12;
    type F32s = __m512;

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        self.avx512f._mm512_set1_ps(value)
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        self.avx512f._mm512_fmadd_ps(a, b, sum)
    }

    #[inline(always)]
    fn bf16_pairs(self, bytes: &[u8]) -> [__m512; 2] {
        let avx = self.avx512f;
        let words = first(bytes);
        let high = avx._mm512_and_si512(words, avx._mm512_set1_epi32(HIGH_HALF));
        [cast(avx._mm512_slli_epi32::<16>(words)), cast(high)]
    }

    #[inline(always)]
    fn f16s(self, bytes: &[u8]) -> __m512 {
        self.avx512f._mm512_cvtph_ps(first(bytes))
    }

    #[inline(always)]
    fn mul(self, a: __m512, b: __m512) -> __m512 {
        self.avx512f._mm512_mul_ps(a, b)
    }

    #[inline(always)]
    fn e8m0s(self, bytes: &[u8]) -> __m512 {
        cast(self.avx512f._mm512_slli_epi32::<23>(self.avx512f._mm512_cvtepu8_epi32(first(bytes))))
    }

    #[inline(always)]
    fn e4m3_pairs(self, bytes: &[u8]) -> [__m512; 2] {
        let avx2 = self.avx2;
        let pairs = first(bytes);
        let low = avx2._mm256_maddubs_epi16(self.avx._mm256_set1_epi16(128), pairs);
        let high = avx2._mm256_srai_epi16::<1>(pairs);
        let mask = self.avx._mm256_set1_epi16(E4M3_IN_F16);
        let [low, high] = [avx2._mm256_and_si256(low, mask), avx2._mm256_and_si256(high, mask)];
        [self.f16s(bytes_of(&low)), self.f16s(bytes_of(&high))]
    }

    #[inline(always)]
    fn nibble_of(self, code: usize) -> usize {
        code % 4 * 8 + code / 4
    }

    #[inline(always)]
    fn e2m1_pairs(self, bytes: &[u8], _: usize) -> [__m512; 2] {
        let four_times = cast([first::<u128>(bytes); 4]);
        let shifts = cast([[0; 4], [4; 4], [8; 4], [12; 4]]);
        let codes = self.avx512f._mm512_srlv_epi32(four_times, shifts);
        let values = self.avx512bw._mm512_permutexvar_epi16(codes, cast(const { e2m1_words() }));
        self.bf16_pairs(bytes_of(&values))
    }

    #[inline(always)]
    fn transpose(self, square: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
        transpose(self.avx, square)
    }
}

/// Swaps single values, then pairs, then halves between rows.
#[inline(always)]
fn transpose(avx: pulp::core_arch::x86::Avx, square: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
    let rows: [__m256; 8] = cast(square);
    let mut pairs = rows;
    let mut quads = rows;
    let mut columns = rows;
    for at in [0, 2, 4, 6] {
        pairs[at] = avx._mm256_unpacklo_ps(rows[at], rows[at + 1]);
        pairs[at + 1] = avx._mm256_unpackhi_ps(rows[at], rows[at + 1]);
    }
    for (to, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
        quads[to] = avx._mm256_shuffle_ps::<0x44>(pairs[from], pairs[from + 2]);
        quads[to + 1] = avx._mm256_shuffle_ps::<0xEE>(pairs[from], pairs[from + 2]);
    }
    for at in 0..4 {
        columns[at] = avx._mm256_permute2f128_ps::<0x20>(quads[at], quads[at + 4]);
        columns[at + 4] = avx._mm256_permute2f128_ps::<0x31>(quads[at], quads[at + 4]);
    }
    cast(columns)
}

#[inline(always)]
pub fn prefetch<const SOON: bool>(address: *const u8) {
    // SAFETY: every x86-64 has SSE, and a prefetch never faults.
    unsafe {
        if SOON {
            _mm_prefetch::<_MM_HINT_T0>(address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(address.cast())
        }
    }
}
