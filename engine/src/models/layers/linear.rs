//! Linear layers with an optional bias, split over the tensor-parallel ranks.

use std::ops::Range;

use baton_kernels::{Allocator, Backend};

use crate::{LoadError, loader::Loader, models::Pass};

pub struct Linear<A: Allocator> {
    weight: A::Matrix,
    bias: Option<A::Vector>,
}

impl<A: Allocator> Linear<A> {
    /// This rank computes the outputs in `shard`, from all the inputs.
    pub fn column_parallel(
        loader: &mut Loader<'_, A>,
        name: &str,
        shape @ [outputs, _]: [usize; 2],
        shard: Range<usize>,
        has_bias: bool,
    ) -> Result<Self, LoadError> {
        let weight = loader.column_parallel(name, shape, shard.clone())?;
        let bias =
            has_bias.then(|| loader.vector_shard(&format!("{name}.bias"), &[outputs], shard));
        Ok(Self { weight, bias: bias.transpose()? })
    }

    /// This rank computes a partial sum of all the outputs, from the inputs in `shard`. Only rank 0
    /// adds the bias, so that the all-reduce has it once.
    pub fn row_parallel(
        loader: &mut Loader<'_, A>,
        name: &str,
        shape @ [outputs, _]: [usize; 2],
        shard: Range<usize>,
        has_bias: bool,
    ) -> Result<Self, LoadError> {
        let weight = loader.row_parallel(name, shape, shard)?;
        let adds_bias = has_bias && loader.rank.index == 0;
        let bias = adds_bias.then(|| loader.vector(&format!("{name}.bias"), &[outputs]));
        Ok(Self { weight, bias: bias.transpose()? })
    }
}

/// Applies several linear layers to one input, with a single matmul operation.
pub fn project<B: Backend, const N: usize>(
    pass: &mut Pass<'_, B>,
    input: &B::Rows,
    mut layers: [(&Linear<B>, &mut B::Rows); N],
) {
    pass.matmul(input, &mut layers.each_mut().map(|(linear, out)| (&linear.weight, &mut **out)));
    for (linear, out) in layers {
        if let Some(bias) = &linear.bias {
            pass.add_bias(out, bias);
        }
    }
}
