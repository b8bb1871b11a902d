//! Checks what passes between a worker's GPUs. All its ranks must run this at once.

use half::bf16;

use super::{
    Effort, Finding,
    error::{EXACT, error_between},
    rig::Rig,
};
use crate::{
    Allocator, Backend, BackendError, Collectives, Cuda, Encoding, Ops, Split, Weights,
    output_share,
};

pub const KERNELS: &str = "exchange";
pub const SHARE_KERNELS: &str = "exchange, join_shares";
const WIDTH: usize = 300;
/// Each rank has this many parts of a sum.
const PARTS: usize = 2;

pub(super) fn check(cuda: &mut Cuda, rank: usize, ranks: usize) -> Result<Finding, BackendError> {
    let split = cuda.layout();
    let is_precise = cuda.is_precise();
    let mut rig = Rig::tested(cuda, Effort::Short);
    let (mut found, mut expected) = (Vec::new(), Vec::new());
    // The larger takes two shots.
    for tokens in [3, 125] {
        rig.begin_tokens(tokens);
        let rows = if split == Split::Data { ranks * tokens } else { tokens };
        // Their sizes make the order of the terms matter.
        let mut terms = |_| {
            Vec::from_iter(rig.noise(rows * PARTS * WIDTH).iter().map(|own| rounded(own.powi(15))))
        };
        let terms = Vec::from_iter((0..ranks).map(&mut terms));
        let parts = rig.rounded_rows_of(&terms[rank], PARTS * WIDTH)?;
        let mut out = rig.rounded_rows(tokens, WIDTH)?;
        match split {
            Split::Tensor => {
                rig.sum_parts(&parts, &mut out);
                expected.extend(sums(&terms, is_precise));
            }
            Split::Data => {
                rig.scatter_parts(&parts, &mut out);
                let mut all = rig.rounded_rows(rows, WIDTH)?;
                rig.gather_rows(&out, &mut all);
                out = all;
                expected.extend(sums(&terms, is_precise));
            }
            Split::Pipeline => {
                let mut taken = rig.rounded_rows_of(&terms[rank], PARTS * WIDTH)?;
                rig.receive(&mut taken);
                rig.send(&parts);
                rig.sum_parts(&taken, &mut out);
                expected.extend(sums(&terms[rank.saturating_sub(1)..][..1], is_precise));
            }
        }
        rig.meet()?;
        rig.launch()?;
        rig.meet()?;
        found.extend(rig.read(&out)?);
    }
    let name = format!("{KERNELS} ({ranks} ranks)");
    Ok(Finding { name, error: error_between(&found, &expected), tolerance: EXACT, speed: None })
}

/// A product that the ranks share must have the bits of the whole one.
pub(super) fn check_shares(
    cuda: &mut Cuda,
    rank: usize,
    ranks: usize,
) -> Result<Finding, BackendError> {
    let mut rig = Rig::tested(cuda, Effort::Short);
    let outputs = 32 * ranks - 5;
    let all = Weights::random([outputs, WIDTH], Encoding::Bf16, None, 1);
    let first = rank * output_share(outputs, ranks);
    let own = all.rows(first..outputs.min(first + output_share(outputs, ranks)));
    let [whole, share] = [rig.matrix(&all)?, rig.matrix(&own)?];
    rig.begin_tokens(3);
    let input = rig.noisy_rows(3, WIDTH)?;
    let [mut shared, mut alone] = [rig.rows(3, outputs)?, rig.rows(3, outputs)?];
    rig.matmul_shared(&input, Some(&whole), &share, &mut shared);
    rig.matmul(&input, &mut [(&whole, &mut alone)]);
    rig.meet()?;
    rig.launch()?;
    rig.meet()?;
    let error = error_between(&rig.read(&shared)?, &rig.read(&alone)?);
    Ok(Finding {
        name: format!("{SHARE_KERNELS} ({ranks} ranks)"),
        error,
        tolerance: EXACT,
        speed: None,
    })
}

fn rounded(value: f32) -> f32 {
    bf16::from_f32(value).to_f32()
}

fn sums(ranks: &[Vec<f32>], is_precise: bool) -> impl Iterator<Item = f32> {
    (0..ranks[0].len() / PARTS).map(move |at| {
        let first = at / WIDTH * PARTS * WIDTH + at % WIDTH;
        let sum = ranks.iter().flat_map(|own| own[first..].iter().step_by(WIDTH).take(PARTS)).sum();
        if is_precise { sum } else { rounded(sum) }
    })
}
