//! Gives a case its inputs, which are the same on every device, and times it.

use std::{
    ops::{Deref, DerefMut, Range},
    sync::Arc,
    time::Instant,
};

use half::bf16;
use rand::{Rng, RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Effort, rounding::Rounding};
use crate::{Backend, BackendError, Batch, CacheMemory, Encoding, ScaleEncoding, Scales, Weights};

pub struct Rig<'a, B> {
    device: &'a mut B,
    pub random: ChaCha8Rng,
    effort: Effort,
    /// Set on the reference device, which is not timed: its inputs are rounded as the tested device
    /// will round its own.
    reference: Option<Rounding>,
    pub speed: Option<[f64; 2]>,
    /// If a case sets it, each row of so many results is compared by itself.
    pub row_width: Option<usize>,
}

impl<'a, B: Backend> Rig<'a, B> {
    pub fn tested(device: &'a mut B, effort: Effort) -> Self {
        Self {
            device,
            random: ChaCha8Rng::seed_from_u64(1),
            effort,
            reference: None,
            speed: None,
            row_width: None,
        }
    }

    pub fn reference(device: &'a mut B, effort: Effort, rounding: Rounding) -> Self {
        Self { reference: Some(rounding), ..Self::tested(device, effort) }
    }

    #[allow(unsafe_code)]
    pub fn cache(&mut self, bytes: usize) -> Result<Arc<dyn CacheMemory>, BackendError> {
        // SAFETY: a case uses its cache on the thread that runs its operations.
        unsafe { self.allocate_cache(bytes) }
    }

    pub fn size<T>(&self, short: T, full: T) -> T {
        if self.effort == Effort::Short { short } else { full }
    }

