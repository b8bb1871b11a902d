//! Weight matrices as checkpoints store them.

/// How a matrix's bytes spell its values. All are little-endian and row-major.
#[derive(Clone, Copy, Debug)]
pub enum Encoding {
    F32,
    F16,
    Bf16,
}

/// A matrix of `[outputs, inputs]`, borrowed from a checkpoint.
#[derive(Clone, Copy, Debug)]
pub struct Weights<'a> {
    pub outputs: usize,
    pub inputs: usize,
    pub encoding: Encoding,
    pub bytes: &'a [u8],
}

impl Weights<'_> {
    /// The plain meaning of the bytes, which every kernel must agree with.
    pub fn value(&self, output: usize, input: usize) -> f32 {
        let bits = self.bits(output, input);
        match self.encoding {
            Encoding::F32 => f32::from_bits(bits),
            Encoding::F16 => half::f16::from_bits(bits as u16).to_f32(),
            Encoding::Bf16 => f32::from_bits(bits << 16),
        }
    }

    #[inline(always)]
    pub(crate) fn bits(&self, output: usize, input: usize) -> u32 {
        let index = output * self.inputs + input;
        match self.encoding {
            Encoding::F32 => u32::from_le_bytes(self.bytes.as_chunks().0[index]),
            Encoding::F16 | Encoding::Bf16 => {
                u16::from_le_bytes(self.bytes.as_chunks().0[index]).into()
            }
        }
    }
}
