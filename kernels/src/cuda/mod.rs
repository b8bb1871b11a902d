//! The CUDA backend. Its kernels are in `cuda/`, beside `src/`.
//!
//! Rows are f32 between operations, and are rounded where they enter a tensor core.

mod arguments;
mod attention;
mod backend;
mod card;
#[cfg(test)]
mod compiled;
mod compiler;
mod kernel;
mod matrix;
mod memory;
mod module;
mod nccl;
mod products;
mod queue;
mod sample;
mod step;
mod stream;
mod streams;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, sync::Arc};

pub use self::card::count_cards;
use self::{
    arguments::{Address, Argument},
    card::{Card, Result},
    compiler::Compiler,
    kernel::Grid,
    memory::{CardMemory, Pinned},
    module::Module,
    nccl::Communicator,
    queue::Queue,
    step::Step,
};
use crate::{BackendError, HostMemory, Peak};

/// The cards of one worker, and how it uses them.
#[derive(Clone, Debug)]
pub struct Cards {
    /// One for each rank, as the driver numbers them.
    pub ordinals: Vec<u16>,
    /// Whether activations are rounded to FP8 or FP4, for sm_120's block-scaled MMA.
    pub block_scaled: bool,
    /// Where compiled kernels are kept.
    pub kernel_cache: PathBuf,
}

pub struct Cuda {
    queue: Queue,
    compiler: Arc<Compiler>,
    step: Step,
    cache: Option<Arc<CardMemory>>,
    staging: Option<Pinned>,
    block_scaled: bool,
}

impl Cards {
    /// Of the card that has least.
    pub fn free_bytes(&self) -> Result<usize> {
        self.open()?.iter().try_fold(usize::MAX, |least, card| Ok(least.min(card.free_bytes()?)))
    }

    /// Whether a network card can write the first card's memory.
    pub fn have_gpudirect(&self) -> Result<bool> {
        self.open()?[0].has_gpudirect()
    }

    fn open(&self) -> Result<Vec<Arc<Card>>> {
        let cards: Vec<_> = self.ordinals.iter().copied().map(Card::open).collect::<Result<_>>()?;
        let refuse = |why: String| Err(BackendError::Cuda(why));
        let Some(Card { name, architecture, .. }) = cards.first().map(|card| &**card) else {
            return refuse("no card is named".into());
        };
        // Each rank computes its own copy of the cache, and the copies must agree.
        if cards.iter().any(|card| card.architecture != *architecture) {
            return refuse("the cards of one worker must have one architecture".into());
        }
        if (1..cards.len()).any(|at| self.ordinals[..at].contains(&self.ordinals[at])) {
            return refuse("each rank of a worker needs a card of its own".into());
        }
        if self.block_scaled && architecture / 10 != 12 {
            return refuse(format!(
                "--block-scaled-mma needs sm_120, and {name} is sm_{architecture}"
            ));
        }
        Ok(cards)
    }
}

impl Cuda {
    /// A backend on each card. They sum with each other.
    pub fn ranks(cards: &Cards) -> Result<Vec<Self>> {
        let opened = cards.open()?;
        let compiler = Arc::new(Compiler::new(opened[0].architecture, cards.kernel_cache.clone())?);
        let communicators = if opened.len() > 1 { Communicator::among(&opened)? } else { vec![] };
        let mut communicators = communicators.into_iter();
        let rank = |card| {
            let mut queue = Queue::new(card, compiler.clone())?;
            queue.communicator = communicators.next();
            let (step, block_scaled) = (Step::new(&queue.stream)?, cards.block_scaled);
            Ok(Self {
                queue,
                compiler: compiler.clone(),
                step,
                cache: None,
                staging: None,
                block_scaled,
            })
        };
        opened.into_iter().map(rank).collect()
    }

    /// Lets every card copy to and from `memory` directly, for as long as this backend lives.
    pub fn pin(&mut self, memory: Arc<HostMemory>) -> Result<()> {
        self.staging = Some(Pinned::new(memory, self.queue.stream.card.clone())?);
        Ok(())
    }

    pub fn peak(&self) -> Option<Peak> {
        self.queue.stream.card.peak()
    }

    pub(crate) fn is_block_scaled(&self) -> bool {
        self.block_scaled
    }

    fn cache_start(&self) -> Address {
        self.cache.as_ref().map(|cache| cache.start).unwrap_or_default()
    }

    fn pointwise(
        &mut self,
        name: &'static str,
        [rows, width]: [usize; 2],
        arguments: &[&dyn Argument],
    ) {
        self.queue.launch(Module::Pointwise, name, Grid::channels(rows, width), arguments);
    }

    /// Issues the step so far, after all that has been done to the cache from outside.
    fn issue(&mut self) -> Result<()> {
        if let Some(cache) = &self.cache {
            self.queue.note(cache.check().and(self.queue.stream.follow(&cache.copies)));
        }
        self.queue.issue(self.step.bucket())
    }
}
