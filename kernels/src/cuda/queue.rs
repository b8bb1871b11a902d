//! Records launches, and issues them when a result is wanted.
//!
//! Graphs are captured only when a worker starts. A decode step's record is compared with the one
//! that its graph was captured from, so a graph is replayed only if it does exactly what was asked.

use std::{collections::HashMap, sync::Arc};

use super::{
    arguments::{Address, Argument},
    bucket::Bucket,
    card::{Card, Result},
    compiler::Compiler,
    exchange::Exchange,
    graph::Graph,
    group::GroupRank,
    kernel::{Grid, Kernels},
    module::Module,
    record::Record,
    stream::Stream,
    timer::Timer,
    workspace::Workspace,
};
use crate::{BackendError, Profiling, Work};

const SCRATCH_ALIGNMENT: usize = 256;

pub struct Queue {
    /// By bucket and by length, which tells a model's pass from its MTP block's.
    graphs: HashMap<(Bucket, usize), (Record, Graph)>,
    pub stream: Arc<Stream>,
    pub exchange: Exchange,
    pub kernels: Kernels,
    pub scratch: Workspace,
    pub timer: Timer,
    record: Record,
    /// Whether it has issued anything since it last waited.
    is_busy: bool,
    failure: Option<BackendError>,
}

impl Queue {
    pub fn new(card: Arc<Card>, compiler: Arc<Compiler>, exchange: Exchange) -> Result<Self> {
        let stream = Stream::new(card.clone())?;
        Ok(Self {
            graphs: HashMap::new(),
            scratch: Workspace::new(&stream),
            stream,
            exchange,
            kernels: Kernels::new(card, compiler),
            timer: Timer::default(),
            record: Record::default(),
            is_busy: false,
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
        let kernel = self.kernels.get(module, name, grid.shared_bytes);
        if let Some(kernel) = self.note(kernel) {
            self.record.launch(kernel, grid, arguments);
        }
    }

    /// Says what the next launch has to do, if kernels are being timed.
    pub fn describe_next(&mut self, work: impl FnOnce() -> Work) {
        if self.timer.profiling == Profiling::Kernels {
            self.timer.describe(self.record.len(), work());
        }
    }

    /// Puts each rank's `bytes` at `to`, in the order of the ranks.
    pub fn gather(&mut self, from: Address, to: Address, bytes: usize) {
        self.record.gather(from, to, bytes);
    }

    /// Separate stretches of working memory, which are the caller's until the next call.
    pub fn scratch<const N: usize>(&mut self, sizes: [usize; N]) -> [Address; N] {
        let sizes = sizes.map(|bytes| bytes.next_multiple_of(SCRATCH_ALIGNMENT));
        let start = self.scratch.reserve(sizes.iter().sum());
        let mut end = self.note(start).unwrap_or_default();
        sizes.map(|bytes| {
            let start = end;
            end = start + bytes;
            start
        })
    }

    /// Notes that its stream has been given a copy, which only a wait is sure to end.
    pub fn expect_wait(&mut self) {
        self.is_busy = true;
    }

    /// Whether there is nothing to issue or to wait for.
    pub fn is_idle(&self) -> bool {
        !self.is_busy && self.record.len() == 0
    }

    /// Issues what has been recorded, as its bucket's graph if there is one. It does not wait.
    pub fn issue(&mut self, bucket: Option<Bucket>) -> Result<()> {
        self.end_record(|queue| {
            queue.is_busy = true;
            let Self { graphs, stream, exchange, timer, record, .. } = queue;
            if timer.profiling == Profiling::Kernels {
                return timer.time_each(record, stream, exchange);
            }
            let Some((captured, graph)) = bucket.and_then(|own| graphs.get(&(own, record.len())))
            else {
                if record.has_gathers() {
                    exchange.with_peers(|peers| peers.meet().and(peers.begin_gathers()))?;
                }
                return timer.time_whole(stream, || record.issue_all(stream, exchange));
            };
            if captured != record {
                return Err(BackendError::Cuda(format!(
                    "a step differs from its {bucket:?} graph"
                )));
            }
            metrics::counter!("baton_graph_launches_total").increment(1);
            exchange.with_peers(GroupRank::begin_gathers)?;
            timer.time_whole(stream, || graph.launch(stream))
        })
    }

    /// Keeps what has been recorded as the graph of `bucket`, and runs none of it.
    pub fn capture(&mut self, bucket: Bucket) -> Result<()> {
        self.stream.survey_graph(self.record.len());
        self.end_record(|Self { graphs, stream, exchange, record, .. }| {
            metrics::counter!("baton_graph_captures_total").increment(1);
            exchange.with_peers(|peers| peers.meet().and(peers.begin_gathers()))?;
            let graph = Graph::capture(stream, || record.issue_all(stream, exchange))?;
            graphs.insert((bucket, record.len()), (record.clone(), graph));
            Ok(())
        })
    }

    /// Gives the record to `action`, unless it is empty, has failed or is only part of a survey.
    fn end_record(&mut self, action: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let result = match self.failure.take() {
            Some(failure) => Err(failure),
            None if self.record.len() == 0 || self.stream.is_surveying() => Ok(()),
            None => action(self),
        };
        self.record.clear();
        self.exchange.share(result)
    }

    /// Waits for all that has been issued. Nothing may be left in the record.
    pub fn wait(&mut self) -> Result<()> {
        let waited = self.stream.wait();
        let gathered = self.exchange.with_peers(GroupRank::end_gathers);
        self.is_busy = false;
        let tidied = waited.and(gathered).and_then(|()| {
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
    /// Copies must end before their mailboxes go, and no gather may wait for a rank that has gone.
    fn drop(&mut self) {
        self.exchange.leave();
        let _ = self.wait();
    }
}
