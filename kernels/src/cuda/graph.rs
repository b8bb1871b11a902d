//! CUDA graphs.
#![allow(unsafe_code)]

use cudarc::driver::{
    result::{graph, stream},
    sys,
};

use super::{gpu::Result, stream::Stream};
use crate::BackendError;

pub struct Graph(sys::CUgraphExec);

// SAFETY: a graph may be used from any one thread.
unsafe impl Send for Graph {}

impl Graph {
    /// Makes a graph of what `issue` gives the stream, and runs none of it. The graph has taken
    /// its memory on the GPU by the time that the stream is next waited for.
    pub fn capture(on: &Stream, issue: impl FnOnce() -> Result<()>) -> Result<Self> {
        let handle = on.bind()?;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live, the capture is ended whatever happens, and its template is
        // destroyed once.
        let ready = unsafe {
            stream::begin_capture(handle, mode)?;
            let issued = issue();
            let template = stream::end_capture(handle);
            let template = issued.and(Ok(template?))?;
            let ready = graph::instantiate(template, std::mem::zeroed()).map(Self);
            graph::destroy(template)?;
            ready.and_then(|ready| sys::cuGraphUpload(ready.0, handle).result().map(|()| ready))
        };
        ready.map_err(|error| match error.0 {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => BackendError::Cuda(
                "the card has no memory for its CUDA graphs; lower --cache-tokens or --max-running"
                    .into(),
            ),
            _ => error.into(),
        })
    }

    pub fn launch(&self, on: &Stream) -> Result<()> {
        // SAFETY: the graph and the stream are live.
        Ok(unsafe { graph::launch(self.0, on.bind()?) }?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is live until now, and the driver lets a launch in flight finish.
        let _ = unsafe { graph::exec_destroy(self.0) };
    }
}
