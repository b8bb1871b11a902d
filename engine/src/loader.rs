//! Moves tensors from a checkpoint to a backend, one at a time, checking each.

use baton_kernels::{Backend, Encoding, Weights};
use safetensors::Dtype;

use crate::{
    LoadError,
    checkpoint::{Checkpoint, Tensor},
};

pub struct Loader<'a, B> {
    checkpoint: &'a Checkpoint,
    pub backend: &'a mut B,
    digest: blake3::Hasher,
    /// Told how many bytes have been loaded.
    progress: &'a mut dyn FnMut(u64),
}

impl<'a, B: Backend> Loader<'a, B> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        backend: &'a mut B,
        progress: &'a mut dyn FnMut(u64),
    ) -> Self {
        Self { checkpoint, backend, digest: blake3::Hasher::new(), progress }
    }

    /// Loads `<name>.weight`.
    pub fn matrix(
        &mut self,
        name: &str,
        outputs: usize,
        inputs: usize,
    ) -> Result<B::Matrix, LoadError> {
        let tensor = self.take(&format!("{name}.weight"), &[outputs, inputs])?;
        let weights =
            Weights { outputs, inputs, encoding: floats(&tensor)?, bytes: tensor.bytes() };
        Ok(self.backend.matrix(&weights)?)
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Result<B::Vector, LoadError> {
        let tensor = self.take(name, &[len])?;
        let weights =
            Weights { outputs: 1, inputs: len, encoding: floats(&tensor)?, bytes: tensor.bytes() };
        let values: Vec<f32> = (0..len).map(|at| weights.value(0, at)).collect();
        Ok(self.backend.vector(&values)?)
    }

    /// Identifies every byte that was loaded.
    pub fn digest(&self) -> blake3::Hash {
        self.digest.finalize()
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Tensor<'a>, LoadError> {
        let tensor = self.checkpoint.tensor(name)?.with_shape(shape)?;
        self.digest.update(tensor.bytes());
        (self.progress)(self.digest.count());
        Ok(tensor)
    }
}

fn floats(tensor: &Tensor<'_>) -> Result<Encoding, LoadError> {
    match tensor.dtype() {
        Dtype::F32 => Ok(Encoding::F32),
        Dtype::F16 => Ok(Encoding::F16),
        Dtype::BF16 => Ok(Encoding::Bf16),
        other => Err(tensor.bad(format!("is {other}, where BF16, F16 or F32 is needed"))),
    }
}
