//! The part of NCCL that Baton uses. cudarc's loader does not look for `libnccl.so.2`, which is the
//! one name that NCCL's runtime packages install, so its functions are bound here.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    ptr::null_mut,
};

use cudarc::driver::sys::CUstream;
use libloading::Library;

use super::{arguments::Address, exchange::Transfer, gpu::Result, stream::Stream};
use crate::BackendError;

const UINT8: c_int = 1;

type Handle = *mut c_void;
type InitAll = unsafe extern "C" fn(*mut Handle, c_int, *const c_int) -> c_int;
type AllGather = unsafe extern "C" fn(u64, u64, usize, c_int, Handle, CUstream) -> c_int;
type PointToPoint = unsafe extern "C" fn(u64, usize, c_int, c_int, Handle, CUstream) -> c_int;
type GroupCall = unsafe extern "C" fn() -> c_int;
type Abort = unsafe extern "C" fn(Handle) -> c_int;

#[derive(Clone, Copy)]
struct Functions {
    all_gather: AllGather,
    send: PointToPoint,
    receive: PointToPoint,
    group_start: GroupCall,
    group_end: GroupCall,
    abort: Abort,
}

/// One rank's. It lives until it is aborted.
pub struct Communicator {
    handle: Handle,
    rank: c_int,
    ranks: c_int,
    nccl: Functions,
}

// SAFETY: NCCL lets any one thread at a time use a communicator.
unsafe impl Send for Communicator {}

impl Communicator {
    /// One for each GPU, in the order of the ranks. On a faulty host this may never return.
    pub fn among(ordinals: &[i32]) -> Result<Vec<Self>> {
        let missing =
            |_| BackendError::Cuda("a worker on several cards needs NCCL (libnccl.so.2)".into());
        let mut handles = vec![null_mut(); ordinals.len()];
        let ranks = ordinals.len() as c_int;
        // SAFETY: each type is its C declaration, the library is never unloaded, and both arrays
        // have one item for each rank.
        unsafe {
            let library = Box::leak(Box::new(Library::new("libnccl.so.2").map_err(missing)?));
            let init: InitAll = *library.get("ncclCommInitAll").map_err(missing)?;
            let nccl = Functions {
                all_gather: *library.get("ncclAllGather").map_err(missing)?,
                send: *library.get("ncclSend").map_err(missing)?,
                receive: *library.get("ncclRecv").map_err(missing)?,
                group_start: *library.get("ncclGroupStart").map_err(missing)?,
                group_end: *library.get("ncclGroupEnd").map_err(missing)?,
                abort: *library.get("ncclCommAbort").map_err(missing)?,
            };
            check(init(handles.as_mut_ptr(), ranks, ordinals.as_ptr()))?;
            Ok((0..)
                .zip(handles)
                .map(|(rank, handle)| Self { handle, rank, ranks, nccl })
                .collect())
        }
    }

    pub fn transfer(&self, transfer: Transfer, stream: &Stream) -> Result<()> {
        let Self { handle, rank, ranks, nccl } = *self;
        let stream = stream.bind()?;
        let call = |function: PointToPoint, at: Address, bytes, peer| {
            // SAFETY: the communicator and the stream are live, and the address is the GPU's.
            check(unsafe { function(at.0, bytes, UINT8, peer, handle, stream) })
        };
        match transfer {
            Transfer::Gather { from, to, bytes } => {
                // SAFETY: as above, for both addresses.
                check(unsafe { (nccl.all_gather)(from.0, to.0, bytes, UINT8, handle, stream) })
            }
            Transfer::Scatter { from, to, bytes } => {
                // SAFETY: it takes no argument, and the group is ended whatever happens in it.
                check(unsafe { (nccl.group_start)() })?;
                let listed = (0..ranks).try_for_each(|peer| {
                    let skipped = peer as usize * bytes;
                    call(nccl.send, from + skipped, bytes, peer)?;
                    call(nccl.receive, to + skipped, bytes, peer)
                });
                // SAFETY: this thread has just started the group.
                listed.and(check(unsafe { (nccl.group_end)() }))
            }
            Transfer::Send(from, bytes) => call(nccl.send, from, bytes, rank + 1),
            Transfer::Receive(to, bytes) => call(nccl.receive, to, bytes, rank - 1),
        }
    }

    /// Ends this rank's gathers at once. It returns only when the other ranks have aborted too,
    /// and when every graph that has captured a gather is gone.
    pub fn abort(self) {
        // SAFETY: it is live until now, and this takes it.
        unsafe { (self.nccl.abort)(self.handle) };
    }
}

fn check(status: c_int) -> Result<()> {
    let failure =
        || BackendError::Cuda(format!("NCCL failed with {status}; NCCL_DEBUG=WARN tells why"));
    (status == 0).then_some(()).ok_or_else(failure)
}
