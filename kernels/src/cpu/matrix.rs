//! Weights packed in panels.
//!
//! A panel holds 32 outputs, input by input, so a product reads it front to back and keeps one
//! running sum for each output and scale. No sum is ever split across lanes, tiles or threads.

use super::{
    arena::{Allocation, Arena},
    formats::{Format, HALF_PANEL, PANEL, with_format},
    simd::{Isa, Simd},
    threads::Threads,
};
use crate::{BackendError, Encoding, Weights, profile::MatrixSize};

/// A checkpoint has each output's weights together, so several inputs are read from each at a time.
const PACKED_AT_ONCE: usize = 16;

pub struct Matrix {
    pub(super) outputs: usize,
    pub(super) inputs: usize,
    pub(super) encoding: Encoding,
    /// A panel is runs of this many inputs, each after its scales.
    pub(super) run: usize,
    pub(super) overall_scale: f32,
    panel_bytes: usize,
    panels: Allocation,
}

impl Matrix {
    pub(super) fn pack(
        isa: Isa,
        weights: &Weights<'_>,
        arena: &mut Arena,
        threads: &mut Threads,
    ) -> Result<Self, BackendError> {
        let outputs = weights.outputs();
        let inputs = weights.inputs();
        let encoding = weights.encoding;
        let run = weights.inputs_per_scale();
        let panel_bytes =
            with_format!(encoding, |F| inputs * F::BYTES + inputs.div_ceil(run) * F::SCALE_BYTES);
        let nibbles = isa.nibbles();
        let panels = arena.add(outputs.div_ceil(PANEL) * panel_bytes, |panels| {
            threads.for_chunks(panels, panel_bytes, 1, |panel, to, _| {
                let first = panel * PANEL;
                with_format!(encoding, |F| pack_panel::<F>(weights, first, run, &nibbles, to));
            })
        })?;
        let overall_scale = weights.overall_scale();
        Ok(Self { outputs, inputs, encoding, run, overall_scale, panel_bytes, panels })
    }

    pub(super) fn size(&self) -> MatrixSize {
        ([self.outputs, self.inputs], self.panels() * self.panel_bytes)
    }

    pub(super) fn panels(&self) -> usize {
        self.outputs.div_ceil(PANEL)
    }

    #[inline(always)]
    pub(super) fn panel(&self, panel: usize) -> &[u8] {
        &self.panels.bytes()[panel * self.panel_bytes..][..self.panel_bytes]
    }

    /// The scales and the weights of each run of `panel`.
    #[inline(always)]
    pub(super) fn runs<'a, F: Format>(
        &self,
        panel: &'a [u8],
    ) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        panel.chunks(F::SCALE_BYTES + self.run * F::BYTES).map(|run| run.split_at(F::SCALE_BYTES))
    }

    /// Unpacks one output's weights, so that a tied embedding needs no copy of its own.
    #[inline(always)]
    pub(super) fn read_output<S: Simd>(&self, simd: S, output: usize, to: &mut [f32]) {
        let half = output % PANEL / HALF_PANEL;
        let lane = output % HALF_PANEL;
        let first = lane - lane % S::LANES;
        let mut lanes = [0.0; HALF_PANEL];
        with_format!(self.encoding, |F| {
            let runs = self.runs::<F>(self.panel(output / PANEL));
            for ((scales, weights), to) in runs.zip(to.chunks_mut(self.run)) {
                let scales = F::scales(simd, scales, first, self.overall_scale);
                for (packed, to) in weights.chunks_exact(F::BYTES).zip(to) {
                    simd.store(
                        simd.mul(F::unpack(simd, packed, first)[half], scales[half]),
                        &mut lanes,
                    );
                    *to = lanes[lane - first];
                }
            }
        });
    }
}

fn pack_panel<F: Format>(
    weights: &Weights<'_>,
    first_output: usize,
    run: usize,
    nibbles: &[usize; PANEL],
    to: &mut [u8],
) {
    let outputs = first_output..weights.outputs().min(first_output + PANEL);
    for (start, to) in (0..).step_by(run).zip(to.chunks_mut(F::SCALE_BYTES + run * F::BYTES)) {
        let (scales, to) = to.split_at_mut(F::SCALE_BYTES);
        let inputs = start..start + to.len() / F::BYTES;
        outputs.clone().for_each(|output| F::pack_scale(weights, output, inputs.clone(), scales));
        for (first, to) in
            inputs.step_by(PACKED_AT_ONCE).zip(to.chunks_mut(PACKED_AT_ONCE * F::BYTES))
        {
            let mut bits = [[0; PANEL]; PACKED_AT_ONCE];
            let count = to.len() / F::BYTES;
            for (column, output) in outputs.clone().enumerate() {
                let mut own = [0; PACKED_AT_ONCE];
                weights.bits_from(output, first, &mut own[..count]);
                bits.iter_mut().zip(own).for_each(|(bits, own)| bits[column] = own);
            }
            bits.iter()
                .zip(to.chunks_exact_mut(F::BYTES))
                .for_each(|(bits, to)| F::pack(*bits, nibbles, to));
        }
    }
}
