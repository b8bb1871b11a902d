//! Cases for the operations that read weight matrices.

use rand::Rng;

use super::{FullBackend, Outcome, rig::Rig};
use crate::{
    BackendError, Encoding, ExpertChoice, Experts, Routing, ScaleEncoding, Scales, Scoring, Weights,
};

fn work(encoding: Encoding, weights: usize, tokens: usize) -> [usize; 2] {
    [weights * encoding.bits() / 8, 2 * weights * tokens]
}

fn stack<B: FullBackend>(
    rig: &mut Rig<'_, B>,
    encoding: Encoding,
    count: usize,
    shape: [usize; 2],
) -> Result<B::Stack, BackendError> {
    let matrices =
        (0..count).map(|_| rig.noisy_matrix(encoding, shape)).collect::<Result<_, _>>()?;
    rig.stack(matrices)
}

pub(super) fn embed(rig: &mut Rig<'_, impl FullBackend>, encoding: Encoding) -> Outcome {
    let [tokens, width] = rig.size([19, 96], [1024, 4096]);
    rig.begin_tokens(tokens);
    let table = rig.noisy_matrix(encoding, [70, width])?;
    let mut out = rig.rows(tokens, width)?;
    rig.measure(
        [4 * tokens * width, 0],
        &mut out,
        |b, out| b.embed(&table, out),
        |b, out| b.read(out),
    )
}

pub(super) fn products(
    rig: &mut Rig<'_, impl FullBackend>,
    encoding: Encoding,
    tokens: usize,
) -> Outcome {
    // A few tokens are bound by memory, so their weights must not fit in a GPU's cache.
    let streamed = if tokens < 64 { (2 << 30) / 8192 / encoding.bits() } else { 4096 };
    let [outputs, inputs] = rig.size([if tokens == 1 { 150 } else { 41 }, 608], [streamed, 8192]);
    rig.begin_tokens(tokens);
    let input = rig.operands(encoding, [tokens, 1, inputs])?;
    let large = rig.noisy_matrix(encoding, [outputs, inputs])?;
    let small = rig.noisy_matrix(encoding, [5, inputs])?;
    let mut outs = [rig.rows(tokens, outputs)?, rig.rows(tokens, 5)?];
    rig.measure(
        work(encoding, outputs * inputs, tokens),
        &mut outs,
        |b, [first, second]| b.matmul(&input, &mut [(&large, first), (&small, second)]),
        |b, [first, second]| Ok([b.read(first)?, b.read(second)?].concat()),
    )
}

pub(super) fn slices(
    rig: &mut Rig<'_, impl FullBackend>,
    encoding: Encoding,
    tokens: usize,
) -> Outcome {
    let (outputs, inputs, multiprocessors) = rig.size((41, 608, Some(4)), (1024, 4096, None));
    rig.pretend(multiprocessors);
    rig.begin_tokens(tokens);
    let input = rig.operands(encoding, [tokens, 1, inputs])?;
    let matrix = rig.noisy_matrix(encoding, [outputs, inputs])?;
    let mut out = rig.rows(tokens, outputs)?;
    // The second finds the counters as the first has left them.
    rig.matmul(&input, &mut [(&matrix, &mut out)]);
    rig.measure(
        work(encoding, outputs * inputs, tokens),
        &mut out,
        |b, out| b.matmul(&input, &mut [(&matrix, out)]),
        |b, out| b.read(out),
    )
}

/// The inputs are such that no rounding changes them.
pub(super) fn mixed(rig: &mut Rig<'_, impl FullBackend>, tokens: usize) -> Outcome {
    let [outputs, inputs] = rig.size([21, 128], [1024, 4096]);
    rig.begin_tokens(tokens);
    let values = Vec::from_iter(rig.noise(tokens * inputs).iter().map(|x| (4.0 * x).round() / 4.0));
    let input = rig.rounded_rows_of(&values, inputs)?;
    let codes = Vec::from_iter((0..outputs * inputs).map(|_| rig.random.random::<u8>() & 0xBB));
    let factors = rig.noise(outputs.div_ceil(128) * inputs.div_ceil(128));
    let mut fp8 = |overall| {
        let bytes = bytemuck::cast_slice(&factors);
        let scales = Scales {
            encoding: ScaleEncoding::F32,
            bytes,
            block_rows: 128,
            block_columns: 128,
            overall,
        };
        rig.matrix(&Weights::new([outputs, inputs], Encoding::Fp8, &codes, Some(scales)))
    };
    let [gate, up] = [fp8(0.3)?, fp8(-0.1)?];
    let other = rig.noisy_matrix(Encoding::Bf16, [outputs, inputs])?;
    let converted = Weights::random(
        [outputs, inputs],
        Encoding::NvFp4,
        Some((ScaleEncoding::E4M3, [1, 16])),
        3,
    );
    let converted = rig.matrix(&converted)?;
    let mut outs = (0..4).map(|_| rig.rows(tokens, outputs)).collect::<Result<Vec<_>, _>>()?;
    if let [first, second, gates, ups] = &mut outs[..] {
        rig.matmul(
            &input,
            &mut [(&other, first), (&converted, second), (&gate, gates), (&up, ups)],
        );
        rig.swiglu(gates, ups, 1.5);
    }
    outs[..3].iter().try_fold(Vec::new(), |all, out| Ok([all, rig.read(out)?].concat()))
}

