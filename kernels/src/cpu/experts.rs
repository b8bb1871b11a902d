//! The MoE layer: routes tokens to experts, and runs each expert once on all its tokens.
#![allow(unsafe_code)]

use std::ops::Range;

use super::{
    Cpu, Rows, TopkIndices,
    math::{exp, index_of, keep_highest, sigmoid, sort_key},
    matmul::{Product, interleave, multiply},
    matrix::Matrix,
    pointwise,
    simd::vectorize,
    threads::DisjointSlice,
    topk,
};
use crate::{ExpertChoice, Experts, Routing, Scoring};

/// Above this, softplus is its argument to within f32's precision.
const SOFTPLUS_LINEAR: f32 = 20.0;

pub fn route(cpu: &mut Cpu, logits: &mut Rows, routing: &Routing<Cpu>, out: &mut TopkIndices) {
    let tokens = logits.len();
    let experts = logits.width();
    let count = out.width();
    let (rows, gathered) = (&cpu.batch.rows, &cpu.exchange.gathered_tokens);
    let id_of = |row: usize| if gathered.is_empty() { rows[row].token } else { gathered[row] };
    let lists = DisjointSlice::new(out.lists(tokens));
    cpu.threads.for_rows(logits.resize(tokens), experts, |token, scores, scratch| {
        routing.scoring.apply(scores);
        // SAFETY: each token's list is written by the one task that has its row.
        let list = unsafe { lists.claim(token * (count + 1)..(token + 1) * (count + 1)) };
        let chosen = match &routing.choice {
            ExpertChoice::Hash(table) => {
                let ids = table.list(id_of(token) as usize).unwrap_or_default();
                topk::fill(list, ids.iter().copied())
            }
            ExpertChoice::TopK { bias, groups, kept_groups } => {
                let [sort_keys, group_keys] = scratch.carve([experts, *groups]);
                let biased = |expert: usize| scores[expert] + bias[expert];
                (0..experts)
                    .for_each(|expert| sort_keys[expert] = sort_key(biased(expert), expert));
                drop_worst_groups(sort_keys, group_keys, *kept_groups, biased);
                topk::fill(list, keep_highest(sort_keys, count).iter().copied().map(index_of))
            }
        };
        let sum: f32 = chosen.iter().map(|&expert| scores[expert as usize]).sum();
        let divisor = if routing.normalised { sum + 1e-20 } else { 1.0 };
        // A NaN score outside the top-k must still show in the result.
        let factor =
            if scores.iter().any(|score| score.is_nan()) { f32::NAN } else { routing.factor };
        scores.iter_mut().for_each(|score| *score = *score / divisor * factor);
    });
}

/// Zeroes the sort keys of the experts outside the `kept` groups whose best two scores sum highest.
fn drop_worst_groups(
    sort_keys: &mut [u64],
    groups: &mut [u64],
    kept: usize,
    score: impl Fn(usize) -> f32,
) {
    if kept == groups.len() {
        return;
    }
    let size = sort_keys.len() / groups.len();
    for (group, members) in sort_keys.chunks_mut(size).enumerate() {
        let best_two =
            keep_highest(members, 2).iter().map(|&sort_key| score(index_of(sort_key) as usize));
        groups[group] = sort_key(best_two.sum(), group);
    }
    keep_highest(groups, kept);
    for &group in &groups[kept..] {
        sort_keys[index_of(group) as usize * size..][..size].fill(0);
    }
}

impl Scoring {
    fn apply(self, logits: &mut [f32]) {
        let top = logits.iter().copied().fold(f32::MIN, f32::max);
        for logit in logits.iter_mut() {
            *logit = match self {
                Self::Sigmoid => sigmoid(*logit),
                Self::SqrtSoftplus if *logit > SOFTPLUS_LINEAR => logit.sqrt(),
                Self::SqrtSoftplus => libm::log1pf(libm::expf(*logit)).sqrt(),
                Self::Softmax => exp(*logit - top),
            };
        }
        if self == Self::Softmax {
            let sum: f32 = logits.iter().sum();
            logits.iter_mut().for_each(|score| *score /= sum);
        }
    }
}

/// Every visit, which is a token routed to an expert on this rank, sorted by expert.
struct Visits {
    /// The expert and the token of each visit.
    pairs: Vec<(u32, usize)>,
    /// Each expert that is visited, by its place in the stacks, and its range of `pairs`.
    runs: Vec<(usize, Range<usize>)>,
}

impl Visits {
    fn new(topk: &TopkIndices, tokens: usize, local: Range<usize>) -> Self {
        let of_token = |token| topk.list(token).into_iter().flatten().map(move |&e| (e, token));
        let mut pairs: Vec<_> = (0..tokens).flat_map(of_token).collect();
        pairs.retain(|&(expert, _)| local.contains(&(expert as usize)));
        pairs.sort_unstable();
        let mut end = 0;
        let runs = pairs.chunk_by(|a, b| a.0 == b.0).map(|run| {
            end += run.len();
            (run[0].0 as usize - local.start, end - run.len()..end)
        });
        Self { runs: runs.collect(), pairs }
    }

    fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.runs.iter().map(|(_, run)| run.clone())
    }

    fn products<'b>(
        &'b self,
        staged: &'b [f32],
        matrices: &'b [Matrix],
        out: &'b mut [f32],
    ) -> impl Iterator<Item = Product<'b>> {
        let out = DisjointSlice::new(out);
        self.runs.iter().map(move |(expert, run)| {
            let matrix = &matrices[*expert];
            let input = &staged[run.start * matrix.inputs..run.end * matrix.inputs];
            Product {
                input,
                matrix,
                out,
                start: run.start * matrix.outputs,
                stride: matrix.outputs,
            }
        })
    }
}

pub fn add(
    cpu: &mut Cpu,
    input: &Rows,
    (topk, weights): (&TopkIndices, &Rows),
    Experts { first, parts, first_part, gate, up, down }: &Experts<Cpu>,
    limit: f32,
    out: &mut Rows,
) {
    let Cpu { isa, threads, staging, .. } = cpu;
    let visits = Visits::new(topk, input.len(), *first..first + up.len());
    let isa = *isa;
    let count = visits.pairs.len();
    let width = input.width();
    let inner = up[0].outputs;
    assert_eq!([gate[0].outputs, down[0].outputs], [inner, width]);
    let [staged, gates, ups, results] =
        staging.carve([width.max(inner), inner, inner, width].map(|wide| count * wide));

    interleave(isa, threads, visits.ranges(), width, |at| input.row(visits.pairs[at].1), staged);
    let products = visits.products(staged, gate, gates);
    let products = products.chain(visits.products(staged, up, ups));
    multiply(isa, threads, &Vec::from_iter(products));
    threads.for_rows(gates, inner, |at, gate, _| {
        vectorize!(isa, |_| pointwise::swiglu(gate, &ups[at * inner..][..inner], limit));
    });
    interleave(isa, threads, visits.ranges(), inner, |at| &gates[at * inner..], staged);
    multiply(isa, threads, &Vec::from_iter(visits.products(staged, down, results)));

    let stride = out.width();
    threads.for_rows(out.resize(input.len()), stride, |token, out, _| {
        for &expert in topk.list(token).unwrap_or_default() {
            let Ok(at) = visits.pairs.binary_search(&(expert, token)) else { continue };
            let result = &results[at * width..][..width];
            let weight = weights.row(token)[expert as usize];
            let part = expert as usize * parts / weights.width() - first_part;
            vectorize!(isa, |_| pointwise::add_scaled(
                &mut out[part * width..][..width],
                result,
                weight
            ));
        }
    });
}
