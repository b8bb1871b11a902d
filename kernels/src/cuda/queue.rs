//! Records launches, and issues them when a result is wanted.
//!
//! A decode step's record is compared with the one that its graph was captured from, so a graph is
//! replayed only if it does exactly what was asked.

use std::{collections::HashMap, ops::Range, sync::Arc};

use super::{
    arguments::{Address, Argument},
    card::{Card, Result},
    compiler::Compiler,
    kernel::{Grid, Kernel, Kernels},
    module::Module,
    nccl::Communicator,
    stream::{Buffer, Graph, Stream},
};
use crate::BackendError;

const SCRATCH_ALIGNMENT: usize = 256;

/// The rows of a step, and a power of two above its longest sequence.
pub type Bucket = [usize; 2];

#[derive(Clone, PartialEq)]
enum Command {
    Launch(Arc<Kernel>, Grid, Range<usize>),
    Gather { from: Address, to: Address, bytes: usize },
}

#[derive(Clone, Default, PartialEq)]
struct Record {
    commands: Vec<Command>,
    words: Vec<u64>,
}

pub struct Queue {
    /// By bucket and by length, which tells a model's pass from its MTP block's. NCCL wants the
    /// graphs that use a communicator gone before it is.
    graphs: HashMap<(Bucket, usize), (Record, Graph)>,
    pub stream: Arc<Stream>,
    pub communicator: Option<Communicator>,
    kernels: Kernels,
    record: Record,
    scratch: Buffer,
    failure: Option<BackendError>,
}

impl Queue {
    pub fn new(card: Arc<Card>, compiler: Arc<Compiler>) -> Result<Self> {
        let stream = Stream::new(card.clone())?;
        Ok(Self {
            graphs: HashMap::new(),
            scratch: stream.allocate(0)?,
            stream,
            communicator: None,
            kernels: Kernels::new(card, compiler),
            record: Record::default(),
            failure: None,
        })
    }

    /// Keeps the first failure for [`issue`](Self::issue).
    pub fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.failure.get_or_insert(error)).ok()
    }

    pub fn launch(
        &mut self,
        module: Module,
        name: &'static str,
        grid: Grid,
        arguments: &[&dyn Argument],
    ) {
        if grid.blocks.contains(&0) || self.failure.is_some() {
            return;
        }
        let kernel = self.kernels.get(module, name);
        let Some(kernel) = self.note(kernel) else { return };
        let Record { commands, words } = &mut self.record;
        let first = words.len();
        assert_eq!(arguments.len(), kernel.argument_bytes.len(), "{name}");
        for (argument, &expected) in arguments.iter().zip(&kernel.argument_bytes) {
            argument.write(&mut |bytes| {
                assert_eq!(bytes.len(), expected, "{name}");
                let start = words.len();
                words.resize(start + expected.div_ceil(8), 0);
                bytemuck::cast_slice_mut(&mut words[start..])[..expected].copy_from_slice(bytes);
            });
        }
        commands.push(Command::Launch(kernel, grid, first..words.len()));
    }

    /// Puts each rank's `bytes` at `to`, in the order of the ranks.
    pub fn gather(&mut self, from: Address, to: Address, bytes: usize) {
        self.record.commands.push(Command::Gather { from, to, bytes });
    }

    /// Separate stretches of working memory, which are the caller's until the next call.
    pub fn scratch<const N: usize>(&mut self, sizes: [usize; N]) -> [Address; N] {
        let sizes = sizes.map(|bytes| bytes.next_multiple_of(SCRATCH_ALIGNMENT));
        let needed: usize = sizes.iter().sum();
        if needed > self.scratch.bytes {
            let larger = self.stream.allocate(needed + needed / 4);
            if let Some(larger) = self.note(larger) {
                self.scratch = larger;
            }
        }
        let mut end = self.scratch.start;
        sizes.map(|bytes| {
            let start = end;
            end = start + bytes;
            start
        })
    }

    /// Issues what has been recorded, as a graph if it has a bucket. It does not wait.
    pub fn issue(&mut self, bucket: Option<Bucket>) -> Result<()> {
        let issued = match (self.failure.take(), bucket) {
            (Some(failure), _) => Err(failure),
            (None, Some(bucket)) if !self.record.commands.is_empty() => self.replay(bucket),
            (None, _) => self.issue_each(),
        };
        self.record.commands.clear();
        self.record.words.clear();
        issued.and(self.stream.collect())
    }

    fn replay(&mut self, bucket: Bucket) -> Result<()> {
        let key = (bucket, self.record.commands.len());
        if self.graphs.get(&key).is_none_or(|(record, _)| *record != self.record) {
            metrics::counter!("baton_graph_captures_total").increment(1);
            let graph = self.stream.capture(|| self.issue_each())?;
            self.graphs.insert(key, (self.record.clone(), graph));
        }
        metrics::counter!("baton_graph_launches_total").increment(1);
        self.stream.replay(&self.graphs[&key].1)
    }

    fn issue_each(&self) -> Result<()> {
        self.record.commands.iter().try_for_each(|command| match (command, &self.communicator) {
            (Command::Launch(kernel, grid, words), _) => {
                metrics::counter!("baton_kernel_launches_total").increment(1);
                kernel.launch(*grid, &self.record.words[words.clone()], &self.stream)
            }
            (&Command::Gather { from, to, bytes }, Some(others)) => {
                others.gather(from, to, bytes, &self.stream)
            }
            (Command::Gather { .. }, None) => Err(BackendError::RankLost),
        })
    }
}
