//! Runs every kernel on a device and on the CPU, and compares the two.

mod attention;
mod drafts;
mod exchange;
mod products;
mod rig;
mod rounding;
mod rows;
mod sampling;

use std::time::Instant;

use self::{rig::Rig, rounding::Rounding};
use crate::{
    Backend, BackendError, BlockDraftOps, CacheDtype, CompressorOps, Cpu, Cuda, Encoding,
    EngramOps, HyperConnectionOps, IndexerOps, MlaOps, MoeOps, MtpOps, RowFormat, Scoring, Split,
};

/// Errors are the largest difference, as a share of the root mean square of the CPU's results.
const EXACT: f64 = 0.0;
/// For f32 sums in another order. Tensor cores also drop the low bits of each partial sum.
const SUMMED: f64 = 2e-4;
/// Where a result on the way is rounded to bf16 on a GPU and not on the CPU.
const ROUNDED: f64 = 4e-2;

/// A backend that has the operations of every family.
trait FullBackend:
    Backend
    + BlockDraftOps
    + CompressorOps
    + EngramOps
    + HyperConnectionOps
    + IndexerOps
    + MlaOps
    + MoeOps
    + MtpOps
{
    /// Has a GPU cut its work as one with so many multiprocessors would, or else as it does.
    fn pretend(&mut self, _multiprocessors: Option<usize>) {}
}

impl FullBackend for Cpu {}

impl FullBackend for Cuda {
    fn pretend(&mut self, multiprocessors: Option<usize>) {
        self.pretend_multiprocessors(multiprocessors);
    }
}

/// The sizes of a model that kernels are compiled for.
#[derive(Clone, Copy, Debug)]
pub struct Shapes {
    pub keys: RowFormat,
    pub value_width: usize,
    pub index_keys: Option<RowFormat>,
}

/// What a GPU can do at best.
#[derive(Clone, Copy, Debug)]
pub struct Peak {
    pub bytes_per_second: f64,
    /// Of bf16 MMAs on the tensor cores.
    pub flop_per_second: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// Small and awkward sizes.
    Short,
    /// Sizes like a large model's.
    Full,
    /// The full sizes, each run again and again for its speed.
    Timed,
}

/// How one case went.
#[derive(Clone, Debug)]
pub struct Finding {
    /// The kernels, and what they were run on.
    pub name: String,
    pub error: f64,
    pub tolerance: f64,
    /// The bytes that must be moved and the operations that must be done, in a second.
    pub speed: Option<[f64; 2]>,
}

pub struct SelfTest {
    pub shapes: Vec<Shapes>,
    pub effort: Effort,
    /// Only cases with this text in their names are run.
    pub filter: String,
}

type Outcome = Result<Vec<f32>, BackendError>;

#[derive(Clone, Copy, Debug)]
enum Case {
    Embed(Encoding),
    Products(Encoding, usize),
    /// Each slice of the sum has a block.
    Slices(Encoding, usize),
    /// FP8 with scales that are no powers of two, beside other formats in one launch.
    Mixed(usize),
    HighPrecision(Encoding, usize),
    Random(Encoding),
    Groups(Encoding, usize),
    Experts(Encoding, usize),
    Route(Scoring),
    Pointwise(rows::Operation),
    Preceding,
    HyperConnections,
    Engram,
    Compress {
        overlaps: bool,
    },
    Store(RowFormat),
    Checksum,
    Mla(Shapes, attention::Form),
    Gqa(RowFormat, attention::Form),
    IndexTopk(RowFormat, attention::Form),
    Candidates(RowFormat),
    Sample,
    Commit,
    BlockDraft,
    BlockAttention(Shapes),
    /// Attention over more rows than one block takes.
    Parts(Shapes),
}

impl Shapes {
    /// Those of DeepSeek-V4-Flash, of GLM-5 and of a Llama, which between them have each format.
    pub fn of_real_models() -> Vec<Self> {
        let row = |dtype, width, bf16_tail| RowFormat { dtype, width, bf16_tail };
        let [f32, bf16, fp8] = [CacheDtype::F32, CacheDtype::Bf16, CacheDtype::Fp8];
        vec![
            Self {
                keys: row(bf16, 512, 64),
                value_width: 512,
                index_keys: Some(row(bf16, 128, 0)),
            },
            Self { keys: row(fp8, 576, 64), value_width: 512, index_keys: Some(row(fp8, 128, 0)) },
            Self { keys: row(f32, 128, 0), value_width: 128, index_keys: None },
        ]
    }
}

