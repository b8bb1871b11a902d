//! CUDA events: points in a stream that can be waited for, or timed.
#![allow(unsafe_code)]

use cudarc::driver::{result::event, sys};

use super::{gpu::Result, stream::Stream};

pub struct Event(sys::CUevent);

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}

impl Event {
    pub fn timed(stream: &Stream) -> Result<Self> {
        Self::new(stream, sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    pub fn untimed(stream: &Stream) -> Result<Self> {
        Self::new(stream, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    fn new(stream: &Stream, flags: sys::CUevent_flags) -> Result<Self> {
        stream.bind()?;
        Ok(Self(event::create(flags)?))
    }

    pub fn record(&self, stream: &Stream) -> Result<()> {
        self.record_with(stream, sys::CUevent_record_flags::CU_EVENT_RECORD_DEFAULT)
    }

    /// Makes it a node of the graph that is being captured.
    pub fn record_in_graph(&self, stream: &Stream) -> Result<()> {
        self.record_with(stream, sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL)
    }

    fn record_with(&self, stream: &Stream, flags: sys::CUevent_record_flags) -> Result<()> {
        // SAFETY: the event and the stream are live, and are of one GPU.
        Ok(unsafe { sys::cuEventRecordWithFlags(self.0, stream.bind()?, flags as u32) }.result()?)
    }

    /// Waits for all that its stream had been given when it was last recorded.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        Ok(unsafe { sys::cuEventSynchronize(self.0) }.result()?)
    }

    pub fn seconds_since(&self, start: &Self) -> Result<f64> {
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
