//! Records launches, and issues them when a result is wanted.
//!
//! Graphs are captured only when a worker starts. The first step of each, and the first after any
//! allocation, is recorded and compared with the captured one. Later ones are not recorded at all.

use std::{
    collections::{HashMap, VecDeque},
    mem,
    sync::Arc,
};

use super::{
    arguments::{Address, Argument, Operand, Step},
    bucket::Bucket,
    compiler::Compiler,
    event::Event,
    exchange::{Exchange, Transfer},
    gpu::{Gpu, Result},
    graph::Graph,
    group::GroupRank,
    kernel::{Grid, Kernels},
    module::{Module, USUAL_HC_MULT},
    pending::Pending,
    record::Record,
    stream::{Buffer, Stream},
    timer::Timer,
    workspace::Workspace,
};
use crate::{BackendError, ModelPart, Profiling, Work};

const SCRATCH_ALIGNMENT: usize = 256;
/// An [`Upload`](super::workspace::Upload) has a half for each.
const MOST_STEPS_IN_FLIGHT: u64 = 2;

pub const COUNTERS: usize = 1 << 14;

/// Working memory of different kinds can be in use at once.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scratch {
    General,
    /// What other ranks have sent.
    Inbox,
    Operands(Operand),
    /// The sums of a product's slices.
    Slices,
    /// The tokens of gathered rows.
    Tokens,
}

pub type GraphKey = (Bucket, ModelPart);

struct Captured {
    record: Record,
    graph: Graph,
    /// The stream's count of allocations when a step was last found equal to the record.
    checked_at: Option<u64>,
}

pub struct Queue {
    graphs: HashMap<GraphKey, Captured>,
    pub stream: Arc<Stream>,
    pub exchange: Exchange,
    pub kernels: Kernels,
    scratch: HashMap<Scratch, Workspace>,
    /// Zeros, which each kernel that counts in them leaves so.
    counters: Buffer,
    /// The self-test pretends other numbers, to reach every shape of grid.
    pub multiprocessors: usize,
    pub block_scaled: bool,
    /// Whether every product also takes what rounding its inputs has left over.
    pub is_precise: bool,
    pub most_streams: usize,
    pub pending: Pending,
    /// The step of the passes.
    pub step: Step,
    pub timer: Timer,
    record: Record,
    /// How many steps have begun, and how many of them are known to have finished.
    begun_steps: u64,
    finished_steps: u64,
    /// The events at the ends of the steps in flight, with those steps' numbers.
    marks: VecDeque<(Event, u64)>,
    spare_marks: Vec<Event>,
    failure: Option<BackendError>,
}

