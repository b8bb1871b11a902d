//! Weight matrices as checkpoints store them.

use std::{fmt, ops::Range};

use float8::F8E4M3;

/// The values of the sixteen E2M1 codes.
pub(crate) const E2M1: [f32; 16] =
    [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];

/// How a matrix's bytes spell its values. All are little-endian and row-major.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
/// of what is stored there, or their transpose.
#[derive(Clone, Debug)]
pub struct Weights<'a> {
    pub(crate) encoding: Encoding,
    bytes: &'a [u8],
    pub(crate) scales: Option<Scales<'a>>,
    rows: Range<usize>,
    columns: usize,
    transposed: bool,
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
        Self { encoding, bytes, scales, rows: 0..rows, columns, transposed: false }
    }

    /// Only these of the stored rows.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self { rows, ..self.clone() }
    }

    pub fn transposed(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    pub fn outputs(&self) -> usize {
        if self.transposed { self.columns } else { self.rows.len() }
    }

    pub fn inputs(&self) -> usize {
        if self.transposed { self.rows.len() } else { self.columns }
    }

    /// The plain meaning of the bytes, which every kernel must agree with.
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
        let index = row * self.columns + column;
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
        let (row, column) = self.stored_at(output, input);
        let index =
            row / block_rows * self.columns.div_ceil(block_columns) + column / block_columns;
        match encoding {
            ScaleEncoding::F32 => u32::from_le_bytes(bytes.as_chunks().0[index]),
            ScaleEncoding::E8M0 | ScaleEncoding::E4M3 => bytes[index].into(),
        }
    }

    /// Each run of this many inputs, from the first, has one scale for each output.
    pub(crate) fn inputs_per_scale(&self) -> usize {
        match self.scales {
            None => self.inputs(),
            Some(scales) if !self.transposed => scales.block_columns,
            Some(Scales { block_rows, .. }) => {
                let divides = |run: &usize| {
                    [block_rows, self.rows.start].iter().all(|n| n.is_multiple_of(*run))
                };
                (1..=block_rows).rev().find(divides).unwrap_or(1)
            }
        }
    }

    #[inline(always)]
    fn stored_at(&self, output: usize, input: usize) -> (usize, usize) {
        let (row, column) = if self.transposed { (input, output) } else { (output, input) };
        (self.rows.start + row, column)
    }
}

/// Code 0 stands for 2^-127 and is read as 0, as no weight or row is that small.
#[inline(always)]
pub(crate) fn e8m0(code: u8) -> f32 {
    if code == u8::MAX { f32::NAN } else { f32::from_bits(u32::from(code) << 23) }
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
