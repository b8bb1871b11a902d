//! The CRCs of one rank's weights, as they were when they had been loaded.

use baton_kernels::{Backend, BackendError};

pub struct WeightDigests {
    rank: usize,
    at_load: Option<Vec<u32>>,
}

impl WeightDigests {
    pub fn of_rank(rank: usize) -> Self {
        Self { rank, at_load: None }
    }

    /// The first call takes the CRCs, and each later one compares the weights with them.
    pub fn check(&mut self, backend: &mut impl Backend) -> Result<(), BackendError> {
        let found = backend.weight_checksums()?;
        let at_load = self.at_load.get_or_insert_with(|| found.clone());
        match at_load.iter().zip(&found).filter(|(then, now)| then != now).count() {
            0 => Ok(()),
            changed => Err(BackendError::WeightsChanged { rank: self.rank, changed }),
        }
    }
}
