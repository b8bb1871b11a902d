//! Moves tensors from a checkpoint to a device, one at a time, checking each.

use std::{collections::BTreeMap, ops::Range};

use baton_kernels::{Allocator, BackendError, Encoding, Scales, Weights};
use safetensors::Dtype;

use crate::{
    LoadError,
    checkpoint::{Checkpoint, Tensor},
    dummy::Dummy,
    quantization::{scale_encoding, stored_format},
    rank::Rank,
};

/// Where weights come from.
pub enum Source {
    Checkpoint(Checkpoint),
    Dummy(Dummy),
}

impl Source {
    /// Dummy weights have whatever their config implies.
    pub fn has(&self, tensor: &str) -> bool {
        match self {
            Self::Checkpoint(checkpoint) => checkpoint.tensor(tensor).is_ok(),
            Self::Dummy(_) => true,
        }
    }
}

pub struct Loader<'a, A> {
    source: &'a Source,
    pub device: &'a mut A,
    pub rank: Rank,
    /// Is told how many bytes have been loaded. Without it, only headers are read.
    progress: Option<&'a mut dyn FnMut(u64)>,
    /// Hashes every byte that is loaded, in the order of loading, if it is set.
    pub digest: Option<blake3::Hasher>,
    /// The bytes that the model uses, by format, with their scales.
    pub formats: BTreeMap<String, u64>,
    pub tensors: usize,
}

impl<'a, A: Allocator> Loader<'a, A> {
    pub fn new(
        source: &'a Source,
        device: &'a mut A,
        rank: Rank,
        progress: Option<&'a mut dyn FnMut(u64)>,
    ) -> Self {
        Self { source, device, rank, progress, digest: None, formats: BTreeMap::new(), tensors: 0 }
    }

    /// Loads `<name>.weight`, of `[outputs, inputs]`, with whatever scales it has.
    pub fn matrix(&mut self, name: &str, shape: [usize; 2]) -> Result<A::Matrix, LoadError> {
        self.pack_matrix(name, shape, |device, weights| device.matrix(weights))
    }

    /// As [`Self::matrix`], for a matrix whose outputs decide a top-k of cache entries or experts.
    pub fn high_precision(
        &mut self,
        name: &str,
        shape: [usize; 2],
    ) -> Result<A::Matrix, LoadError> {
        self.pack_matrix(name, shape, |device, weights| device.matrix(&weights.high_precision()))
    }

    /// As [`Self::matrix`], with only the outputs in `shard`. Every layout cuts them at multiples
    /// of `grain`.
    pub fn column_parallel(
        &mut self,
        name: &str,
        shape: [usize; 2],
        shard: Range<usize>,
        grain: usize,
    ) -> Result<A::Matrix, LoadError> {
        self.pack_matrix(name, shape, |device, all| device.matrix(&all.rows(shard).cut_at(grain)))
    }

    /// As [`Self::matrix`], with a matrix for each of the `cuts` of the inputs.
    pub fn row_parallel(
        &mut self,
        name: &str,
        shape: [usize; 2],
        cuts: Vec<Range<usize>>,
    ) -> Result<A::Stack, LoadError> {
        self.pack_matrix(name, shape, |device, all| {
            let parts = cuts.into_iter().map(|cut| device.matrix(&all.columns(cut)));
            let parts = parts.collect::<Result<_, _>>()?;
            device.stack(parts)
        })
    }

