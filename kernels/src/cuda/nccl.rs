//! The part of NCCL that Baton uses. cudarc's loader does not look for `libnccl.so.2`, which is the
//! one name that NCCL's runtime packages install, so its three functions are bound here.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    ptr::null_mut,
};

use cudarc::driver::sys::CUstream;
use libloading::Library;

use super::{arguments::Address, gpu::Result, stream::Stream};
use crate::BackendError;

const UINT8: c_int = 1;

type Handle = *mut c_void;
type InitAll = unsafe extern "C" fn(*mut Handle, c_int, *const c_int) -> c_int;
type AllGather = unsafe extern "C" fn(u64, u64, usize, c_int, Handle, CUstream) -> c_int;
type Abort = unsafe extern "C" fn(Handle) -> c_int;

/// One rank's. It lives until it is aborted.
pub struct Communicator {
    handle: Handle,
    all_gather: AllGather,
    abort: Abort,
}

// SAFETY: NCCL lets any one thread at a time use a communicator.
unsafe impl Send for Communicator {}

impl Communicator {
    /// One for each GPU, in the order of the ranks. On a faulty host this may never return.
    pub fn among(ordinals: &[i32]) -> Result<Vec<Self>> {
        let missing = |_| BackendError::Cuda("--tp on CUDA needs NCCL (libnccl.so.2)".into());
        let mut handles = vec![null_mut(); ordinals.len()];
        // SAFETY: each type is its C declaration, the library is never unloaded, and both arrays
        // have one item for each rank.
        unsafe {
            let library = Box::leak(Box::new(Library::new("libnccl.so.2").map_err(missing)?));
            let init: InitAll = *library.get("ncclCommInitAll").map_err(missing)?;
            let all_gather = *library.get("ncclAllGather").map_err(missing)?;
            let abort = *library.get("ncclCommAbort").map_err(missing)?;
            check(init(handles.as_mut_ptr(), ordinals.len() as c_int, ordinals.as_ptr()))?;
            Ok(handles.into_iter().map(|handle| Self { handle, all_gather, abort }).collect())
        }
    }

    /// Puts each rank's `bytes` at `to`, in the order of the ranks.
    pub fn gather(&self, from: Address, to: Address, bytes: usize, stream: &Stream) -> Result<()> {
        // SAFETY: the communicator and the stream are live, and both addresses are the GPU's.
        check(unsafe { (self.all_gather)(from.0, to.0, bytes, UINT8, self.handle, stream.bind()?) })
    }

    /// Ends this rank's gathers at once. It returns only when the other ranks have aborted too,
    /// and when every graph that has captured a gather is gone.
    pub fn abort(self) {
        // SAFETY: it is live until now, and this takes it.
        unsafe { (self.abort)(self.handle) };
    }
}

fn check(status: c_int) -> Result<()> {
    let failure =
        || BackendError::Cuda(format!("NCCL failed with {status}; NCCL_DEBUG=WARN tells why"));
    (status == 0).then_some(()).ok_or_else(failure)
}
