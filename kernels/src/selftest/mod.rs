//! Runs every kernel on a device and on the CPU, and compares the two.

mod attention;
mod cases;
mod drafts;
mod error;
mod exchange;
mod products;
mod rig;
mod rounding;
mod rows;
mod sampling;

use self::{cases::Case, error::error_by_rows, rig::Rig, rounding::Rounding};
use crate::{
    Backend, BackendError, BlockDraftOps, CacheDtype, CompressorOps, Cpu, Cuda, EngramOps,
    HyperConnectionOps, IndexerOps, MlaOps, MoeOps, MtpOps, RowFormat, Split,
};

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

    /// Only what passes between the ranks.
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
            }
            let has_shares = count > 1 && cuda.layout() == Split::Tensor;
            if has_shares && exchange::SHARE_KERNELS.contains(&self.filter) {
                report(rank, exchange::check_shares(cuda, rank, count)?);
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
        for case in Case::all(self.effort, &self.shapes) {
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
}