impl Finding {
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

impl SelfTest {
    /// Every case at its small size, as a worker runs it at its start.
    pub fn short(shapes: Vec<Shapes>) -> Self {
        Self { shapes, effort: Effort::Short, filter: String::new() }
    }

    /// Only the all-reduce.
    pub fn of_exchange() -> Self {
        Self { filter: exchange::KERNELS.into(), ..Self::short(Vec::new()) }
    }

    /// Checks the exchange, and then compares each GPU with the CPU. It replaces their caches.
    pub fn on_gpus(
        &self,
        ranks: &mut [Cuda],
        report: &(dyn Fn(usize, Finding) + Sync),
    ) -> Result<(), BackendError> {
        let count = ranks.len();
        Cuda::on_each(ranks, |rank, cuda| {
            if count > 1 && exchange::KERNELS.contains(&self.filter) {
                report(rank, exchange::check(cuda, rank, count)?);
                if cuda.layout() == Split::Tensor {
                    report(rank, exchange::check_shares(cuda, rank, count)?);
                }
            }
            let rounding =
                if cuda.is_block_scaled() { Rounding::BlockScaled } else { Rounding::Bf16 };
            self.compare(cuda, Cpu::new(self.threads())?, rounding, &|found| report(rank, found))
        })
    }

    /// Compares the processor's vector kernels with the portable ones.
    pub fn on_cpu(&self, cpu: &mut Cpu, report: &dyn Fn(Finding)) -> Result<(), BackendError> {
        self.compare(cpu, Cpu::portable(self.threads())?, Rounding::None, report)
    }

    fn threads(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        if self.effort == Effort::Short { 1 } else { cores }
    }

    fn compare(
        &self,
        device: &mut impl FullBackend,
        mut cpu: Cpu,
        rounding: Rounding,
        report: &dyn Fn(Finding),
    ) -> Result<(), BackendError> {
        for case in self.cases() {
            let (name, tolerance) = case.describe();
            if !name.contains(&self.filter) {
                continue;
            }
            let failed = |error| BackendError::SelfTest(format!("{name}: {error}"));
            let expected = case.run(&mut Rig::reference(&mut cpu, self.effort, rounding))?;
            // Small cases get the grids of large ones only on a GPU that is as small.
            device.pretend((self.effort == Effort::Short).then_some(1));
            let mut rig = Rig::tested(device, self.effort);
            let found = case.run(&mut rig);
            rig.pretend(None);
            let error = error_by_rows(&found.map_err(failed)?, &expected, rig.row_width);
            report(Finding { name, error, tolerance, speed: rig.speed });
        }
        Ok(())
    }

