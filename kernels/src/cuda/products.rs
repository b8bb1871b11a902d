//! Launches the matmuls, and the MoE layer.
//!
//! A *visit* is a token routed to an expert on this rank. A *run* is one tile of an expert's
//! visits.

use smallvec::SmallVec;

use super::{
    Cuda,
    arguments::{Address, Format, Product, Run},
    kernel::Grid,
    matrix::{Matrix, Stack},
    module::{Module, Tile},
    step::{Rows, TopkIndices},
};
use crate::{ExpertChoice, Experts, Routing, Scoring, Work};

const THREADS: usize = 256;

fn matmul_module(format: Format, block_scaled: bool, tile: Tile) -> Module {
    Module::Matmul { format, block_scaled: block_scaled && format >= Format::Fp8, tile }
}

impl Cuda {
    pub(super) fn multiply(&mut self, input: &Rows, products: &mut [(&Matrix, &mut Rows)]) {
        let tile = Tile::for_rows(input.len);
        let rounds = self.block_scaled;
        let module_of =
            |of: &Matrix| matmul_module(of.format, rounds && of.place.high_precision == 0, tile);
        for alike in products.chunk_by_mut(|a, b| module_of(a.0) == module_of(b.0)) {
            for three in alike.chunks_mut(3) {
                let format = three[0].0.format;
                let mut places = [Product::default(); 3];
                for ((matrix, out), place) in three.iter_mut().zip(&mut places) {
                    assert_eq!(matrix.shape(), [out.width, input.width]);
                    *place = Product { matrix: matrix.place, out: out.resize(input.len) };
                }
                let outputs = three.iter().map(|(_, out)| out.width).max().unwrap_or(0);
                let blocks = [
                    outputs.div_ceil(tile.outputs(format)),
                    input.len.div_ceil(tile.tokens()),
                    three.len(),
                ];
                let [first, second, third] = &places;
                let module = module_of(three[0].0);
                let sizes = three.iter().map(|(matrix, _)| matrix.size());
                self.queue.describe_next(|| Work::products(sizes, self.step.tokens.min(input.len)));
                self.queue.launch(
                    module,
                    "multiply",
                    Grid::new(blocks, THREADS),
                    &[input, &input.len, first, second, third],
                );
            }
        }
    }

    pub(super) fn multiply_groups(&mut self, input: &Rows, groups: &Stack, out: &mut Rows) {
        let tile = Tile::for_rows(input.len);
        let count = groups.matrices.len();
        let [outputs, _] = groups.shape();
        let inputs = groups.matrices.iter().map(|matrix| matrix.shape()[1]).sum();
        assert_eq!([count * outputs, inputs], [out.width, input.width]);
        let out = out.resize(input.len);
        let sizes = groups.matrices.iter().map(Matrix::size);
        self.queue.describe_next(|| Work::products(sizes, self.step.tokens));
        for &format in &groups.formats {
            let blocks =
                [outputs.div_ceil(tile.outputs(format)), input.len.div_ceil(tile.tokens()), count];
            let module = matmul_module(format, self.block_scaled, tile);
            let grid = Grid::new(blocks, THREADS);
            self.queue.launch(
                module,
                "multiply_groups",
                grid,
                &[input, &input.len, &inputs, &groups.table, &groups.first_inputs, &out],
            );
        }
    }

    pub(super) fn launch_router(
        &mut self,
        logits: &Rows,
        routing: &Routing<Self>,
        out: &TopkIndices,
    ) {
        let (table, bias, groups, kept) = match &routing.choice {
            ExpertChoice::Hash(table) => (table.place(), Address::default(), 1, 1),
            ExpertChoice::TopK { bias, groups, kept_groups } => {
                (Default::default(), bias.start, *groups, *kept_groups)
            }
        };
        let experts = logits.width;
        let softplus = routing.scoring == Scoring::SqrtSoftplus;
        let shared_bytes = 8 * (experts + groups + out.width);
        self.queue.launch(
            Module::Experts,
            "route",
            Grid { shared_bytes, ..Grid::new([logits.len, 1, 1], experts) },
            &[
                &self.step.place,
                &self.step.gathered_tokens.unwrap_or_default(),
                logits,
                &experts,
                &softplus,
                &table,
                &bias,
                &groups,
                &kept,
                &routing.normalised,
                &routing.factor,
                &out.place(),
            ],
        );
    }

    pub(super) fn launch_experts(
        &mut self,
        input: &Rows,
        (topk, weights): (&TopkIndices, &Rows),
        Experts { first, parts, first_part, gate, up, down }: &Experts<Self>,
        limit: f32,
        out: &Rows,
    ) {
        let local = up.matrices.len();
        let [inner, width] = up.shape();
        assert_eq!([gate.shape(), down.shape()], [[inner, input.width], [width, inner]]);
        let choices = input.len * topk.width;
        let visits = input.len * topk.width.min(local);
        // The tile suits twice the mean load: a busy expert reads its weights again for each run.
        let tile = Tile::for_rows(input.len.min(2 * choices.div_ceil(weights.width)));
        let max_runs = visits.min(local + visits / tile.tokens());
        let [runs, tokens, places, gates, ups, results] = self.queue.scratch([
            size_of::<Run>() * max_runs,
            4 * visits,
            4 * choices,
            4 * visits * inner,
            4 * visits * inner,
            4 * visits * width,
        ]);
        self.queue.launch(
            Module::Experts,
            "plan_visits",
            Grid { shared_bytes: 4 * local, ..Grid::new([1; 3], choices.max(local)) },
            &[
                &topk.place(),
                &input.len,
                first,
                &local,
                &tile.tokens(),
                &runs,
                &max_runs,
                &tokens,
                &places,
            ],
        );

        let multiply = |cuda: &mut Self,
                        input: Address,
                        sources: Address,
                        stacks: &[(&Stack, Address)]| {
            let mut formats: SmallVec<[_; 4]> =
                stacks.iter().flat_map(|(stack, _)| stack.formats.iter().copied()).collect();
            formats.sort_unstable();
            formats.dedup();
            let [(first, first_out), (last, last_out)] = [stacks[0], stacks[stacks.len() - 1]];
            let sizes = stacks.iter().map(|(stack, _)| stack.matrices[0].size());
            let routed = [cuda.step.tokens, topk.width];
            cuda.queue.describe_next(|| Work::experts(sizes, [local, weights.width], routed));
            for format in formats {
                let blocks =
                    [first.shape()[0].div_ceil(tile.outputs(format)), max_runs, stacks.len()];
                cuda.queue.launch(
                    matmul_module(format, cuda.block_scaled, tile),
                    "multiply_experts",
                    Grid::new(blocks, THREADS),
                    &[&input, &sources, &runs, &first.table, &first_out, &last.table, &last_out],
                );
            }
        };
        multiply(self, input.start(), tokens, &[(gate, gates), (up, ups)]);
        self.pointwise("swiglu", [visits, inner], &[&gates, &ups, &limit, &inner]);
        multiply(self, gates, Address::default(), &[(down, results)]);
        self.queue.launch(
            Module::Experts,
            "add_visits",
            Grid::channels(input.len, out.width),
            &[
                &results,
                &places,
                &topk.place(),
                weights,
                &weights.width,
                parts,
                first_part,
                out,
                &out.width,
                &width,
            ],
        );
    }
}
