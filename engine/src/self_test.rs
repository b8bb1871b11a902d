//! Runs the kernels' short self-test for a worker: at its start, and whenever it is suspected.

use baton_kernels::{BackendError, Cpu, Cuda, Finding, Gpus, SelfTest, Shapes, Split};
use parking_lot::Mutex;

use crate::Target;

/// The first kernel that was wrong, if one was. An error says why the test could not be finished.
pub type Outcome = Result<Option<String>, BackendError>;

#[derive(Default)]
struct FirstWrong(Mutex<Option<String>>);

/// It replaces the ranks' caches.
pub fn on_ranks(gpus: &Gpus, ranks: &mut [Cuda], shapes: Shapes) -> Outcome {
    let wrong = FirstWrong::default();
    let report = |rank: usize, found| wrong.note(found, &format!("card {}", gpus.ordinals[rank]));
    let ran = SelfTest::short(vec![shapes]).on_gpus(ranks, &report);
    wrong.outcome(ran)
}

/// With backends of its own, one device at a time, so that a model may be loaded on `target`.
pub fn beside_a_model(target: &Target, shapes: Shapes) -> Outcome {
    let Target::Cuda(gpus) = target else {
        let wrong = FirstWrong::default();
        let report = |found| wrong.note(found, "the CPU");
        let ran = SelfTest::short(vec![shapes]).on_cpu(&mut Cpu::new(1)?, &report);
        return wrong.outcome(ran);
    };
    let test = |&ordinal| {
        let gpu = Gpus { ordinals: vec![ordinal], ..gpus.clone() };
        on_ranks(&gpu, &mut Cuda::ranks(&gpu, Split::Tensor)?, shapes)
    };
    gpus.ordinals.iter().map(test).find_map(Result::transpose).transpose()
}

impl FirstWrong {
    fn note(&self, found: Finding, device: &str) {
        if !found.passed() {
            let Finding { name, error, tolerance, .. } = found;
            self.0.lock().get_or_insert(format!(
                "{name} on {device}, with an error of {error:.1e} where {tolerance:.0e} is allowed"
            ));
        }
    }

    fn outcome(self, ran: Result<(), BackendError>) -> Outcome {
        self.0.into_inner().map_or(ran.map(|()| None), |wrong| Ok(Some(wrong)))
    }
}