    /// A case uses only kernels that earlier ones have tested, beside its own.
    fn cases(&self) -> Vec<Case> {
        use attention::Form;
        let mut cases = Vec::from(rows::OPERATIONS.map(Case::Pointwise));
        cases.extend([Scoring::Sigmoid, Scoring::SqrtSoftplus, Scoring::Softmax].map(Case::Route));
        let tokens = if self.effort == Effort::Short { [1, 12, 99] } else { [1, 32, 1024] };
        for encoding in
            [Encoding::F32, Encoding::Bf16, Encoding::Fp8, Encoding::MxFp4, Encoding::NvFp4]
        {
            cases.push(Case::Embed(encoding));
            for case in [Case::Products, Case::Groups, Case::Experts] {
                cases.extend(tokens.map(|tokens| case(encoding, tokens)));
            }
        }
        cases.extend(tokens.map(Case::Mixed));
        cases.extend([1, 11].map(|tokens| Case::Slices(Encoding::Fp8, tokens)));
        for encoding in [Encoding::Bf16, Encoding::Fp8] {
            cases.extend(tokens.map(|tokens| Case::HighPrecision(encoding, tokens)));
        }
        cases.extend(
            [Encoding::Bf16, Encoding::Fp8, Encoding::MxFp4, Encoding::NvFp4].map(Case::Random),
        );
        cases.extend([false, true].map(|overlaps| Case::Compress { overlaps }));
        cases.extend([Case::Preceding, Case::HyperConnections, Case::Checksum, Case::Sample]);
        cases.extend([Case::Commit, Case::BlockDraft, Case::Engram]);
        for &shapes in &self.shapes {
            cases.extend([shapes.keys].into_iter().chain(shapes.index_keys).map(Case::Store));
            for form in [Form::Prefill, Form::Decode] {
                match shapes.index_keys {
                    Some(keys) => {
                        cases.extend([Case::IndexTopk(keys, form), Case::Mla(shapes, form)])
                    }
                    // Only MLA has values that are narrower than its keys.
                    None if shapes.value_width < shapes.keys.width => {
                        cases.push(Case::Mla(shapes, form))
                    }
                    None => cases.push(Case::Gqa(shapes.keys, form)),
                }
            }
            cases.push(Case::Parts(shapes));
            if let Some(keys) = shapes.index_keys {
                cases.extend([Case::BlockAttention(shapes), Case::Candidates(keys)]);
            }
        }
        cases
    }
}

impl Case {
    fn describe(self) -> (String, f64) {
        let of = |row: RowFormat| format!("{} x {}", row.dtype, row.width);
        match self {
            Self::Embed(encoding) => (format!("embed ({encoding})"), 1e-6),
            Self::Products(encoding, n) => (format!("multiply ({encoding}, {n} tokens)"), SUMMED),
            Self::Slices(encoding, n) => {
                (format!("multiply ({encoding}, {n} tokens, in slices)"), SUMMED)
            }
            Self::Mixed(n) => {
                (format!("multiply (several formats and SwiGLU, {n} tokens)"), SUMMED)
            }
            Self::HighPrecision(encoding, n) => {
                (format!("multiply ({encoding}, {n} tokens, taken twice)"), SUMMED)
            }
            Self::Random(encoding) => (format!("randomize ({encoding})"), EXACT),
            Self::Groups(encoding, n) => {
                (format!("multiply ({encoding}, {n} tokens, in groups)"), SUMMED)
            }
            Self::Experts(encoding, n) => {
                (format!("multiply ({encoding}, {n} tokens, by experts)"), ROUNDED)
            }
            Self::Route(Scoring::Sigmoid) => ("row_passes (route by score)".into(), SUMMED),
            Self::Route(Scoring::SqrtSoftplus) => ("row_passes (route by token)".into(), SUMMED),
            Self::Route(Scoring::Softmax) => ("row_passes (route by softmax)".into(), SUMMED),
            Self::Pointwise(operation) => (format!("row_passes ({})", operation.name()), SUMMED),
            Self::Preceding => ("row_passes (preceding)".into(), EXACT),
            Self::HyperConnections => ("mix_streams, row_passes (streams)".into(), SUMMED),
            Self::Compress { overlaps } => (
                format!("row_passes (compress groups of {})", attention::group_tokens(overlaps)),
                SUMMED,
            ),
            Self::Store(row) => (format!("row_passes (store {})", of(row)), EXACT),
            Self::Checksum => ("checksum".into(), EXACT),
            Self::Mla(shapes, form) => (format!("attend ({}, {form:?})", of(shapes.keys)), ROUNDED),
            Self::Gqa(row, form) => (format!("attend (dense, {}, {form:?})", of(row)), ROUNDED),
            Self::IndexTopk(row, form) => {
                (format!("score_entries, pick_entries ({}, {form:?})", of(row)), EXACT)
            }
            Self::Candidates(row) => (format!("pick_entries ({}, in blocks)", of(row)), EXACT),
            Self::Engram => ("row_passes (engram)".into(), SUMMED),
            Self::Sample => ("survey_logits, sample".into(), SUMMED),
            Self::Commit => ("commit".into(), SUMMED),
            Self::BlockDraft => ("embed_slot, draft_slot".into(), SUMMED),
            Self::Parts(shapes) => (format!("attend ({}, in parts)", of(shapes.keys)), ROUNDED),
            Self::BlockAttention(shapes) => {
                (format!("attend ({}, a block of drafts)", of(shapes.keys)), ROUNDED)
            }
        }
    }

