//! Random weights from `config.json` alone, in the formats that the release itself would have.

use std::path::Path;

use baton_kernels::{Encoding, Weights};
use serde::Deserialize;

use crate::{LoadError, checkpoint::JsonFile, quantization::Quantization};

#[derive(Deserialize)]
struct Config {
    dtype: Option<Float>,
    torch_dtype: Option<Float>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Float {
    Float32,
    Float16,
    Bfloat16,
}

pub struct Dummy {
    float: Encoding,
    quantization: Quantization,
}

impl Dummy {
    pub fn read(folder: &Path, file: &JsonFile) -> Result<Self, LoadError> {
        let config: Config = file.parse()?;
        let float = match config.dtype.or(config.torch_dtype) {
            Some(Float::Float32) => Encoding::F32,
            Some(Float::Float16) => Encoding::F16,
            Some(Float::Bfloat16) | None => Encoding::Bf16,
        };
        Ok(Self { float, quantization: Quantization::read(folder, file)? })
    }

    pub fn matrix(&self, name: &str, shape: [usize; 2]) -> Weights<'static> {
        let (encoding, scales) = self.quantization.of(name).unzip();
        Weights::random(shape, encoding.unwrap_or(self.float), scales, seed_of(name))
    }

    /// A tensor that is never quantised, with small values. Releases keep all but a norm's in F32.
    pub fn floats(&self, name: &str, shape: [usize; 2], is_norm_weight: bool) -> Weights<'static> {
        let is_of_a_norm = is_norm_weight || name.ends_with("norm.bias");
        let encoding = if is_of_a_norm { self.float } else { Encoding::F32 };
        Weights::random(shape, encoding, None, seed_of(name))
    }

    /// A hash-routing table: for each token id, `width` different experts below `limit`.
    pub fn table(name: &str, [lists, width]: [usize; 2], limit: usize) -> Vec<u32> {
        use rand::SeedableRng;
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed_of(name).into());
        let list = |_| rand::seq::index::sample(&mut random, limit, width);
        (0..lists).flat_map(list).map(|id| id as u32).collect()
    }
}

pub fn seed_of(name: &str) -> u32 {
    crc32fast::hash(name.as_bytes())
}
