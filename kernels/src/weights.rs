//! Weight matrices as checkpoints store them.

use std::{fmt, ops::Range};

use float8::F8E4M3;

use crate::noise::Noise;

/// The values of the sixteen E2M1 codes.
pub(crate) const E2M1: [f32; 16] =
    [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];

/// How a matrix's bytes spell its values. All are little-endian and row-major.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Encoding {
    F32,
    F16,
    Bf16,
    /// E4M3 codes, with scales of any kind.
    Fp8,
    /// Two E2M1 codes to a byte, the low bits first, with [`ScaleEncoding::E8M0`].
    MxFp4,
    /// Codes as in `MxFp4`, with [`ScaleEncoding::E4M3`].
    NvFp4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleEncoding {
    F32,
    E8M0,
    E4M3,
}

/// One multiplier for each block of a matrix, and one for all of it.
#[derive(Clone, Copy, Debug)]
pub struct Scales<'a> {
    pub encoding: ScaleEncoding,
    pub bytes: &'a [u8],
    pub block_rows: usize,
    pub block_columns: usize,
    pub overall: f32,
}

/// A matrix of `[outputs, inputs]` that is borrowed from a checkpoint, and may be only some rows
/// and columns of what is stored there, or their transpose.
#[derive(Clone, Debug)]
pub struct Weights<'a> {
    pub(crate) encoding: Encoding,
    bytes: &'a [u8],
    /// Dummy weights have this in place of the bytes of their values and scales.
    pub(crate) noise: Option<Noise>,
    pub(crate) scales: Option<Scales<'a>>,
    rows: Range<usize>,
    columns: Range<usize>,
    stored_columns: usize,
    /// Every view that some layout takes of these rows begins at a multiple of this.
    row_grain: usize,
    transposed: bool,
    pub(crate) is_high_precision: bool,
}

impl<'a> Weights<'a> {
    /// The encodings of eight bits or fewer must have `scales`, and the others must not.
    pub fn new(
        [rows, columns]: [usize; 2],
        encoding: Encoding,
        bytes: &'a [u8],
        scales: Option<Scales<'a>>,
    ) -> Self {
        assert_eq!(scales.is_some(), encoding >= Encoding::Fp8);
        let rows = 0..rows;
        let stored_columns = columns;
        Self {
            encoding,
            bytes,
            noise: None,
            scales,
            rows,
            columns: 0..columns,
            stored_columns,
            row_grain: 0,
            transposed: false,
            is_high_precision: false,
        }
    }

    /// Values that depend only on `seed` and their places, and that take no memory until they are
    /// packed. `scales` has their encoding and the rows and columns of a block.
    pub fn random(
        shape: [usize; 2],
        encoding: Encoding,
        scales: Option<(ScaleEncoding, [usize; 2])>,
        seed: u32,
    ) -> Self {
        let scale_encoding = scales.map_or(ScaleEncoding::F32, |(encoding, _)| encoding);
        let noise = Noise::new(seed, encoding, scale_encoding, shape[1]);
        let scales = scales.map(|(encoding, [block_rows, block_columns])| Scales {
            encoding,
            bytes: &[],
            block_rows,
            block_columns,
            overall: noise.overall_scale,
        });
        Self { noise: Some(noise), ..Self::new(shape, encoding, &[], scales) }
    }

