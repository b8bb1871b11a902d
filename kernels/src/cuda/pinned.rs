//! Host memory that the GPUs can copy to and from directly.
#![allow(unsafe_code)]

use std::{
    ops::{Deref, Range},
    sync::Arc,
};

use cudarc::driver::sys;

use super::{
    arguments::Address,
    gpu::{Gpu, Result},
    stream::Stream,
};
use crate::{BackendError, HostMemory};

pub struct Pinned {
    memory: Arc<HostMemory>,
    gpu: Arc<Gpu>,
    /// A CUDA-aware UCX pins the memory that it maps, and unpins it itself.
    is_ours: bool,
}

impl Pinned {
    pub fn new(memory: Arc<HostMemory>, gpu: Arc<Gpu>) -> Result<Self> {
        gpu.bind()?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the memory is live and is this long, and this keeps it until it is unregistered.
        match unsafe { sys::cuMemHostRegister_v2(memory.start().cast(), memory.len(), flags) } {
            sys::CUresult::CUDA_SUCCESS => Ok(Self { memory, gpu, is_ours: true }),
            sys::CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED => {
                Ok(Self { memory, gpu, is_ours: false })
            }
            error => Err(BackendError::Cuda(format!(
                "cannot pin {} bytes of host memory ({error:?}); lower --cache-tokens",
                memory.len()
            ))),
        }
    }

    /// Does not wait. The bytes must not be written until the copy has ended.
    pub fn start_upload(&self, bytes: Range<usize>, to: Address, stream: &Stream) -> Result<()> {
        let from = self.read(bytes);
        let handle = stream.bind()?;
        // SAFETY: the bytes are within the memory, which is kept until the stream is waited for.
        let started =
            unsafe { sys::cuMemcpyHtoDAsync_v2(to.0, from.as_ptr().cast(), from.len(), handle) };
        Ok(started.result()?)
    }

    /// Where the GPU's kernels find it.
    pub fn device_address(&self) -> Result<Address> {
        self.gpu.bind()?;
        let mut address = 0;
        // SAFETY: the memory is registered and mapped, and the pointer outlives the call.
        unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address, self.start().cast(), 0) }
            .result()?;
        Ok(Address(address))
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
        if self.is_ours && self.gpu.bind().is_ok() {
            // SAFETY: it was registered here, and is unregistered once.
            let _ = unsafe { sys::cuMemHostUnregister(self.memory.start().cast()) };
        }
    }
}
