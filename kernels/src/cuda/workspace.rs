//! Memory that steps reuse. It grows on demand, and a worker grows it for its largest step before
//! it sizes its cache, so that it neither moves under a graph nor runs out while serving.

use std::sync::Arc;

use super::{
    arguments::Address,
    card::Result,
    pinned::Pinned,
    stream::{Buffer, Stream},
};
use crate::HostMemory;

pub struct Workspace {
    stream: Arc<Stream>,
    buffer: Option<Buffer>,
    /// The most that has been asked for. During a survey the buffer may be smaller.
    wanted: usize,
}

/// A workspace with a twin in pinned host memory, so that copies between the two never block.
pub struct Mailbox {
    device: Workspace,
    host: Option<Pinned>,
}

impl Workspace {
    pub fn new(stream: &Arc<Stream>) -> Self {
        Self { stream: stream.clone(), buffer: None, wanted: 1 }
    }

    /// Where at least `bytes` are. If it has to grow, what it held is lost.
    pub fn reserve(&mut self, bytes: usize) -> Result<Address> {
        self.wanted = self.wanted.max(bytes);
        if !self.stream.is_surveying() && self.buffer.as_ref().is_none_or(|b| b.bytes < self.wanted)
        {
            self.buffer = Some(self.stream.allocate(self.wanted)?);
        }
        Ok(self.buffer.as_ref().map(|buffer| buffer.start).unwrap_or_default())
    }
}

impl Mailbox {
    pub fn new(stream: &Arc<Stream>) -> Self {
        Self { device: Workspace::new(stream), host: None }
    }

    /// As [`Workspace::reserve`]. No copy may be under way.
    pub fn reserve(&mut self, bytes: usize) -> Result<Address> {
        let start = self.device.reserve(bytes)?;
        let Workspace { stream, wanted, .. } = &self.device;
        if !stream.is_surveying() && self.host.as_ref().is_none_or(|host| host.len() < *wanted) {
            let memory = Arc::new(HostMemory::private(*wanted)?);
            self.host = Some(Pinned::new(memory, stream.card.clone())?);
        }
        Ok(start)
    }

    /// Starts a copy of `parts` to the card, one after the other. The stream must be waited for
    /// before the mailbox is used again.
    pub fn send(&mut self, parts: &[&[u8]]) -> Result<Address> {
        let start = self.reserve(parts.iter().map(|part| part.len()).sum())?;
        let (stream, mut end) = (&self.device.stream, 0);
        if let Some(host) = self.host.as_ref().filter(|_| !stream.is_surveying()) {
            for part in parts {
                host.write(end..end + part.len(), |to| to.copy_from_slice(part));
                end += part.len();
            }
            host.start_upload(end, start, stream)?;
        }
        Ok(start)
    }

    /// Starts a copy of the first `bytes` to the host.
    pub fn fetch(&mut self, bytes: usize) -> Result<()> {
        let start = self.reserve(bytes)?;
        let stream = &self.device.stream;
        self.host.iter().try_for_each(|host| host.start_download(bytes, start, stream))
    }

    /// What was fetched, once the stream has been waited for.
    pub fn fetched<T: bytemuck::Pod>(&self, count: usize) -> &[T] {
        let read = self.host.as_ref().map(|host| host.read(0..count * size_of::<T>()));
        read.map(bytemuck::cast_slice).unwrap_or_default()
    }
}