    /// Only these of the stored rows.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self { rows, ..self.clone() }
    }

    /// Says that another layout cuts the rows at multiples of `grain`. A device then packs them as
    /// it would those cuts, so that their products have the same bits.
    pub fn cut_at(self, grain: usize) -> Self {
        Self { row_grain: grain, ..self }
    }

    /// Only these of the stored columns.
    pub fn columns(&self, columns: Range<usize>) -> Self {
        Self { columns, ..self.clone() }
    }

    /// Marks a matrix whose outputs decide a top-k. Rounding its inputs to bf16 could flip that
    /// choice, so a GPU also multiplies what the rounding leaves over.
    pub fn high_precision(&self) -> Self {
        Self { is_high_precision: true, ..self.clone() }
    }

    pub fn transposed(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    pub fn outputs(&self) -> usize {
        if self.transposed { self.columns.len() } else { self.rows.len() }
    }

    pub fn inputs(&self) -> usize {
        if self.transposed { self.rows.len() } else { self.columns.len() }
    }

    /// The size of the values and their scales.
    pub fn bytes(&self) -> usize {
        let values = self.outputs() * self.inputs();
        let scales = self.scales.map_or(0, |scales| {
            let each = if scales.encoding == ScaleEncoding::F32 { 4 } else { 1 };
            let blocks = self.rows.len().div_ceil(scales.block_rows)
                * self.columns.len().div_ceil(scales.block_columns);
            each * blocks
        });
        values * self.encoding.bits() / 8 + scales
    }

    /// One dequantised value. This is the reference that every kernel must agree with.
    pub fn value(&self, output: usize, input: usize) -> f32 {
        let bits = self.bits(output, input);
        match self.encoding {
            Encoding::F32 => f32::from_bits(bits),
            Encoding::F16 => half::f16::from_bits(bits as u16).to_f32(),
            Encoding::Bf16 => f32::from_bits(bits << 16),
            Encoding::Fp8 => F8E4M3::from_bits(bits as u8).to_f32() * self.scale(output, input),
            Encoding::MxFp4 | Encoding::NvFp4 => E2M1[bits as usize] * self.scale(output, input),
        }
    }

    #[inline(always)]
    pub(crate) fn bits(&self, output: usize, input: usize) -> u32 {
        let (row, column) = self.stored_at(output, input);
        if let Some(noise) = &self.noise {
            return noise.code(row, column);
        }
        let index = row * self.stored_columns + column;
        match self.encoding {
            Encoding::F32 => u32::from_le_bytes(self.bytes.as_chunks().0[index]),
            Encoding::F16 | Encoding::Bf16 => {
                u16::from_le_bytes(self.bytes.as_chunks().0[index]).into()
            }
            Encoding::Fp8 => self.bytes[index].into(),
            Encoding::MxFp4 | Encoding::NvFp4 => {
                u32::from(self.bytes[index / 2]) >> (index % 2 * 4) & 0xF
            }
        }
    }

    /// Fills `to` with the [`bits`](Self::bits) of one output's inputs, from input `first` on.
    #[inline(always)]
    pub(crate) fn bits_from(&self, output: usize, first: usize, to: &mut [u32]) {
        let (row, column) = self.stored_at(output, first);
        let index = row * self.stored_columns + column;
        match self.encoding.bits() {
            4 if self.has_stored_rows() && (index | to.len()).is_multiple_of(2) => {
                for (to, &pair) in to.as_chunks_mut().0.iter_mut().zip(&self.bytes[index / 2..]) {
                    *to = [pair & 15, pair >> 4].map(u32::from);
                }
            }
            _ => (first..).zip(to).for_each(|(input, to)| *to = self.bits(output, input)),
        }
    }

    pub(crate) fn scale(&self, output: usize, input: usize) -> f32 {
        let bits = self.scale_bits(output, input);
        self.scales.map_or(1.0, |scales| {
            let scale = match scales.encoding {
                ScaleEncoding::F32 => f32::from_bits(bits),
                ScaleEncoding::E8M0 => e8m0(bits as u8),
                ScaleEncoding::E4M3 => F8E4M3::from_bits(bits as u8).to_f32(),
            };
            scale * scales.overall
        })
    }

    pub(crate) fn scale_bits(&self, output: usize, input: usize) -> u32 {
        let Some(Scales { encoding, bytes, block_rows, block_columns, .. }) = self.scales else {
            return 0;
        };
        if let Some(noise) = &self.noise {
            return noise.scale_bits;
        }
        let (row, column) = self.stored_at(output, input);
        let index =
            row / block_rows * self.stored_columns.div_ceil(block_columns) + column / block_columns;
        match encoding {
            ScaleEncoding::F32 => u32::from_le_bytes(bytes.as_chunks().0[index]),
            ScaleEncoding::E8M0 | ScaleEncoding::E4M3 => bytes[index].into(),
        }
    }

    /// How many consecutive inputs of an output share a scale.
    pub(crate) fn inputs_per_scale(&self) -> usize {
        self.scale_runs().map_or(self.inputs(), |[_, inputs]| inputs)
    }

    /// The `[outputs, inputs]` of a block that shares a scale. That is less than the stored block
    /// if this view begins inside one.
    pub(crate) fn scale_runs(&self) -> Option<[usize; 2]> {
        let Scales { block_rows, block_columns, .. } = self.scales?;
        let run = |block: usize, start: usize| {
            let divides = |run: &usize| block.is_multiple_of(*run) && start.is_multiple_of(*run);
            (1..=block).rev().find(divides).unwrap_or(1)
        };
        let rows = run(run(block_rows, self.row_grain), self.rows.start);
        let columns = run(block_columns, self.columns.start);
        Some(if self.transposed { [columns, rows] } else { [rows, columns] })
    }

    /// The bytes of one output's `inputs`, if they all exist and are contiguous whole bytes.
    #[inline(always)]
    pub(crate) fn stored(&self, output: usize, inputs: Range<usize>) -> Option<&[u8]> {
        let (row, column) = self.stored_at(output, inputs.start);
        let first = row * self.stored_columns + column;
        let bits = self.encoding.bits();
        let together = self.has_stored_rows()
            && inputs.end <= self.inputs()
            && (first * bits).is_multiple_of(8);
        together.then(|| &self.bytes[first * bits / 8..][..inputs.len() * bits / 8])
    }

    #[inline(always)]
    fn has_stored_rows(&self) -> bool {
        !self.transposed && self.noise.is_none()
    }

    pub(crate) fn is_transposed(&self) -> bool {
        self.transposed
    }

    /// Whether the stored scales are bytes of `encoding`, and each `N` of a row pass `test`.
    pub(crate) fn all_scales<const N: usize>(
        &self,
        encoding: ScaleEncoding,
        test: impl Fn([u8; N]) -> bool,
    ) -> bool {
        self.scales.is_some_and(|scales| {
            scales.encoding == encoding
                && self.stored_columns.div_ceil(scales.block_columns).is_multiple_of(N)
                && self.noise.is_none_or(|noise| test([noise.scale_bits as u8; N]))
                && scales.bytes.as_chunks().0.iter().all(|&codes| test(codes))
        })
    }

    /// Whether a scale is an E4M3 NaN, which the kernels would widen as a number.
    fn has_hidden_nan(&self) -> bool {
        let has = |scales: Scales<'_>| scales.bytes.iter().copied().any(is_e4m3_nan);
        self.scales.is_some_and(|scales| scales.encoding == ScaleEncoding::E4M3 && has(scales))
    }

    /// The multiplier of the whole matrix. It is NaN if the kernels would miss one among the
    /// scales.
    pub(crate) fn overall_scale(&self) -> f32 {
        if self.has_hidden_nan() { f32::NAN } else { self.scales.map_or(1.0, |s| s.overall) }
    }

    #[inline(always)]
    pub(crate) fn stored_at(&self, output: usize, input: usize) -> (usize, usize) {
        let (row, column) = if self.transposed { (input, output) } else { (output, input) };
        (self.rows.start + row, self.columns.start + column)
    }
}

/// Code 0 stands for 2^-127 and is read as 0, as no weight or row is that small.
#[inline(always)]
pub(crate) fn e8m0(code: u8) -> f32 {
    if code == u8::MAX { f32::NAN } else { f32::from_bits(u32::from(code) << 23) }
}

pub(crate) fn is_e4m3_nan(code: u8) -> bool {
    code & 0x7F == 0x7F
}

impl Encoding {
    pub(crate) fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::Fp8 => 8,
            Self::MxFp4 | Self::NvFp4 => 4,
        }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "F32",
            Self::F16 => "F16",
            Self::Bf16 => "BF16",
            Self::Fp8 => "FP8",
            Self::MxFp4 => "MXFP4",
            Self::NvFp4 => "NVFP4",
        })
    }
}
