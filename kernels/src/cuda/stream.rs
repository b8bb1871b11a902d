//! A GPU's streams, and the memory that is ordered by them.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use bytemuck::Pod;
use cudarc::driver::{
    DriverError,
    result::{self, stream},
    sys,
};
use parking_lot::Mutex;

use super::{
    arguments::{Address, Argument},
    gpu::{Gpu, Result},
    survey::Footprint,
};
use crate::BackendError;

pub struct Stream {
    pub gpu: Arc<Gpu>,
    handle: sys::CUstream,
    /// How many buffers it has made. While that stays the same, no workspace has moved.
    allocations: AtomicU64,
    /// Dropped buffers, which launches that are recorded but not yet issued may still name.
    dropped: Mutex<Vec<Address>>,
    /// The sizes of the live buffers that hold weights, by address.
    weights: Mutex<BTreeMap<u64, usize>>,
    /// While it is there, buffers are only counted in it.
    survey: Mutex<Option<Footprint>>,
}

/// Device memory, which is freed in its stream's order.
pub struct Buffer {
    pub start: Address,
    pub bytes: usize,
    /// `None` for one that was only counted.
    stream: Option<Arc<Stream>>,
}

// SAFETY: the driver's streams may be used from any thread, and from several at once.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn new(gpu: Arc<Gpu>) -> Result<Arc<Self>> {
        gpu.bind()?;
        let handle = stream::create(stream::StreamKind::NonBlocking)?;
        Ok(Arc::new(Self {
            gpu,
            handle,
            allocations: AtomicU64::new(0),
            dropped: Mutex::default(),
            weights: Mutex::default(),
            survey: Mutex::default(),
        }))
    }

    /// The live handle, with its GPU made current.
    pub fn bind(&self) -> Result<sys::CUstream> {
        self.gpu.bind().map(|()| self.handle)
    }

    pub fn start_survey(&self) {
        *self.survey.lock() = Some(Footprint::default());
    }

    pub fn is_surveying(&self) -> bool {
        self.survey.lock().is_some()
    }

    pub fn survey_graph(&self, nodes: usize) {
        if let Some(footprint) = &mut *self.survey.lock() {
            footprint.add_graph(nodes);
        }
    }

    pub fn end_survey(&self) -> Footprint {
        self.survey.lock().take().unwrap_or_default()
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        if let Some(footprint) = &mut *self.survey.lock() {
            footprint.add_allocation(bytes);
            return Ok(Buffer { start: imaginary_address(), bytes, stream: None });
        }
        self.allocations.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the stream is live, and nothing reads the memory as a Rust value.
        let start = unsafe { result::malloc_async(self.bind()?, bytes.max(1)) };
        let start = Address(start.map_err(|error| out_of_memory(error, bytes))?);
        Ok(Buffer { start, bytes, stream: Some(self.clone()) })
    }

    /// The addresses of all weights.
    pub fn weights(&self) -> Vec<Range<usize>> {
        let range = |(&start, &bytes): (&u64, &usize)| start as usize..start as usize + bytes;
        self.weights.lock().iter().map(range).collect()
    }

    pub fn allocations(&self) -> u64 {
        self.allocations.load(Ordering::Relaxed)
    }

    pub fn upload<T: Pod>(self: &Arc<Self>, values: &[T]) -> Result<Buffer> {
        let buffer = self.allocate(size_of_val(values))?;
        if !self.is_surveying() {
            self.copy_in(&[(buffer.start, bytemuck::cast_slice(values))])?;
        }
        Ok(buffer)
    }

    /// Copies from the host, after all that the stream has been given, and waits for it.
    pub fn copy_in(&self, copies: &[(Address, &[u8])]) -> Result<()> {
        let handle = self.bind()?;
        let started = copies.iter().filter(|copy| !copy.1.is_empty()).try_for_each(|(to, from)| {
            // SAFETY: the wait below ends the copy before the borrow. The driver checks the
            // address.
            unsafe { result::memcpy_htod_async(to.0, from, handle) }
        });
        self.wait().and(Ok(started?))
    }

    pub fn copy_out<'a>(
        &self,
        copies: impl IntoIterator<Item = (Address, &'a mut [u8])>,
    ) -> Result<()> {
        let handle = self.bind()?;
        let started =
            copies.into_iter().filter(|copy| !copy.1.is_empty()).try_for_each(|(from, to)| {
                // SAFETY: as in `copy_in`.
                unsafe { result::memcpy_dtoh_async(to, from.0, handle) }
            });
        self.wait().and(Ok(started?))
    }

    pub fn download<T: Pod>(&self, from: Address, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        self.copy_out([(from, bytemuck::cast_slice_mut(&mut values))]).map(|()| values)
    }

    /// Does not wait.
    pub fn fill(&self, to: Address, bytes: usize, byte: u8) -> Result<()> {
        // SAFETY: the stream is live, and the driver checks the address.
        Ok(unsafe { result::memset_d8_async(to.0, byte, bytes, self.bind()?) }?)
    }

    /// Does not wait.
    pub fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the stream is live, and the driver checks the addresses.
        Ok(unsafe { result::memcpy_dtod_async(to.0, from.0, bytes, self.bind()?) }?)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        Ok(unsafe { stream::synchronize(self.bind()?) }?)
    }

    /// Every launch that names a dropped buffer must have been issued.
    pub fn free_dropped(&self) -> Result<()> {
        // SAFETY: each address was allocated on this stream, and is freed once.
        let free = |start: Address| Ok(unsafe { result::free_async(start.0, self.bind()?) }?);
        self.dropped.lock().drain(..).try_for_each(free)
    }
}

/// For a survey, in which buffers must still be told apart.
pub fn imaginary_address() -> Address {
    static MADE: AtomicU64 = AtomicU64::new(0);
    Address(1 << 63 | MADE.fetch_add(1, Ordering::Relaxed) << 40)
}

pub fn out_of_memory(error: DriverError, bytes: usize) -> BackendError {
    match error.0 {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => BackendError::Cuda(format!(
            "the card has no memory for {bytes} more bytes; raise --tp, or lower --cache-tokens"
        )),
        _ => error.into(),
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // A CUDA memory pool gives freed memory back to the GPU only at a wait.
        if self.free_dropped().and_then(|()| self.wait()).is_ok() {
            // SAFETY: it is live until now.
            let _ = unsafe { stream::destroy(self.handle) };
        }
    }
}

impl Buffer {
    /// Counts it among the [weights](Stream::weights), which nothing writes once they are loaded.
    pub fn of_weights(self) -> Self {
        if let Some(stream) = &self.stream {
            stream.weights.lock().insert(self.start.0, self.bytes);
        }
        self
    }
}

impl Argument for Buffer {
    fn write(&self, to: &mut dyn FnMut(&[u8])) {
        self.start.write(to);
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(stream) = &self.stream {
            stream.weights.lock().remove(&self.start.0);
            stream.dropped.lock().push(self.start);
        }
    }
}
