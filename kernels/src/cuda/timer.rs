//! Times steps and kernels with the GPU's own clock.

use std::{collections::HashMap, mem};

use super::{
    event::Event, exchange::Exchange, gpu::Result, graph::Graph, record::Record, stream::Stream,
};
use crate::{Profiling, Timing, Work};

#[derive(Default)]
pub struct Timer {
    pub profiling: Profiling,
    /// By the number of its command in the record.
    works: HashMap<usize, Work>,
    /// The events around what has been issued and not yet waited for.
    unread: Vec<[Event; 2]>,
    timings: Vec<Timing>,
}

impl Timer {
    pub fn reset(&mut self, profiling: Profiling) -> Vec<Timing> {
        mem::replace(self, Self { profiling, ..Self::default() }).timings
    }

    pub fn describe(&mut self, command: usize, work: Work) {
        self.works.insert(command, work);
    }

    /// Runs `issue`, and times what it gives the stream if steps are being timed.
    pub fn time_whole(
        &mut self,
        stream: &Stream,
        issue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if self.profiling == Profiling::Off {
            return issue();
        }
        let events = [Event::timed(stream)?, Event::timed(stream)?];
        events[0].record(stream)?;
        issue()?;
        events[1].record(stream)?;
        self.unread.push(events);
        Ok(())
    }

    /// The stream must have been waited for.
    pub fn read_events(&mut self) -> Result<()> {
        for [start, end] in self.unread.drain(..) {
            let seconds = end.seconds_since(&start)?;
            self.timings.push(Timing { kernel: "step", seconds, work: Work::default() });
        }
        Ok(())
    }

    /// Runs the record with an event between each two commands, and waits. It does so in a graph,
    /// since a host that launches more slowly than the GPU computes would be timed instead.
    pub fn time_each(
        &mut self,
        record: &Record,
        stream: &Stream,
        exchange: &Exchange,
    ) -> Result<()> {
        let events =
            (0..=record.len()).map(|_| Event::timed(stream)).collect::<Result<Vec<_>>>()?;
        let mark = |at: usize| events[at].record_in_graph(stream);
        record.prepare(exchange)?;
        let graph = Graph::capture(stream, || {
            (0..record.len())
                .try_for_each(|at| mark(at).and_then(|()| record.issue(at, stream, exchange)))?;
            mark(record.len())
        })?;
        record.prepare(exchange)?;
        graph.launch(stream)?;
        stream.wait()?;
        for (at, pair) in events.windows(2).enumerate() {
            self.timings.push(Timing {
                kernel: record.name(at),
                seconds: pair[1].seconds_since(&pair[0])?,
                work: self.works.remove(&at).unwrap_or_default(),
            });
        }
        self.works.clear();
        Ok(())
    }
}
