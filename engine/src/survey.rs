//! Goes through a rank's weights without loading them, to count or to hash them.

use std::{collections::BTreeMap, thread};

use baton_kernels::{Allocator, BackendError, Encoding, Parallelism, Split, Weights};

use crate::{Blueprint, LoadError, loader::Loader, models::Architecture, rank::Rank};

/// What loading one rank would take. As a device, it holds nothing and counts.
#[derive(Default)]
pub struct Survey {
    /// The bytes that are read, by format.
    pub formats: BTreeMap<String, u64>,
    pub tensors: usize,
    /// What the weights take on the device, and the activations.
    pub weight_bytes: usize,
    pub activation_bytes: usize,
}

impl Blueprint {
    pub(crate) fn survey(&self, index: usize) -> Result<Survey, LoadError> {
        self.survey_of(&self.architecture, self.rank(index))
    }

    pub(crate) fn survey_of(
        &self,
        architecture: &Architecture,
        rank: Rank,
    ) -> Result<Survey, LoadError> {
        Ok(self.walk(architecture, rank, None)?.0)
    }

    /// Goes through all that `rank` would load, and gives it to `digest`.
    fn walk(
        &self,
        architecture: &Architecture,
        rank: Rank,
        digest: Option<blake3::Hasher>,
    ) -> Result<(Survey, Option<blake3::Hasher>), LoadError> {
        let mut survey = Survey::default();
        let layout = self.layout.with_spec(architecture.cache_of(&self.options, rank))?;
        let mut loader = Loader::new(&self.source, &mut survey, rank, None);
        loader.digest = digest;
        architecture.survey(&mut loader, &layout, self.options.capacity())?;
        let Loader { formats, tensors, digest, .. } = loader;
        Ok((Survey { formats, tensors, ..survey }, digest))
    }

    /// A hash of the weights that does not depend on the layout: that of all which a
    /// tensor-parallel rank for each part of the sums would load.
    pub(crate) fn hash_weights(&self) -> Result<blake3::Hash, LoadError> {
        let parts = self.options.sum_parts;
        let hash = |index| {
            let rank = self.architecture.rank(Parallelism::new(Split::Tensor, parts), index, parts);
            self.walk(&self.architecture, rank, Some(blake3::Hasher::new())).map(|own| own.1)
        };
        thread::scope(|scope| {
            let threads = Vec::from_iter((0..parts).map(|index| scope.spawn(move || hash(index))));
            let mut all = blake3::Hasher::new();
            for thread in threads {
                let own = thread.join().or(Err(BackendError::RankLost))??.unwrap_or_default();
                all.update(own.finalize().as_bytes());
            }
            if let Some(tables) = &self.tables {
                all.update(tables.digest(self.options.digest_cache.as_deref())?.as_bytes());
            }
            Ok(all.finalize())
        })
    }
}

impl Survey {
    pub fn device_bytes(&self) -> usize {
        self.weight_bytes.saturating_add(self.activation_bytes)
    }

    fn count(&mut self, bytes: usize) -> Result<(), BackendError> {
        self.weight_bytes = self.weight_bytes.saturating_add(bytes);
        Ok(())
    }
}

impl Allocator for Survey {
    type Matrix = ();
    type Stack = ();
    type F32Matrix = ();
    type Vector = ();
    type Rows = ();
    type TopkIndices = ();
    type HostRows = ();

    fn matrix(&mut self, weights: &Weights<'_>) -> Result<(), BackendError> {
        // A GPU widens F16.
        self.count(weights.bytes() << u8::from(weights.encoding() == Encoding::F16))
    }

    fn stack(&mut self, _: Vec<()>) -> Result<(), BackendError> {
        Ok(())
    }

    fn f32_matrix(&mut self, weights: &Weights<'_>) -> Result<(), BackendError> {
        self.count(4 * weights.outputs() * weights.inputs())
    }

    fn vector(&mut self, values: &[f32]) -> Result<(), BackendError> {
        self.count(size_of_val(values))
    }

    fn rows(&mut self, capacity: usize, width: usize) -> Result<(), BackendError> {
        let bytes = capacity.saturating_mul(width).saturating_mul(4);
        self.activation_bytes = self.activation_bytes.saturating_add(bytes);
        Ok(())
    }

    fn topk_indices(&mut self, capacity: usize, width: usize) -> Result<(), BackendError> {
        self.rows(capacity, width)
    }

    fn host_rows(&mut self, capacity: usize, bytes: usize) -> Result<(), BackendError> {
        self.rows(capacity, bytes.div_ceil(4))
    }

    fn table(&mut self, ids: &[u32], _: usize) -> Result<(), BackendError> {
        self.count(size_of_val(ids))
    }
}
