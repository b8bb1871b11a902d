//! Times steps and kernels with the card's own clock.
#![allow(unsafe_code)]

use std::{collections::HashMap, mem};

use cudarc::driver::{result::event, sys};

use super::{card::Result, exchange::Exchange, graph::Graph, record::Record, stream::Stream};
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

struct Event(sys::CUevent);

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}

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
        let events = [Event::new(stream)?, Event::new(stream)?];
        events[0].record(stream, sys::CUevent_record_flags::CU_EVENT_RECORD_DEFAULT)?;
        issue()?;
        events[1].record(stream, sys::CUevent_record_flags::CU_EVENT_RECORD_DEFAULT)?;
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
    /// since a host that launches more slowly than the card computes would be timed instead.
    pub fn time_each(
        &mut self,
        record: &Record,
        stream: &Stream,
        exchange: &Exchange,
    ) -> Result<()> {
        let events = (0..=record.len()).map(|_| Event::new(stream)).collect::<Result<Vec<_>>>()?;
        let mark = |at: usize| {
            events[at].record(stream, sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL)
        };
        let meet = || match record.has_gathers() {
            true => exchange.with_peers(|peers| peers.meet().and(peers.begin_gathers())),
            false => Ok(()),
        };
        meet()?;
        let graph = Graph::capture(stream, || {
            (0..record.len())
                .try_for_each(|at| mark(at).and_then(|()| record.issue(at, stream, exchange)))?;
            mark(record.len())
        })?;
        meet()?;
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

impl Event {
    fn new(stream: &Stream) -> Result<Self> {
        stream.bind()?;
        Ok(Self(event::create(sys::CUevent_flags::CU_EVENT_DEFAULT)?))
    }

    fn record(&self, stream: &Stream, flags: sys::CUevent_record_flags) -> Result<()> {
        // SAFETY: the event and the stream are live, and are of one card.
        Ok(unsafe { sys::cuEventRecordWithFlags(self.0, stream.bind()?, flags as u32) }.result()?)
    }

    fn seconds_since(&self, start: &Self) -> Result<f64> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are live, and the pointer outlives the call.
        unsafe { sys::cuEventElapsedTime_v2(&mut milliseconds, start.0, self.0) }.result()?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is live until now, and the driver keeps one that is still to be reached.
        let _ = unsafe { event::destroy(self.0) };
    }
}
