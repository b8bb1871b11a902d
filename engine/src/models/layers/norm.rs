//! RMSNorm.

use baton_kernels::{Allocator, Backend};

use crate::{LoadError, loader::Loader, models::Pass};

pub struct RmsNorm<A: Allocator> {
    /// `[width]`, replicated.
    weight: A::Vector,
    eps: f32,
}

impl<A: Allocator> RmsNorm<A> {
    pub fn load(
        loader: &mut Loader<'_, A>,
        name: &str,
        width: usize,
        eps: f32,
    ) -> Result<Self, LoadError> {
        Self::load_scaled(loader, name, width, eps, 1.0)
    }

    /// Its result is multiplied by `gain`.
    pub fn load_scaled(
        loader: &mut Loader<'_, A>,
        name: &str,
        width: usize,
        eps: f32,
        gain: f32,
    ) -> Result<Self, LoadError> {
        Ok(Self { weight: loader.norm_weight(name, width, gain)?, eps })
    }
}

impl<B: Backend> RmsNorm<B> {
    /// In a row that is wider than the weight, each `width` channels are normalised by themselves.
    pub fn forward(&self, pass: &mut Pass<'_, B>, input: &B::Rows, out: &mut B::Rows) {
        pass.rms_norm(input, &self.weight, self.eps, out);
    }
}