    /// Reads a tensor as [`Self::matrix`] does, and has `pack` put any parts of it on the device.
    pub fn pack_matrix<T>(
        &mut self,
        name: &str,
        shape @ [rows, columns]: [usize; 2],
        pack: impl FnOnce(&mut A, &Weights<'_>) -> Result<T, BackendError>,
    ) -> Result<T, LoadError> {
        let checkpoint = match self.source {
            Source::Checkpoint(checkpoint) => checkpoint,
            Source::Dummy(dummy) => return self.random(name, &dummy.matrix(name, shape), pack),
        };
        let packed = checkpoint.tensor(&format!("{name}.weight_packed"));
        let codes = packed.or_else(|_| checkpoint.tensor(&format!("{name}.weight")))?;
        let Some((encoding, suffix, block)) = stored_format(checkpoint, name, &codes) else {
            return self.floats(codes, &shape, pack);
        };
        let stored_columns = if encoding == Encoding::Fp8 { columns } else { columns / 2 };
        if encoding != Encoding::Fp8 && !columns.is_multiple_of(block[1]) {
            return Err(codes.bad(format!("is {encoding}, so its rows must be whole blocks")));
        }
        let codes = self.take(codes, &[rows, stored_columns], encoding)?;
        let scales = checkpoint.tensor(&format!("{name}.{suffix}"))?;
        let scales =
            self.take(scales, &[rows.div_ceil(block[0]), columns.div_ceil(block[1])], encoding)?;
        let widened = (scales.dtype() == Dtype::BF16).then(|| widened(scales.bytes()));
        let scales = Scales {
            encoding: scale_encoding(encoding, &scales)?,
            bytes: widened.as_deref().unwrap_or(scales.bytes()),
            block_rows: block[0],
            block_columns: block[1],
            overall: if encoding == Encoding::NvFp4 {
                self.overall_scale(checkpoint, name)?
            } else {
                1.0
            },
        };
        let weights = Weights::new(shape, encoding, codes.bytes(), Some(scales));
        Ok(pack(self.device, &weights)?)
    }

    /// Loads a small matrix whose products are f32 on every device. `name` is the tensor's whole
    /// name.
    pub fn f32_matrix(&mut self, name: &str, shape: [usize; 2]) -> Result<A::F32Matrix, LoadError> {
        self.unquantised(name, &shape, false, |device, weights| device.f32_matrix(weights))
    }

    pub fn vector(&mut self, name: &str, shape: &[usize]) -> Result<A::Vector, LoadError> {
        self.vector_shard(name, shape, 0..shape.iter().product())
    }

    pub fn vector_shard(
        &mut self,
        name: &str,
        shape: &[usize],
        shard: Range<usize>,
    ) -> Result<A::Vector, LoadError> {
        self.values(name, shape, shard, None)
    }

    /// Loads `<name>.weight` as the weight of a norm, times `gain`.
    pub fn norm_weight(
        &mut self,
        name: &str,
        width: usize,
        gain: f32,
    ) -> Result<A::Vector, LoadError> {
        self.values(&format!("{name}.weight"), &[width], 0..width, Some(gain))
    }

    /// Loads hash routing's table of each token id's experts, which must all be below `limit`.
    pub fn expert_table(
        &mut self,
        name: &str,
        shape: [usize; 2],
        limit: usize,
    ) -> Result<A::TopkIndices, LoadError> {
        let tensor = match self.source {
            Source::Checkpoint(checkpoint) => checkpoint.tensor(name)?,
            Source::Dummy(_) => {
                let count = shape[0] * shape[1];
                self.count(Dtype::I64, 8 * count, name.as_bytes());
                let is_read = self.progress.is_some();
                let ids = if is_read { Dummy::table(name, shape, limit) } else { vec![0; count] };
                return Ok(self.device.table(&ids, shape[1])?);
            }
        };
        let dtype = tensor.dtype();
        let tensor = self.take(tensor, &shape, dtype)?;
        let bytes = if self.progress.is_some() { tensor.bytes() } else { &[] };
        let ids: Vec<i64> = match dtype {
            Dtype::I64 => bytes.as_chunks().0.iter().map(|&id| i64::from_le_bytes(id)).collect(),
            Dtype::I32 => {
                bytes.as_chunks().0.iter().map(|&id| i32::from_le_bytes(id).into()).collect()
            }
            other => return Err(tensor.bad(format!("is {other}, where I64 or I32 is needed"))),
        };
        if let Some(id) = ids.iter().find(|id| !(0..limit as i64).contains(id)) {
            return Err(tensor.bad(format!("names expert {id}, and there are {limit}")));
        }
        let mut ids = Vec::from_iter(ids.into_iter().map(|id| id as u32));
        ids.resize(shape[0] * shape[1], 0);
        Ok(self.device.table(&ids, shape[1])?)
    }

    /// Keeps what `load` loads out of the digest. That suits weights which can change no token
    /// and no byte of the cache, and which a peer may therefore lack.
    pub fn outside_digest<T>(&mut self, load: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.digest.take();
        let loaded = load(self);
        self.digest = before;
        loaded
    }

    fn unquantised<T>(
        &mut self,
        name: &str,
        shape: &[usize],
        is_norm_weight: bool,
        pack: impl FnOnce(&mut A, &Weights<'_>) -> Result<T, BackendError>,
    ) -> Result<T, LoadError> {
        match self.source {
            Source::Checkpoint(checkpoint) => self.floats(checkpoint.tensor(name)?, shape, pack),
            Source::Dummy(dummy) => {
                self.random(name, &dummy.floats(name, as_matrix(shape), is_norm_weight), pack)
            }
        }
    }

    fn values(
        &mut self,
        name: &str,
        shape: &[usize],
        shard: Range<usize>,
        norm_gain: Option<f32>,
    ) -> Result<A::Vector, LoadError> {
        let (is_norm_weight, gain) = (norm_gain.is_some(), norm_gain.unwrap_or(1.0));
        let is_read = self.progress.is_some();
        // Random norm weights lie around one, as trained ones do.
        let is_centred = is_norm_weight && matches!(self.source, Source::Dummy(_));
        self.unquantised(name, shape, is_norm_weight, |device, weights| {
            let stored = |at| weights.value(at / weights.inputs(), at % weights.inputs());
            let value = |at| match (is_read, is_centred) {
                (false, _) => 0.0,
                (true, false) => gain * stored(at),
                (true, true) => gain * (1.0 + stored(at)),
            };
            device.vector(&Vec::from_iter(shard.map(value)))
        })
    }

    /// ModelOpt stores it, and compressed-tensors its inverse.
    fn overall_scale(&mut self, checkpoint: &'a Checkpoint, name: &str) -> Result<f32, LoadError> {
        let is_inverse = self.source.has(&format!("{name}.weight_packed"));
        let suffix = if is_inverse { "weight_global_scale" } else { "weight_scale_2" };
        let tensor = checkpoint.tensor(&format!("{name}.{suffix}"))?;
        let shape = vec![1; tensor.dimensions().min(1)];
        let tensor = self.take(tensor, &shape, Encoding::NvFp4)?;
        match (tensor.dtype(), self.progress.is_some()) {
            (Dtype::F32, true) => {
                let stored = f32::from_le_bytes(tensor.bytes().as_chunks().0[0]);
                Ok(if is_inverse { stored.recip() } else { stored })
            }
            (Dtype::F32, false) => Ok(1.0),
            (other, _) => Err(tensor.bad(format!("is {other}, where F32 is needed"))),
        }
    }

    fn floats<T>(
        &mut self,
        tensor: Tensor<'a>,
        shape: &[usize],
        pack: impl FnOnce(&mut A, &Weights<'_>) -> Result<T, BackendError>,
    ) -> Result<T, LoadError> {
        let encoding = match tensor.dtype() {
            Dtype::F32 => Encoding::F32,
            Dtype::F16 => Encoding::F16,
            Dtype::BF16 => Encoding::Bf16,
            other => {
                return Err(tensor.bad(format!("is {other}, where BF16, F16 or F32 is needed")));
            }
        };
        let tensor = self.take(tensor, shape, encoding)?;
        let weights = Weights::new(as_matrix(shape), encoding, tensor.bytes(), None);
        Ok(pack(self.device, &weights)?)
    }

    /// Checks a tensor's shape, and counts it.
    fn take(
        &mut self,
        tensor: Tensor<'a>,
        shape: &[usize],
        format: impl ToString,
    ) -> Result<Tensor<'a>, LoadError> {
        let tensor = tensor.with_shape(shape)?;
        self.count(format, tensor.bytes().len(), tensor.bytes());
        Ok(tensor)
    }

    fn random<T>(
        &mut self,
        name: &str,
        weights: &Weights<'_>,
        pack: impl FnOnce(&mut A, &Weights<'_>) -> Result<T, BackendError>,
    ) -> Result<T, LoadError> {
        let encoding = weights.encoding();
        let overall_scale = if encoding == Encoding::NvFp4 { size_of::<f32>() } else { 0 };
        let bytes = weights.bytes() + overall_scale;
        self.count(encoding, bytes, format!("{name} {encoding} {bytes}\n").as_bytes());
        Ok(pack(self.device, weights)?)
    }

    /// Counts a tensor of `bytes`, and hashes `identity`: its bytes, or what seeds dummy ones.
    fn count(&mut self, format: impl ToString, bytes: usize, identity: &[u8]) {
        *self.formats.entry(format.to_string()).or_default() += bytes as u64;
        self.tensors += 1;
        if let Some(digest) = &mut self.digest {
            digest.update(identity);
        }
        if let Some(progress) = &mut self.progress {
            progress(self.formats.values().sum());
        }
    }
}

/// BF16 values as the bytes of F32 ones.
fn widened(bytes: &[u8]) -> Vec<u8> {
    bytes.as_chunks().0.iter().flat_map(|&[low, high]| [0, 0, low, high]).collect()
}

/// Flattens a shape to `[rows, columns]`, of which the last dimension is the columns.
fn as_matrix(shape: &[usize]) -> [usize; 2] {
    let (&columns, rows) = shape.split_last().unwrap_or((&1, &[]));
    [rows.iter().product(), columns]
}
