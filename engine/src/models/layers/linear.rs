//! Linear layers with an optional bias, split over the ranks.

use std::ops::Range;

use baton_kernels::{Allocator, Backend, BackendError};

use crate::{LoadError, loader::Loader, models::Pass, rank::Share};

/// This rank computes some of the outputs, from all the inputs.
pub struct Linear<A: Allocator> {
    weight: A::Matrix,
    bias: Option<A::Vector>,
}

/// This rank computes some parts of the sum for all the outputs, each from some of the inputs.
pub struct RowParallel<A: Allocator> {
    parts: A::Stack,
    /// It belongs to the first part, so that the sum has it once.
    bias: Option<A::Vector>,
}

impl<A: Allocator> Linear<A> {
    /// Every layout cuts the outputs at multiples of `grain`.
    pub fn column_parallel(
        loader: &mut Loader<'_, A>,
        name: &str,
        shape @ [outputs, _]: [usize; 2],
        (shard, grain): (Range<usize>, usize),
        has_bias: bool,
    ) -> Result<Self, LoadError> {
        let weight = loader.column_parallel(name, shape, shard.clone(), grain)?;
        let bias =
            has_bias.then(|| loader.vector_shard(&format!("{name}.bias"), &[outputs], shard));
        Ok(Self { weight, bias: bias.transpose()? })
    }
}

impl<A: Allocator> RowParallel<A> {
    /// `cuts` are the inputs of each of this rank's parts.
    pub fn load(
        loader: &mut Loader<'_, A>,
        name: &str,
        shape @ [outputs, _]: [usize; 2],
        cuts: Vec<Range<usize>>,
        has_bias: bool,
    ) -> Result<Self, LoadError> {
        let adds_bias = has_bias && cuts[0].start == 0;
        let parts = loader.row_parallel(name, shape, cuts)?;
        let bias = adds_bias.then(|| loader.vector(&format!("{name}.bias"), &[outputs]));
        Ok(Self { parts, bias: bias.transpose()? })
    }
}

/// Space for a rank's `share` of the parts of a sum of `[tokens, width]`.
pub fn parts_buffer<A: Allocator>(
    device: &mut A,
    share: Share,
    [tokens, width]: [usize; 2],
) -> Result<A::Rows, BackendError> {
    device.rounded_rows(tokens, share.own_parts().len() * width)
}

impl<B: Backend> RowParallel<B> {
    /// Leaves the sum of the `parts` to the caller.
    pub fn compute_parts(&self, pass: &mut Pass<'_, B>, input: &B::Rows, parts: &mut B::Rows) {
        pass.matmul_groups(input, &self.parts, parts);
        if let Some(bias) = &self.bias {
            pass.add_bias(parts, bias);
        }
    }

    pub fn forward(
        &self,
        pass: &mut Pass<'_, B>,
        input: &B::Rows,
        parts: &mut B::Rows,
        out: &mut B::Rows,
    ) {
        self.compute_parts(pass, input, parts);
        pass.sum_parts(parts, out);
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