/// The reference's inputs are not rounded, so a matmul that only rounds them to bf16 would fail.
pub(super) fn high_precision<B: FullBackend>(
    rig: &mut Rig<'_, B>,
    encoding: Encoding,
    tokens: usize,
) -> Outcome {
    let [outputs, inputs] = rig.size([21, 192], [256, 4096]);
    rig.begin_tokens(tokens);
    let input = rig.noisy_rows(tokens, inputs)?;
    let pack = |b: &mut B, weights: &Weights<'_>| b.matrix(&weights.high_precision());
    let matrix = rig.with_noisy_weights(encoding, [outputs, inputs], pack)?;
    let mut out = rig.rows(tokens, outputs)?;
    rig.measure(
        work(encoding, outputs * inputs, tokens),
        &mut out,
        |b, out| b.matmul(&input, &mut [(&matrix, out)]),
        |b, out| b.read(out),
    )
}

/// Reads back a part of some dummy weights, and the transpose of another.
pub(super) fn random(rig: &mut Rig<'_, impl FullBackend>, encoding: Encoding) -> Outcome {
    let scales = match encoding {
        Encoding::Fp8 => Some((ScaleEncoding::F32, [128, 128])),
        Encoding::MxFp4 => Some((ScaleEncoding::E8M0, [1, 32])),
        Encoding::NvFp4 => Some((ScaleEncoding::E4M3, [1, 16])),
        _ => None,
    };
    let all = Weights::random([256, 256], encoding, scales, 7);
    let tokens = rig.size(8, 512);
    rig.begin_tokens(tokens);
    let mut results = Vec::new();
    for part in [all.rows(128..198).columns(64..160), all.rows(64..192).columns(0..64).transposed()]
    {
        let table = rig.matrix(&part)?;
        let mut out = rig.rows(tokens, part.inputs())?;
        rig.embed(&table, &mut out);
        results.extend(rig.read(&out)?);
    }
    Ok(results)
}

pub(super) fn groups(
    rig: &mut Rig<'_, impl FullBackend>,
    encoding: Encoding,
    tokens: usize,
) -> Outcome {
    let [count, outputs, inputs] = rig.size([2, 21, 96], [8, 1024, 4096]);
    rig.begin_tokens(tokens);
    let input = rig.operands(encoding, [tokens, count, inputs])?;
    let groups = stack(rig, encoding, count, [outputs, inputs])?;
    let mut out = rig.rows(tokens, count * outputs)?;
    let work = work(encoding, count * outputs * inputs, tokens);
    rig.measure(
        work,
        &mut out,
        |b, out| b.matmul_groups(&input, &groups, out),
        |b, out| b.read(out),
    )
}

pub(super) fn route<B: FullBackend>(rig: &mut Rig<'_, B>, scoring: Scoring) -> Outcome {
    let [tokens, experts, count] = rig.size([9, 40, 3], [1024, 256, 6]);
    rig.begin_tokens(tokens);
    let routing = match scoring {
        Scoring::SqrtSoftplus => {
            let ids =
                Vec::from_iter((0..64 * count).map(|_| rig.random.random_range(0..experts as u32)));
            let choice = ExpertChoice::Hash(rig.table(&ids, count)?);
            Routing { scoring, choice, normalised: true, factor: 1.5 }
        }
        Scoring::Sigmoid | Scoring::Softmax => {
            let choice =
                ExpertChoice::TopK { bias: rig.noisy_vector(experts)?, groups: 4, kept_groups: 2 };
            Routing { scoring, choice, normalised: false, factor: 2.5 }
        }
    };
    let mut state = (rig.noisy_rows(tokens, experts)?, rig.topk_indices(tokens, count)?);
    let read = |b: &mut B, (weights, topk): &(_, _)| {
        let ids = b.read_topk_indices(topk)?.concat().into_iter().map(|id| id as f32 / 8.0);
        Ok(b.read(weights)?.into_iter().chain(ids).collect())
    };
    rig.measure(
        [8 * tokens * experts, 0],
        &mut state,
        |b, (logits, topk)| b.route(logits, &routing, topk),
        read,
    )
}

/// Expert 0 belongs to another rank. The down matrices are bf16, so that the reference need not
/// round the intermediate activations.
pub(super) fn experts(
    rig: &mut Rig<'_, impl FullBackend>,
    encoding: Encoding,
    tokens: usize,
) -> Outcome {
    let [all, count, inner, width] = rig.size([4, 2, 32, 64], [9, 6, 2048, 4096]);
    rig.begin_tokens(tokens);
    let choice =
        ExpertChoice::TopK { bias: rig.vector(&vec![0.0; all])?, groups: 1, kept_groups: 1 };
    let routing = Routing { scoring: Scoring::Sigmoid, choice, normalised: true, factor: 1.0 };
    let mut weights = rig.noisy_rows(tokens, all)?;
    let mut topk = rig.topk_indices(tokens, count)?;
    rig.route(&mut weights, &routing, &mut topk);
    let experts = Experts {
        first: 1,
        parts: 2,
        first_part: 0,
        gate: stack(rig, encoding, all - 1, [inner, width])?,
        // One case has a gate and an up that cannot be multiplied together.
        up: stack(
            rig,
            if encoding == Encoding::F32 { Encoding::Bf16 } else { encoding },
            all - 1,
            [inner, width],
        )?,
        down: stack(rig, Encoding::Bf16, all - 1, [width, inner])?,
    };
    let input = rig.operands(encoding, [tokens, 1, width])?;
    let mut out = rig.rows_of(&vec![0.01; tokens * 2 * width], 2 * width)?;
    let chosen = rig.read_topk_indices(&topk)?.concat();
    let visits = chosen.iter().filter(|&&expert| expert > 0).count();
    let visited = (1..all as u32).filter(|expert| chosen.contains(expert)).count();
    rig.measure(
        [visited * inner * width * (2 * encoding.bits() + 16) / 8, 6 * visits * inner * width],
        &mut out,
        |b, out| b.add_experts(&input, (&topk, &weights), &experts, 1.5, out),
        |b, out| b.read(out),
    )
}
