//! The few vector operations that the compiler cannot be trusted to find by itself.
//!
//! Lanes always hold different outputs, never parts of one sum, and every multiply-add is fused.
//! So the vector width changes no bit, and workers on different processors can share pages.

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};

use crate::weights::E2M1;

/// The bits of an f16 that a sign-extended E4M3 code fills once it is shifted by 7.
pub const E4M3_IN_F16: i16 = !0x407F;

pub trait Simd: Copy {
    const LANES: usize;
    /// Rows of a two-vector-wide tile whose sums all fit in registers.
    const TILE_ROWS: usize;
    type F32s: Pod;

    fn splat(self, value: f32) -> Self::F32s;
    fn mul(self, a: Self::F32s, b: Self::F32s) -> Self::F32s;
    fn mul_add(self, a: Self::F32s, b: Self::F32s, sum: Self::F32s) -> Self::F32s;
    /// Widens the low and the high bf16 of each of the first `LANES` words.
    fn bf16_pairs(self, bytes: &[u8]) -> [Self::F32s; 2];
    fn f16s(self, bytes: &[u8]) -> Self::F32s;
    /// Widens the low and the high code of each of `LANES` pairs of finite E4M3 codes, to 1/256 of
    /// their values: they are read as f16.
    fn e4m3_pairs(self, bytes: &[u8]) -> [Self::F32s; 2];
    /// Widens `LANES` E8M0 codes. The code for NaN gives infinity.
    fn e8m0s(self, bytes: &[u8]) -> Self::F32s;
    /// Where the `code`th of 32 E2M1 codes must lie, to be widened in the fewest instructions.
    fn nibble_of(self, code: usize) -> usize;
    /// Widens those from `lane` on and from `16 + lane` on, of 32 E2M1 codes.
    fn e2m1_pairs(self, bytes: &[u8], lane: usize) -> [Self::F32s; 2];
    fn transpose(self, square: [[f32; 8]; 8]) -> [[f32; 8]; 8];

    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::F32s {
        first(cast_slice(values))
    }

    #[inline(always)]
    fn store(self, vector: Self::F32s, to: &mut [f32]) {
        cast_slice_mut(&mut to[..Self::LANES]).copy_from_slice(bytes_of(&vector));
    }
}

/// The value that `bytes` begins with.
#[inline(always)]
pub fn first<T: Pod>(bytes: &[u8]) -> T {
    pod_read_unaligned(&bytes[..size_of::<T>()])
}

/// The instruction set in use.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(super::x86::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(super::x86::Avx2),
    Portable,
}

impl Isa {
    /// What this processor has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            super::x86::Avx512::try_new().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            super::x86::Avx2::try_new().map(Self::Avx2),
            Some(Self::Portable),
        ]
        .into_iter()
        .flatten()
    }

    pub fn lanes(self) -> usize {
        vectorize!(self, |simd| sizes(simd)).0
    }

    pub fn tile_rows(self) -> usize {
        vectorize!(self, |simd| sizes(simd)).1
    }

    /// [`Simd::nibble_of`] for each code.
    pub fn nibbles(self) -> [usize; 32] {
        vectorize!(self, |simd| std::array::from_fn(|code| simd.nibble_of(code)))
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            Self::Portable => "portable",
        }
    }
}

fn sizes<S: Simd>(_: S) -> (usize, usize) {
    (S::LANES, S::TILE_ROWS)
}

/// Compiles `$body` once for each instruction set and runs the one for `$isa`.
///
/// Only what is inlined into the body gets those instructions, hence all the `#[inline(always)]`.
macro_rules! vectorize {
    ($isa:expr, |$simd:pat_param| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Isa::Avx512(simd) => vectorize!(@with simd, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Isa::Avx2(simd) => vectorize!(@with simd, $simd, $body),
            $crate::cpu::simd::Isa::Portable => {
                let $simd = $crate::cpu::simd::Portable;
                $body
            }
        }
    };
    (@with $proof:ident, $simd:pat_param, $body:expr) => {
        $proof.vectorize($crate::cpu::simd::once(
            #[inline(always)]
            || {
                let $simd = $proof;
                $body
            },
        ))
    };
}
pub(super) use vectorize;