impl Queue {
    pub fn new(
        gpu: Arc<Gpu>,
        compiler: Arc<Compiler>,
        exchange: Exchange,
        block_scaled: bool,
    ) -> Result<Self> {
        let stream = Stream::new(gpu.clone())?;
        Ok(Self {
            graphs: HashMap::new(),
            scratch: HashMap::new(),
            counters: stream.upload(&[0u32; COUNTERS])?,
            multiprocessors: gpu.multiprocessors,
            block_scaled,
            is_precise: false,
            most_streams: USUAL_HC_MULT,
            pending: Pending::default(),
            step: Step::default(),
            stream,
            exchange,
            kernels: Kernels::new(gpu, compiler),
            timer: Timer::default(),
            record: Record::default(),
            begun_steps: 0,
            finished_steps: 0,
            marks: VecDeque::new(),
            spare_marks: Vec::new(),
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
        self.flush();
        if grid.blocks.contains(&0) || self.failure.is_some() {
            return;
        }
        let kernel = self.kernels.get(module, name, grid.shared_bytes);
        if let Some(kernel) = self.note(kernel) {
            self.record.launch(kernel, grid, arguments);
        }
    }

    /// Records the passes and products that have been held back.
    pub fn flush(&mut self) {
        let Pending { passes, products } = mem::take(&mut self.pending);
        if !passes.is_empty() {
            self.launch_passes(&passes);
        }
        if !products.is_empty() {
            self.launch_products(&products);
        }
    }

    /// A launch's [`Work`], which is only computed while kernels are timed.
    pub fn work(&self, work: impl FnOnce() -> Work) -> Work {
        if self.timer.profiling == Profiling::Kernels { work() } else { Work::default() }
    }

    /// Says what the next launch has to do, if kernels are being timed.
    pub fn describe_next(&mut self, work: impl FnOnce() -> Work) {
        self.flush();
        if self.timer.profiling == Profiling::Kernels {
            self.timer.describe(self.record.len(), work());
        }
    }

    pub fn transfer(&mut self, transfer: Transfer) {
        self.flush();
        self.record.transfer(transfer);
    }

    pub fn counters(&self, count: usize) -> Address {
        assert!(count <= COUNTERS);
        self.counters.start
    }

    pub fn scratch<const N: usize>(&mut self, sizes: [usize; N]) -> [Address; N] {
        self.scratch_in(Scratch::General, sizes)
    }

    /// Takes all the working memory that has been asked for so far.
    pub fn reserve_scratch(&mut self) -> Result<()> {
        self.scratch.values_mut().try_for_each(|own| own.reserve(0).map(drop))
    }

    /// Separate stretches of working memory, which are the caller's until the next call for that
    /// kind.
    pub fn scratch_in<const N: usize>(&mut self, kind: Scratch, sizes: [usize; N]) -> [Address; N] {
        let sizes = sizes.map(|bytes| bytes.next_multiple_of(SCRATCH_ALIGNMENT));
        let workspace = self.scratch.entry(kind).or_insert_with(|| Workspace::new(&self.stream));
        let start = workspace.reserve(sizes.iter().sum());
        let mut end = self.note(start).unwrap_or_default();
        sizes.map(|bytes| {
            let start = end;
            end = start + bytes;
            start
        })
    }

    pub fn can_begin(&self) -> bool {
        self.record.len() == 0
            && self.pending.is_empty()
            && self.begun_steps - self.finished_steps < MOST_STEPS_IN_FLIGHT
    }

    pub fn begin_step(&mut self) {
        self.begun_steps += 1;
    }

    pub fn has_graph(&self, key: GraphKey) -> bool {
        self.graphs.contains_key(&key)
    }

    /// Whether a step of this kind is known to be what its graph does.
    pub fn can_replay(&self, key: GraphKey) -> bool {
        let checked_at = self.graphs.get(&key).and_then(|captured| captured.checked_at);
        checked_at == Some(self.stream.allocations()) && self.timer.profiling != Profiling::Kernels
    }

    /// Launches a graph in place of whatever has been recorded. It does not wait.
    pub fn replay(&mut self, key: GraphKey) -> Result<()> {
        self.record.clear();
        self.pending = Pending::default();
        let launched = self.failure.take().map_or_else(|| self.launch_graph(key), Err);
        self.exchange.share(launched)
    }

    fn launch_graph(&mut self, key: GraphKey) -> Result<()> {
        metrics::counter!("baton_graph_launches_total").increment(1);
        self.exchange.with_peers(GroupRank::begin_gathers)?;
        self.timer.time_whole(&self.stream, || self.graphs[&key].graph.launch(&self.stream))
    }

    /// Issues what has been recorded, as the graph of `key` if there is one. It does not wait.
    pub fn issue(&mut self, key: Option<GraphKey>) -> Result<()> {
        self.end_record(|queue| {
            let Self { graphs, stream, exchange, timer, record, .. } = queue;
            if timer.profiling == Profiling::Kernels {
                return timer.time_each(record, stream, exchange);
            }
            let Some((key, captured)) = key.and_then(|key| Some((key, graphs.get_mut(&key)?)))
            else {
                record.prepare(exchange)?;
                return timer.time_whole(stream, || record.issue_all(stream, exchange));
            };
            if captured.record != *record {
                return Err(BackendError::Cuda(format!("a step differs from its graph: {key:?}")));
            }
            captured.checked_at = Some(stream.allocations());
            queue.launch_graph(key)
        })
    }

    /// Keeps what has been recorded as the graph of `key`, and runs none of it.
    pub fn capture(&mut self, key: GraphKey) -> Result<()> {
        self.flush();
        self.stream.survey_graph(self.record.len());
        self.end_record(|Self { graphs, stream, exchange, record, .. }| {
            metrics::counter!("baton_graph_captures_total").increment(1);
            record.prepare(exchange)?;
            let graph = Graph::capture(stream, || record.issue_all(stream, exchange))?;
            graphs.insert(key, Captured { record: record.clone(), graph, checked_at: None });
            Ok(())
        })
    }

    /// Gives the record to `action`, unless it is empty, has failed or is only part of a survey.
    fn end_record(&mut self, action: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.flush();
        let result = match self.failure.take() {
            Some(failure) => Err(failure),
            None if self.record.len() == 0 || self.stream.is_surveying() => Ok(()),
            None => action(self),
        };
        self.record.clear();
        self.exchange.share(result)
    }

    /// Notes that all of the step that began last has been issued.
    pub fn mark_step(&mut self) -> Result<()> {
        let mark = self.spare_marks.pop().map_or_else(|| Event::untimed(&self.stream), Ok)?;
        mark.record(&self.stream)?;
        self.marks.push_back((mark, self.begun_steps));
        Ok(())
    }

    /// Waits for the oldest marked step.
    pub fn wait_for_step(&mut self) -> Result<()> {
        let Some((mark, step)) = self.marks.pop_front() else { return Ok(()) };
        let waited = mark.wait();
        self.spare_marks.push(mark);
        self.after_wait(waited, step)
    }

    /// Waits for all that has been issued. Nothing may be left in the record.
    pub fn wait(&mut self) -> Result<()> {
        self.after_wait(self.stream.wait(), self.begun_steps)
    }

    fn after_wait(&mut self, waited: Result<()>, step: u64) -> Result<()> {
        let gathered = self.exchange.with_peers(GroupRank::end_gathers);
        self.finished_steps = self.finished_steps.max(step);
        let tidied = waited.and(gathered).and_then(|()| {
            if self.finished_steps < self.begun_steps {
                // The next step's deadline runs from now.
                return self.exchange.with_peers(GroupRank::begin_gathers);
            }
            self.timer.read_events()?;
            self.stream.free_dropped()
        });
        self.exchange.share(tidied)
    }

    /// Issues what has been recorded, launch by launch, and waits for it.
    pub fn finish(&mut self) -> Result<()> {
        self.issue(None).and_then(|()| self.wait())
    }
}

impl Drop for Queue {
    /// Copies must end before their host memory goes, and no gather may wait for a rank that has
    /// gone.
    fn drop(&mut self) {
        self.exchange.leave();
        let _ = self.wait();
    }
}
