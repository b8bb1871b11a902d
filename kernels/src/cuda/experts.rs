//! The MoE layer.
//!
//! A *visit* is a token routed to an expert on this rank. A *run* is one tile of an expert's
//! visits.

use super::{
    Cuda,
    arguments::{Address, Format, Run},
    jobs::Product,
    matrix::Stack,
    module::Tile,
    passes::{AddVisits, Pass, PlanVisits, Route},
    pending::Access,
    rows::{Rows, TopkIndices, View},
};
use crate::{ExpertChoice, Experts, MoeOps, Routing, Work};

/// Where a step's visits are listed, and how they are cut.
struct Visits {
    tile: Tile,
    runs: Address,
    max_runs: usize,
    /// How many runs there are if all experts are equally likely.
    mean_runs: usize,
    listed: Access,
    /// For the profile: the experts here and in all, and the tokens and each one's experts.
    experts: [usize; 2],
    choices: [usize; 2],
}

impl Cuda {
    fn expert_product(
        &mut self,
        visits: &Visits,
        input: View,
        sources: Address,
        stacks: &[&Stack],
        out: View,
    ) -> Product {
        let whole = 0..input.width;
        let mut product = self.product(input, &[whole], &stacks[0].kinds, visits.tile, out);
        product.job.matrices = stacks[0].table.start;
        product.job.runs = visits.runs;
        product.job.sources = sources;
        product.job.row_blocks = visits.max_runs as u32;
        product.busy_row_blocks = visits.mean_runs;
        product.accesses.push(visits.listed);
        let sizes = stacks.iter().map(|stack| stack.matrices[0].size());
        product.work = self.queue.work(|| Work::experts(sizes, visits.experts, visits.choices));
        product
    }
}

impl MoeOps for Cuda {
    fn zero(&mut self, like: &Rows, out: &mut Rows) {
        self.copy_heads(None, out.resize(like.len), [1, out.width], [0, 0]);
    }

    fn route(&mut self, logits: &mut Rows, routing: &Routing<Self>, out: &mut TopkIndices) {
        let (table, bias, groups, kept_groups) = match &routing.choice {
            ExpertChoice::Hash(table) => (table.place(), Address::default(), 1, 1),
            ExpertChoice::TopK { bias, groups, kept_groups } => {
                (Default::default(), bias.start, *groups, *kept_groups)
            }
        };
        let route = Route {
            ids: self.step.gathered_tokens.unwrap_or_default(),
            scores: logits.floats(),
            bias,
            table,
            out: out.place(),
            experts: logits.width as u32,
            scoring: routing.scoring as u32,
            groups: groups as u32,
            kept_groups: kept_groups as u32,
            is_normalised: routing.normalised.into(),
            factor: routing.factor,
        };
        let accesses = [logits.written(), out.read(logits.len).written()];
        let mut pass = Pass::new(route, [logits.len, logits.width], &accesses);
        pass.shared_bytes = 8 * (logits.width + groups + out.width);
        self.queue.pass(pass);
    }

    fn add_experts(
        &mut self,
        input: &Rows,
        (topk, weights): (&TopkIndices, &Rows),
        Experts { first, parts, first_part, gate, up, down }: &Experts<Self>,
        limit: f32,
        out: &mut Rows,
    ) {
        let (tokens, local, all) = (input.len, up.matrices.len(), weights.width);
        let [inner, width] = up.shape();
        assert_eq!([gate.shape(), down.shape()], [[inner, input.width], [width, inner]]);
        let choices = tokens * topk.width;
        let most = tokens * topk.width.min(local);
        // The tile suits twice the mean load: a busy expert reads its weights again for each run.
        let has_f32 = [gate, up, down].iter().any(|stack| stack.kinds[0].0 == Format::F32);
        let tile = Tile::for_rows(tokens.min(2 * choices.div_ceil(all)));
        let tile = if has_f32 { tile.min(Tile::Medium) } else { tile };
        let max_runs = most.min(local + most / tile.tokens());
        let is_paired = gate.matrices.iter().zip(&up.matrices).all(|(a, b)| a.kind == b.kind);
        let shapes = [(inner, input.is_rounded), (width, false), (inner, false), (inner, false)];
        let [activated, results, gates, ups] =
            shapes.map(|(width, is_rounded)| View::new(most, width, is_rounded));
        let unpaired_bytes = if is_paired { 0 } else { gates.bytes() };
        let [runs, sources, places, at @ ..] = self.queue.scratch([
            size_of::<Run>() * max_runs,
            4 * most,
            4 * choices,
            activated.bytes(),
            results.bytes(),
            unpaired_bytes,
            unpaired_bytes,
        ]);
        let [activated, results, gates, ups] =
            [activated.at(at[0]), results.at(at[1]), gates.at(at[2]), ups.at(at[3])];
        let mean = (choices * local).div_ceil(all);
        let visits = Visits {
            tile,
            runs,
            max_runs,
            mean_runs: mean.min(local).max(mean / tile.tokens()),
            listed: Access::to_bytes(runs, (at[0].0 - runs.0) as usize),
            experts: [local, all],
            choices: [tokens, topk.width],
        };

        let plan = PlanVisits {
            topk: topk.place(),
            runs,
            token_of_visit: sources,
            visit_of_choice: places,
            arrivals: self.queue.counters(1),
            tokens: tokens as u32,
            first_expert: *first as u32,
            experts: local as u32,
            run_length: tile.tokens() as u32,
            max_runs: max_runs as u32,
            unused: 0,
        };
        let accesses = [topk.read(tokens), visits.listed.written()];
        let mut plan = Pass::new(plan, [tokens, choices.max(local)], &accesses);
        plan.shared_bytes = 4 * local;
        self.queue.pass(plan);

        if is_paired {
            let mut both = self.expert_product(&visits, **input, sources, &[gate, up], activated);
            (both.job.ups, both.job.is_gated, both.job.limit) = (up.table.start, 1, limit);
            self.queue.product(both);
        } else {
            for (stack, out) in [(gate, gates), (up, ups)] {
                let product = self.expert_product(&visits, **input, sources, &[stack], out);
                self.queue.product(product);
            }
            self.swiglu_pass([gates, ups], limit, activated);
        }
        let product = self.expert_product(&visits, activated, Address::default(), &[down], results);
        self.queue.product(product);

        let add = AddVisits {
            results: results.place(),
            to: out.place(),
            topk: topk.place(),
            visit_of_choice: places,
            weights: weights.floats(),
            experts: all as u32,
            parts: *parts as u32,
            first_part: *first_part as u32,
            own_parts: (out.width / width) as u32,
            width: width as u32,
            unused: 0,
        };
        let reads =
            [results.read().across_rows(), visits.listed, topk.read(tokens), weights.read()];
        self.queue.pass(Pass::new(
            add,
            [tokens, width / 8],
            &[&reads[..], &[out.written()]].concat(),
        ));
    }
}
