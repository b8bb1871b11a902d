//! Host memory that the cards can copy to and from directly.
#![allow(unsafe_code)]

use std::{ops::Deref, sync::Arc};

use cudarc::driver::sys;

use super::{
    arguments::Address,
    card::{Card, Result},
    stream::Stream,
};
use crate::{BackendError, HostMemory};

pub struct Pinned {
    memory: Arc<HostMemory>,
    card: Arc<Card>,
    /// A CUDA-aware UCX pins the memory that it maps, and unpins it itself.
    is_ours: bool,
}

impl Pinned {
    pub fn new(memory: Arc<HostMemory>, card: Arc<Card>) -> Result<Self> {
        card.bind()?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: the memory is live and is this long, and this keeps it until it is unregistered.
        match unsafe { sys::cuMemHostRegister_v2(memory.start().cast(), memory.len(), flags) } {
            sys::CUresult::CUDA_SUCCESS => Ok(Self { memory, card, is_ours: true }),
            sys::CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED => {
                Ok(Self { memory, card, is_ours: false })
            }
            error => Err(BackendError::Cuda(format!(
                "cannot pin {} bytes of host memory ({error:?}); lower --cache-tokens",
                memory.len()
            ))),
        }
    }

    /// Does not wait. The first `bytes` must not be written until the stream has been waited for.
    pub fn start_upload(&self, bytes: usize, to: Address, stream: &Stream) -> Result<()> {
        let from = self.read(0..bytes).as_ptr().cast();
        // SAFETY: the bytes are within the memory, which is kept until the stream is waited for.
        Ok(unsafe { sys::cuMemcpyHtoDAsync_v2(to.0, from, bytes, stream.bind()?) }.result()?)
    }

    /// Does not wait. The first `bytes` must not be read until the stream has been waited for.
    pub fn start_download(&self, bytes: usize, from: Address, stream: &Stream) -> Result<()> {
        assert!(bytes <= self.len());
        let to = self.start().cast();
        // SAFETY: as in `start_upload`.
        Ok(unsafe { sys::cuMemcpyDtoHAsync_v2(to, from.0, bytes, stream.bind()?) }.result()?)
    }
}

impl Deref for Pinned {
    type Target = HostMemory;

    fn deref(&self) -> &HostMemory {
        &self.memory
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.is_ours && self.card.bind().is_ok() {
            // SAFETY: it was registered here, and is unregistered once.
            let _ = unsafe { sys::cuMemHostUnregister(self.memory.start().cast()) };
        }
    }
}