/// Makes the compiler infer a closure as `FnOnce`. Any other is called through a shim that may not
/// be inlined, and every vector operation in it then becomes a call.
#[inline(always)]
pub fn once<R, F: FnOnce() -> R>(closure: F) -> F {
    closure
}

/// Runs `$body` with the constant `$name` equal to `$rows`, at most `$max_rows`.
macro_rules! with_tile_rows {
    ($rows:expr, $max_rows:expr, |$name:ident| $body:expr) => {
        with_tile_rows!(@each $rows, $max_rows, $name, $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    (@each $rows:expr, $max_rows:expr, $name:ident, $body:expr, $($count:literal)*) => {
        match $rows {
            $($count if $count <= $max_rows => {
                const $name: usize = $count;
                $body
            })*
            rows => unreachable!("a tile of {rows} rows"),
        }
    };
}
pub(super) use with_tile_rows;

/// Cuts `rows` into as few tiles as fit, of nearly equal height, since short tiles waste time.
#[inline(always)]
pub fn tiles(
    rows: usize,
    max_rows: usize,
) -> impl ExactSizeIterator<Item = std::ops::Range<usize>> {
    let count = rows.div_ceil(max_rows);
    (0..count).map(move |tile| tile * rows / count..(tile + 1) * rows / count)
}

/// Prefetches the cache line at `address`, which need not be valid. If it is needed `SOON`, it
/// goes to L1.
#[inline(always)]
pub fn prefetch<const SOON: bool>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    super::x86::prefetch::<SOON>(address);
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Plain Rust, which the compiler vectorises for whatever it is building for.
#[derive(Clone, Copy, Debug)]
pub struct Portable;

impl Simd for Portable {
    const LANES: usize = 8;
    const TILE_ROWS: usize = 4;
    type F32s = [f32; 8];

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; 8] {
        [value; 8]
    }

    #[inline(always)]
    fn mul_add(self, a: [f32; 8], b: [f32; 8], sum: [f32; 8]) -> [f32; 8] {
        std::array::from_fn(|lane| a[lane].mul_add(b[lane], sum[lane]))
    }

    #[inline(always)]
    fn bf16_pairs(self, bytes: &[u8]) -> [[f32; 8]; 2] {
        let words: [u32; 8] = first(bytes);
        [words.map(|w| f32::from_bits(w << 16)), words.map(|w| f32::from_bits(w & 0xFFFF_0000))]
    }

    #[inline(always)]
    fn f16s(self, bytes: &[u8]) -> [f32; 8] {
        first::<[u16; 8]>(bytes).map(|bits| half::f16::from_bits(bits).to_f32())
    }

    #[inline(always)]
    fn mul(self, a: [f32; 8], b: [f32; 8]) -> [f32; 8] {
        std::array::from_fn(|lane| a[lane] * b[lane])
    }

    #[inline(always)]
    fn e8m0s(self, bytes: &[u8]) -> [f32; 8] {
        first::<[u8; 8]>(bytes).map(|code| f32::from_bits(u32::from(code) << 23))
    }

    #[inline(always)]
    fn e4m3_pairs(self, bytes: &[u8]) -> [[f32; 8]; 2] {
        let pairs = first::<[[i8; 2]; 8]>(bytes);
        let as_f16 = |code| i16::from(code) << 7 & E4M3_IN_F16;
        [0, 1].map(|half| self.f16s(bytes_of(&pairs.map(|pair| as_f16(pair[half])))))
    }

    #[inline(always)]
    fn nibble_of(self, code: usize) -> usize {
        code
    }

    #[inline(always)]
    fn e2m1_pairs(self, bytes: &[u8], lane: usize) -> [[f32; 8]; 2] {
        let value = |nibble: usize| E2M1[usize::from(bytes[nibble / 2] >> (nibble % 2 * 4) & 15)];
        [lane, 16 + lane].map(|start| std::array::from_fn(|at| value(start + at)))
    }

    #[inline(always)]
    fn transpose(self, square: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
        std::array::from_fn(|column| square.map(|row| row[column]))
    }
}