    pub fn noise(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.random.random_range(-2.0..2.0)).collect()
    }

    pub fn noisy_vector(&mut self, count: usize) -> Result<B::Vector, BackendError> {
        let values = self.noise(count);
        self.vector(&values)
    }

    pub fn rows_of(&mut self, values: &[f32], width: usize) -> Result<B::Rows, BackendError> {
        let mut rows = self.rows(values.len() / width, width)?;
        self.write(values, &mut rows).map(|()| rows)
    }

    pub fn rounded_rows_of(
        &mut self,
        values: &[f32],
        width: usize,
    ) -> Result<B::Rows, BackendError> {
        let mut rows = self.rounded_rows(values.len() / width, width)?;
        self.write(values, &mut rows).map(|()| rows)
    }

    pub fn noisy_rows(&mut self, len: usize, width: usize) -> Result<B::Rows, BackendError> {
        let values = self.noise(len * width);
        self.rows_of(&values, width)
    }

    /// Rows of `groups` inputs each, for weights of `encoding`. An odd number of rows is f32, so that
    /// a GPU gets both forms.
    pub fn operands(
        &mut self,
        encoding: Encoding,
        [len, groups, inputs]: [usize; 3],
    ) -> Result<B::Rows, BackendError> {
        let mut values = self.noise(len * groups * inputs);
        for row in values.chunks_mut(inputs) {
            // Blocks of other sizes show a scale that is put in the wrong place.
            for (at, value) in row.iter_mut().enumerate() {
                *value /= (1 + at / 16 % 5) as f32;
            }
            self.reference.unwrap_or(Rounding::None).apply(encoding, row);
        }
        match len % 2 {
            0 => self.rounded_rows_of(&values, groups * inputs),
            _ => self.rows_of(&values, groups * inputs),
        }
    }

    /// Begins a step with these positions of as many sequences. Sequence `n` has slot `n`. Each
    /// has `pages` pages, interleaved with the others' and in descending order.
    pub fn begin_spans(&mut self, spans: &[Range<usize>], pages: usize) {
        let mut batch = Batch::default();
        for (slot, span) in spans.iter().enumerate() {
            let ids = Vec::from_iter(span.clone().map(|_| self.random.random_range(0..64)));
            let own = (0..pages).rev().map(|page| (page * spans.len() + slot) as u32);
            batch.push(&ids, span.start, slot as u32, &Vec::from_iter(own));
            batch.want_logits();
        }
        self.begin(&batch);
    }

    /// Begins a step of one sequence.
    pub fn begin_tokens(&mut self, tokens: usize) {
        self.begin_spans(std::slice::from_ref(&(5..5 + tokens)), 0);
    }

    /// A random matrix whose products with noise are of about the size of noise.
    pub fn noisy_matrix(
        &mut self,
        encoding: Encoding,
        shape: [usize; 2],
    ) -> Result<B::Matrix, BackendError> {
        self.with_noisy_weights(encoding, shape, B::matrix)
    }

    /// Gives `pack` the weights of [`Self::noisy_matrix`].
    pub fn with_noisy_weights(
        &mut self,
        encoding: Encoding,
        shape: [usize; 2],
        pack: impl FnOnce(&mut B, &Weights<'_>) -> Result<B::Matrix, BackendError>,
    ) -> Result<B::Matrix, BackendError> {
        let [outputs, inputs] = shape;
        let gain = 1.0 / (inputs as f32).sqrt();
        let count = outputs * inputs;
        let mut codes = vec![0; count * encoding.bits() / 8];
        self.random.fill_bytes(&mut codes);
        let floats = |codes: &[u8]| {
            Vec::from_iter(codes.iter().map(|&code| (f32::from(code) - 127.3) * gain / 64.0))
        };
        let (scale_encoding, [block_rows, block_columns], overall, middle) = match encoding {
            Encoding::Fp8 => (ScaleEncoding::E8M0, [128, 128], 1.0, 125.0 + gain.log2()),
            Encoding::MxFp4 => (ScaleEncoding::E8M0, [1, 32], 1.0, 124.0 + gain.log2()),
            Encoding::NvFp4 => (ScaleEncoding::E4M3, [1, 16], gain / 3.0, 55.0),
            Encoding::F32 => {
                let values = floats(&codes[..count]);
                return pack(
                    self,
                    &Weights::new(shape, encoding, bytemuck::cast_slice(&values), None),
                );
            }
            Encoding::F16 | Encoding::Bf16 => {
                let values = Vec::from_iter(
                    floats(&codes[..count])
                        .into_iter()
                        .map(|value| bf16::from_f32(value).to_bits()),
                );
                return pack(
                    self,
                    &Weights::new(shape, Encoding::Bf16, bytemuck::cast_slice(&values), None),
                );
            }
        };
        if encoding == Encoding::Fp8 {
            // No NaN, and nothing so large that it hides the rest.
            for code in &mut codes {
                *code &= if *code & 0x40 == 0 { 0xFF } else { 0xCF };
            }
        }
        let blocks = outputs.div_ceil(block_rows) * inputs.div_ceil(block_columns);
        let bytes =
            Vec::from_iter((0..blocks).map(|_| middle as u8 + self.random.random_range(0..3)));
        let scales =
            Scales { encoding: scale_encoding, bytes: &bytes, block_rows, block_columns, overall };
        pack(self, &Weights::new(shape, encoding, &codes, Some(scales)))
    }

    /// Runs `operation`, and reads its result. If the case is timed, it then repeats it, counting
    /// `bytes` and `flop` for each time.
    pub fn measure<T, R>(
        &mut self,
        [bytes, flop]: [usize; 2],
        state: &mut T,
        operation: impl Fn(&mut B, &mut T),
        read: impl FnOnce(&mut B, &T) -> Result<R, BackendError>,
    ) -> Result<R, BackendError> {
        operation(self.device, state);
        let result = read(self.device, state)?;
        if self.effort == Effort::Timed && self.reference.is_none() {
            let seconds = seconds_of(|times| {
                for _ in 0..times {
                    operation(self.device, state);
                }
                self.device.finish()
            })?;
            self.speed = Some([bytes, flop].map(|amount| amount as f64 / seconds));
        }
        Ok(result)
    }
}

impl<B> Deref for Rig<'_, B> {
    type Target = B;

    fn deref(&self) -> &B {
        self.device
    }
}

impl<B> DerefMut for Rig<'_, B> {
    fn deref_mut(&mut self) -> &mut B {
        self.device
    }
}

/// The seconds that one run of `work` takes once it is warm. Its argument is how many runs to do.
fn seconds_of(
    mut work: impl FnMut(usize) -> Result<(), BackendError>,
) -> Result<f64, BackendError> {
    let mut timed = |times| {
        let start = Instant::now();
        work(times).map(|()| start.elapsed().as_secs_f64() / times as f64)
    };
    let times = ((0.05 / timed(1)?) as usize).clamp(1, 500);
    Ok(timed(times)?.min(timed(times)?))
}
