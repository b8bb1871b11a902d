//! Memory that steps reuse. It grows on demand, and a worker grows it for its largest step before
//! it sizes its cache, so that it neither moves under a graph nor runs out while serving.

use std::sync::Arc;

use super::{
    arguments::Address,
    gpu::Result,
    pinned::Pinned,
    stream::{Buffer, Stream, imaginary_address},
};
use crate::HostMemory;

pub struct Workspace {
    stream: Arc<Stream>,
    buffer: Option<Buffer>,
    /// The most that has been asked for. During a survey the buffer may be smaller.
    wanted: usize,
    /// Where a survey takes it to be.
    imagined: Address,
}

/// A workspace that is filled from pinned host memory, so that the copy never blocks. The host's
/// side has two halves, used in turn: one copy may be under way while the next is prepared.
pub struct Upload {
    device: Workspace,
    host: Option<Pinned>,
    half: usize,
}

/// Pinned host memory that a kernel writes its results into, which saves a copy.
pub struct Readback {
    stream: Arc<Stream>,
    host: Option<(Pinned, Address)>,
    wanted: usize,
}

impl Workspace {
    pub fn new(stream: &Arc<Stream>) -> Self {
        Self { stream: stream.clone(), buffer: None, wanted: 1, imagined: imaginary_address() }
    }

    /// Where at least `bytes` are. If it has to grow, what it held is lost.
    pub fn reserve(&mut self, bytes: usize) -> Result<Address> {
        self.wanted = self.wanted.max(bytes);
        if !self.stream.is_surveying() && self.buffer.as_ref().is_none_or(|b| b.bytes < self.wanted)
        {
            self.buffer = Some(self.stream.allocate(self.wanted)?);
        }
        let real = self.buffer.as_ref().filter(|_| !self.stream.is_surveying());
        Ok(real.map_or(self.imagined, |buffer| buffer.start))
    }
}

impl Upload {
    pub fn new(stream: &Arc<Stream>) -> Self {
        Self { device: Workspace::new(stream), host: None, half: 0 }
    }

    /// As [`Workspace::reserve`].
    pub fn reserve(&mut self, bytes: usize) -> Result<Address> {
        let start = self.device.reserve(bytes)?;
        let Workspace { stream, wanted, .. } = &self.device;
        if !stream.is_surveying() && self.host.as_ref().is_none_or(|host| host.len() < 2 * wanted) {
            self.host = Some(pin(2 * wanted, stream)?);
        }
        Ok(start)
    }

    /// Starts a copy of `parts` to the GPU, one after the other. The copy before the last one must
    /// have ended.
    pub fn send(&mut self, parts: &[&[u8]]) -> Result<Address> {
        let address = self.reserve(parts.iter().map(|part| part.len()).sum())?;
        let stream = &self.device.stream;
        if let Some(host) = self.host.as_ref().filter(|_| !stream.is_surveying()) {
            self.half = 1 - self.half;
            let start = self.half * host.len() / 2;
            let mut end = start;
            for part in parts {
                host.write(end..end + part.len(), |to| to.copy_from_slice(part));
                end += part.len();
            }
            host.start_upload(start..end, address, stream)?;
        }
        Ok(address)
    }
}

impl Readback {
    pub fn new(stream: &Arc<Stream>) -> Self {
        Self { stream: stream.clone(), host: None, wanted: 1 }
    }

    /// Where a kernel finds at least `bytes`. If it has to grow, what it held is lost.
    pub fn reserve(&mut self, bytes: usize) -> Result<Address> {
        self.wanted = self.wanted.max(bytes);
        let is_short = self.host.as_ref().is_none_or(|(host, _)| host.len() < self.wanted);
        if is_short && !self.stream.is_surveying() {
            let host = pin(self.wanted, &self.stream)?;
            let address = host.device_address()?;
            self.host = Some((host, address));
        }
        Ok(self.host.as_ref().map(|&(_, address)| address).unwrap_or_default())
    }

    /// What the kernel wrote, once it has been waited for.
    pub fn read<T: bytemuck::Pod>(&self, count: usize) -> &[T] {
        let read = self.host.as_ref().map(|(host, _)| host.read(0..count * size_of::<T>()));
        read.map(bytemuck::cast_slice).unwrap_or_default()
    }
}

/// It waits for the stream, which may still be using the memory that this replaces.
fn pin(bytes: usize, stream: &Stream) -> Result<Pinned> {
    stream.wait()?;
    Pinned::new(Arc::new(HostMemory::private(bytes)?), stream.gpu.clone())
}
