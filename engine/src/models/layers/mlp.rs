//! The gated MLP (SwiGLU): `down(silu(gate(x)) * up(x))`.

use baton_kernels::{Allocator, Backend, BackendError};

use super::{
    Sublayer,
    linear::{Linear, RowParallel, parts_buffer, project},
};
use crate::{LoadError, loader::Loader, models::Pass, rank::Share};

/// What a checkpoint calls the three matrices.
#[derive(Clone, Copy)]
pub struct MlpNames {
    pub gate: &'static str,
    pub up: &'static str,
    pub down: &'static str,
}

impl MlpNames {
    pub const TRANSFORMERS: Self = Self { gate: "gate_proj", up: "up_proj", down: "down_proj" };
    pub const NUMBERED: Self = Self { gate: "w1", up: "w3", down: "w2" };
}

#[derive(Clone, Copy)]
pub struct MlpConfig {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub names: MlpNames,
    pub has_bias: bool,
    /// The gate and up activations are clamped to this. It is infinite in most models.
    pub swiglu_limit: f32,
}

/// `[intermediate_size, hidden_size]` each, column-parallel.
pub struct GateUp<A: Allocator> {
    gate: Linear<A>,
    up: Linear<A>,
}

pub struct Mlp<A: Allocator> {
    gate_up: GateUp<A>,
    /// `[hidden_size, intermediate_size]`, row-parallel.
    down: RowParallel<A>,
    swiglu_limit: f32,
}

pub struct MlpBuffers<A: Allocator> {
    /// `[tokens, this rank's share of intermediate_size]` each.
    gate: A::Rows,
    up: A::Rows,
    /// `[tokens, this rank's parts * hidden_size]`.
    pub parts: A::Rows,
}

impl MlpConfig {
    pub fn load<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        prefix: &str,
        share: Share,
    ) -> Result<Mlp<A>, LoadError> {
        let gate_up = self.load_gate_up(loader, prefix, share)?;
        self.load_down(loader, prefix, share, gate_up)
    }

    /// The first half of [`load`](Self::load), for a family that loads other tensors in between.
    pub fn load_gate_up<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        prefix: &str,
        share: Share,
    ) -> Result<GateUp<A>, LoadError> {
        let shape = [self.intermediate_size, self.hidden_size];
        let shard =
            (share.channels(self.intermediate_size), share.channel_grain(self.intermediate_size));
        let mut load = |name| {
            let name = format!("{prefix}.{name}");
            Linear::column_parallel(loader, &name, shape, shard.clone(), self.has_bias)
        };
        Ok(GateUp { gate: load(self.names.gate)?, up: load(self.names.up)? })
    }

    /// The second half of [`load`](Self::load).
    pub fn load_down<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        prefix: &str,
        share: Share,
        gate_up: GateUp<A>,
    ) -> Result<Mlp<A>, LoadError> {
        let name = format!("{prefix}.{}", self.names.down);
        let shape = [self.hidden_size, self.intermediate_size];
        let cuts = share.channel_cuts(self.intermediate_size);
        let down = RowParallel::load(loader, &name, shape, cuts, self.has_bias)?;
        Ok(Mlp { gate_up, down, swiglu_limit: self.swiglu_limit })
    }

    pub fn buffers<A: Allocator>(
        &self,
        device: &mut A,
        share: Share,
        tokens: usize,
    ) -> Result<MlpBuffers<A>, BackendError> {
        let width = share.channels(self.intermediate_size).len();
        Ok(MlpBuffers {
            gate: device.rounded_rows(tokens, width)?,
            up: device.rows(tokens, width)?,
            parts: parts_buffer(device, share, [tokens, self.hidden_size])?,
        })
    }
}

impl<B: Backend> Mlp<B> {
    pub fn activate(&self, pass: &mut Pass<'_, B>, input: &B::Rows, buffers: &mut MlpBuffers<B>) {
        let MlpBuffers { gate, up, .. } = buffers;
        project(pass, input, [(&self.gate_up.gate, gate), (&self.gate_up.up, up)]);
        pass.swiglu(gate, up, self.swiglu_limit);
    }

    /// Follows [`activate`](Self::activate), and leaves the sum of the parts to the caller.
    pub fn compute_parts(&self, pass: &mut Pass<'_, B>, buffers: &mut MlpBuffers<B>) {
        self.down.compute_parts(pass, &buffers.gate, &mut buffers.parts);
    }
}

impl<B: Backend> Sublayer<B> for Mlp<B> {
    type Buffers = MlpBuffers<B>;

    fn forward(
        &self,
        pass: &mut Pass<'_, B>,
        input: &B::Rows,
        buffers: &mut MlpBuffers<B>,
        out: &mut B::Rows,
    ) {
        self.activate(pass, input, buffers);
        self.compute_parts(pass, buffers);
        pass.sum_parts(&buffers.parts, out);
        pass.trace("mlp", out);
    }
}