    fn run(self, rig: &mut Rig<'_, impl FullBackend>) -> Outcome {
        match self {
            Self::Embed(encoding) => products::embed(rig, encoding),
            Self::Products(encoding, tokens) => products::products(rig, encoding, tokens),
            Self::Slices(encoding, tokens) => products::slices(rig, encoding, tokens),
            Self::Mixed(tokens) => products::mixed(rig, tokens),
            Self::HighPrecision(encoding, tokens) => {
                products::high_precision(rig, encoding, tokens)
            }
            Self::Random(encoding) => products::random(rig, encoding),
            Self::Groups(encoding, tokens) => products::groups(rig, encoding, tokens),
            Self::Experts(encoding, tokens) => products::experts(rig, encoding, tokens),
            Self::Route(scoring) => products::route(rig, scoring),
            Self::Pointwise(operation) => rows::pointwise(rig, operation),
            Self::Preceding => rows::preceding(rig),
            Self::HyperConnections => rows::hyper_connections(rig),
            Self::Compress { overlaps } => attention::compress(rig, overlaps),
            Self::Store(row) => attention::store(rig, row),
            Self::Checksum => attention::checksum(rig),
            Self::Mla(shapes, form) => attention::mla(rig, shapes, form),
            Self::Gqa(row, form) => attention::gqa(rig, row, form),
            Self::IndexTopk(row, form) => attention::index_topk(rig, row, form),
            Self::Candidates(row) => attention::candidates(rig, row),
            Self::Engram => rows::engram(rig),
            Self::Sample => sampling::sample(rig),
            Self::Commit => drafts::commit(rig),
            Self::BlockDraft => drafts::block_draft(rig),
            Self::Parts(shapes) => attention::parts(rig, shapes),
            Self::BlockAttention(shapes) => drafts::block_attention(rig, shapes),
        }
    }
}

/// The largest error of any row, each measured against its own size. Attention needs that, since a
/// token that averages thousands of values gives a far smaller result than one that sees a few.
fn error_by_rows(found: &[f32], expected: &[f32], width: Option<usize>) -> f64 {
    match width {
        Some(width) if found.len() == expected.len() && !found.is_empty() => {
            let rows = found.chunks(width).zip(expected.chunks(width));
            rows.map(|(found, expected)| error_between(found, expected)).fold(0.0, f64::max)
        }
        _ => error_between(found, expected),
    }
}

/// Infinite if the lengths differ, or if only one has a NaN in some place.
fn error_between(found: &[f32], expected: &[f32]) -> f64 {
    let numbers = || expected.iter().filter(|value| !value.is_nan());
    let squares: f64 = numbers().map(|&value| f64::from(value).powi(2)).sum();
    if found.len() != expected.len() || squares == 0.0 {
        return f64::INFINITY;
    }
    let difference = |(found, expected): (&f32, &f32)| match (found.is_nan(), expected.is_nan()) {
        (false, false) => f64::from(found - expected).abs(),
        (true, true) => 0.0,
        _ => f64::INFINITY,
    };
    let largest = found.iter().zip(expected).map(difference).fold(0.0, f64::max);
    largest / (squares / numbers().count() as f64).sqrt()
}

/// The seconds that one run of `work` takes once it is warm. Its argument is how many runs to do.
fn seconds_of(
    mut work: impl FnMut(usize) -> Result<(), BackendError>,
) -> Result<f64, BackendError> {
    let mut timed = |times| {
        let start = Instant::now();
        work(times).map(|()| start.elapsed().as_secs_f64() / times as f64)
    };
    let times = ((0.05 / timed(1)?) as usize).clamp(1, 500);
    Ok(timed(times)?.min(timed(times)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_processors_kernels_give_the_bits_of_the_portable_ones() {
        let test = SelfTest::short(Shapes::of_real_models());
        test.on_cpu(&mut Cpu::new(2).unwrap(), &|found| assert_eq!(found.error, 0.0, "{found:?}"))
            .unwrap();
    }

    #[test]
    fn a_large_rows_rounding_passes_and_a_small_rows_mistake_does_not() {
        let expected = Vec::from_iter([2.0].into_iter().chain([0.01; 999]));
        let [mut rounded, mut wrong] = [expected.clone(), expected.clone()];
        rounded[0] += 1.0 / 256.0;
        wrong[1] *= 1.1;
        assert!(error_by_rows(&rounded, &expected, Some(1)) < ROUNDED);
        assert!(error_by_rows(&wrong, &expected, Some(1)) > ROUNDED);
    }

    #[test]
    fn one_wrong_value_a_lone_nan_or_no_result_at_all_is_an_error() {
        assert_eq!(error_between(&[2.0, -1.0, f32::NAN], &[2.0, -2.0, f32::NAN]), 0.5);
        for (found, expected) in [(&[f32::NAN][..], &[1.0][..]), (&[1.0], &[1.0, 1.0]), (&[], &[])]
        {
            assert_eq!(error_between(found, expected), f64::INFINITY);
        }
    }
}
