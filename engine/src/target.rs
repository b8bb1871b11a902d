//! Opens a worker's devices, and joins their memory to the link's.

use std::sync::Arc;

use baton_kernels::{
    Backend, BackendError, Cards, Cpu, Cuda, Effort, Finding, HostMemory, Replicas, SelfTest,
    Shapes,
};
use parking_lot::Mutex;

/// What computes the model.
#[derive(Clone, Debug)]
pub enum Target {
    Cpu { ranks: usize, threads: usize },
    Cuda(Cards),
}

/// A backend for each rank, and their cache.
pub(crate) type Opened<B> = Result<(Vec<B>, Replicas), BackendError>;

impl Target {
    pub fn ranks(&self) -> usize {
        match self {
            Self::Cpu { ranks, .. } => *ranks,
            Self::Cuda(cards) => cards.ordinals.len(),
        }
    }
}

/// The link's memory, if there is any, is the first rank's cache.
pub(crate) fn open_cpu(
    ranks: usize,
    threads: usize,
    bytes: usize,
    mut link: Option<HostMemory>,
) -> Opened<Cpu> {
    let mut ranks = Cpu::ranks(ranks, threads)?;
    let cache = |cpu: &mut Cpu| match link.take() {
        Some(memory) => Ok(cpu.adopt(memory)),
        None => cpu.allocate_cache(bytes),
    };
    let caches = ranks.iter_mut().map(cache).collect::<Result<_, _>>()?;
    Ok((ranks, Replicas::new(caches, None)))
}

/// Pages pass through the link's memory, if there is any. With `shapes`, the kernels are tested.
pub(crate) fn open_cuda(
    cards: &Cards,
    shapes: Option<Shapes>,
    bytes: usize,
    link: Option<HostMemory>,
) -> Opened<Cuda> {
    let mut ranks = Cuda::ranks(cards)?;
    if let Some(shapes) = shapes {
        test(cards, &mut ranks, shapes)?;
    }
    let staging = link.map(Arc::new);
    staging.iter().try_for_each(|memory| ranks[0].pin(memory.clone()))?;
    let caches =
        ranks.iter_mut().map(|cuda| cuda.allocate_cache(bytes)).collect::<Result<_, _>>()?;
    Ok((ranks, Replicas::new(caches, staging)))
}

/// This also compiles every kernel, so that no request waits for that.
fn test(cards: &Cards, ranks: &mut [Cuda], shapes: Shapes) -> Result<(), BackendError> {
    let first_wrong = Mutex::new(None);
    let report = |rank: usize, found: Finding| {
        if !found.passed() {
            let (Finding { name, error, tolerance, .. }, card) = (found, cards.ordinals[rank]);
            let wrong = format!(
                "{name} on card {card}, with an error of {error:.1e} where {tolerance:.0e} is allowed"
            );
            first_wrong.lock().get_or_insert(BackendError::SelfTest(wrong));
        }
    };
    let ran = SelfTest { shapes: vec![shapes], effort: Effort::Short }.on_cards(ranks, &report);
    first_wrong.into_inner().map_or(ran, Err)
}
