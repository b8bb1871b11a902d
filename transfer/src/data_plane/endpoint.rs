//! A sender's connection through one RMA target, with the operations that it has under way.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    collections::VecDeque,
    ffi::c_void,
    ptr::{NonNull, null_mut},
    rc::Rc,
    sync::Arc,
};

use baton_ucx_sys::*;
use prost::Message;

use super::{
    DataPlaneError, Mapping,
    context::{check, printed},
    stream,
    thread::Reply,
    worker::{FRAME, Worker},
};
use crate::room::{Hold, Put, RmaTarget, RoomId, Transport};

/// UCX's transports that write another process's memory without that process taking part.
const SHARED_MEMORY: [&str; 7] = ["posix", "sysv", "xpmem", "cma", "knem", "self", "cuda_ipc"];

pub struct Endpoint<'a> {
    worker: Rc<Worker<'a>>,
    source: &'a Mapping,
    pub rma_target: RmaTarget,
    /// `None` once it is closing.
    handle: Option<Handle>,
    key: Handle,
    /// The peer's memory, if UCX has mapped it here. UCX's own puts would be plain copies to it.
    mapped: Option<NonNull<u8>>,
    /// The first failure. UCX's handler writes it, so it must not move.
    status: Rc<Cell<Status>>,
    /// Retired from the front only, so that a flush answers for everything before it.
    operations: VecDeque<Operation>,
}

struct Operation {
    request: StatusPointer,
    _hold: Option<Hold>,
    reply: Option<Reply<()>>,
}

impl<'a> Endpoint<'a> {
    pub fn connect(
        worker: Rc<Worker<'a>>,
        source: &'a Mapping,
        rma_target: RmaTarget,
    ) -> Result<Self, DataPlaneError> {
        let end = rma_target.memory_start.checked_add(rma_target.memory_bytes);
        if end.is_none() || rma_target.address.is_empty() || rma_target.key.is_empty() {
            return Err(DataPlaneError::OutOfBounds);
        }
        let api = worker.api;
        let status = Rc::new(Cell::new(UCS_OK));
        let arg = Rc::as_ptr(&status).cast_mut().cast();
        let parameters = ucp_ep_params_t {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: rma_target.address.as_ptr().cast(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ucp_err_handler_t { cb: Some(on_failure), arg },
            ..Default::default()
        };
        let mut handle = null_mut();
        let mut key = null_mut();
        // SAFETY: the worker is live, and `status` outlives the endpoint. UCX takes the address
        // and the key without a length; they came whole, under a checksum, from a peer's UCX.
        unsafe {
            check(api, "connect", (api.ucp_ep_create)(worker.handle, &parameters, &mut handle))?;
            let unpacked =
                (api.ucp_ep_rkey_unpack)(handle, rma_target.key.as_ptr().cast(), &mut key);
            if unpacked != UCS_OK {
                status.set(unpacked);
                key = null_mut();
            }
        }
        // A UCX that knows GPUs may map one's memory, which the processor cannot write.
        let mapped = (!key.is_null() && !source.context.knows_cuda_memory()).then(|| {
            let mut start = null_mut();
            // SAFETY: the key is live, and the pointer outlives the call.
            let status = unsafe { (api.ucp_rkey_ptr)(key, rma_target.memory_start, &mut start) };
            NonNull::new(start.cast()).filter(|_| status == UCS_OK)
        });
        let (handle, mapped, operations) = (Some(handle), mapped.flatten(), VecDeque::new());
        Ok(Self { worker, source, rma_target, handle, key, mapped, status, operations })
    }

    /// Leaves at once if the endpoint has failed, which the next flush reports.
    pub fn put(&mut self, puts: Vec<Put>, hold: &Hold) {
        for Put { from, to } in puts {
            let Some(handle) = self.working() else { return };
            let end = to.checked_add(from.len() as u64);
            if from.end > self.source.bytes()
                || end.is_none_or(|end| end > self.rma_target.memory_bytes)
            {
                return self.close(None);
            }
            let start = self.source.start().as_ptr().wrapping_add(from.start);
            if let Some(mapped) = self.mapped {
                // SAFETY: both ranges lie in their mappings, which `hold` and the key keep.
                unsafe { stream::copy(start, mapped.as_ptr().add(to as usize), from.len()) };
                continue;
            }
            // SAFETY: both ranges lie in their mappings, and `hold` keeps the source until the
            // request is retired.
            let request = unsafe {
                let start = start.cast();
                let to = self.rma_target.memory_start + to;
                let parameters = Default::default();
                (self.worker.api.ucp_put_nbx)(handle, start, from.len(), to, self.key, &parameters)
            };
            self.track(request, Some(hold.clone()), None);
        }
    }

    pub fn notify(&mut self, room: RoomId, frame: Vec<u8>) {
        let Some(handle) = self.working() else { return };
        let message = Arc::new((room.encode_to_vec(), frame));
        let (header, frame) = &*message;
        // SAFETY: the endpoint is open, and both buffers are held until the request is retired.
        let request = unsafe {
            (self.worker.api.ucp_am_send_nbx)(
                handle,
                FRAME,
                header.as_ptr().cast(),
                header.len(),
                frame.as_ptr().cast(),
                frame.len(),
                &flagged(UCP_AM_SEND_FLAG_EAGER),
            )
        };
        self.track(request, Some(message), None);
    }

    pub fn flush(&mut self, reply: Reply<()>) {
        let request = self.working().map_or(null_mut(), |handle| {
            // SAFETY: the endpoint is open.
            unsafe { (self.worker.api.ucp_ep_flush_nbx)(handle, &Default::default()) }
        });
        self.track(request, None, Some(reply));
    }

    /// Cancels all that is under way, and replies when it has ended.
    pub fn close(&mut self, reply: Option<Reply<()>>) {
        let request = self.handle.take().map_or(null_mut(), |handle| {
            // SAFETY: the handle was taken, so it is closed once and not used again.
            unsafe { (self.worker.api.ucp_ep_close_nbx)(handle, &flagged(UCP_EP_CLOSE_FLAG_FORCE)) }
        });
        self.track(request, None, reply);
    }

    /// Lets go of what has finished.
    pub fn retire(&mut self) {
        while let Some(status) = self.operations.front().and_then(|first| self.finish(first)) {
            self.note(status);
            if let Some(reply) = self.operations.pop_front().and_then(|first| first.reply) {
                let result = check(self.worker.api, "reach the peer", self.status.get());
                let _ = reply.send(result.and(self.handle.map(drop).ok_or(DataPlaneError::Closed)));
            }
        }
        if self.status.get() != UCS_OK && self.handle.is_some() {
            self.close(None);
        }
    }

    pub fn is_working(&self) -> bool {
        self.working().is_some()
    }

    pub fn is_busy(&self) -> bool {
        !self.operations.is_empty()
    }

    /// UCX names an endpoint's transports only in the description that it prints.
    pub fn transport(&self) -> Result<Transport, DataPlaneError> {
        check(self.worker.api, "use the receiver's address and key", self.status.get())?;
        let handle = self.working().ok_or(DataPlaneError::Closed)?;
        // SAFETY: the endpoint is open, and so is the stream.
        let description =
            printed(|stream| unsafe { (self.worker.api.ucp_ep_print_info)(handle, stream) });
        transport_in(&description).ok_or_else(|| DataPlaneError::Failed {
            action: "name its transport",
            status: "the endpoint lists no lane".into(),
        })
    }

    fn working(&self) -> Option<Handle> {
        self.handle.filter(|_| self.status.get() == UCS_OK)
    }

    fn track(&mut self, request: StatusPointer, hold: Option<Hold>, reply: Option<Reply<()>>) {
        self.operations.push_back(Operation { request, _hold: hold, reply });
    }

    /// The operation's result if it has one. Its request is then freed.
    fn finish(&self, &Operation { request, .. }: &Operation) -> Option<Status> {
        if (UCS_ERR_LAST.into()..=0).contains(&(request as isize)) {
            return Some(request as isize as Status);
        }
        // SAFETY: the request is live, as `retire` drops its operation as soon as it is freed.
        unsafe {
            let status = (self.worker.api.ucp_request_check_status)(request);
            (status != UCS_INPROGRESS).then(|| {
                (self.worker.api.ucp_request_free)(request);
                status
            })
        }
    }

    fn note(&self, status: Status) {
        if self.status.get() == UCS_OK {
            self.status.set(status);
        }
    }
}

impl Drop for Endpoint<'_> {
    fn drop(&mut self) {
        // A forced close waits for no peer, so this ends promptly.
        self.close(None);
        while self.is_busy() {
            self.worker.progress();
            self.retire();
        }
        if !self.key.is_null() {
            // SAFETY: no operation that uses the key is left.
            unsafe { (self.worker.api.ucp_rkey_destroy)(self.key) }
        }
    }
}

unsafe extern "C" fn on_failure(status: *mut c_void, _: Handle, failure: Status) {
    // SAFETY: this is the endpoint's status, and UCX calls from the thread that owns it.
    unsafe { &*status.cast::<Cell<Status>>() }.set(failure);
}

fn flagged(flags: u32) -> ucp_request_param_t {
    ucp_request_param_t { op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS, flags, ..Default::default() }
}

/// Reads lines such as `#  lane[0]:  2:posix/memory.0 md[2] -> md[2]/posix rma_bw#0 am`.
fn transport_in(description: &str) -> Option<Transport> {
    let lanes: Vec<(&str, bool)> = description
        .lines()
        .filter_map(|line| {
            let (_, lane) = line.split_once("lane[")?;
            let name = lane.split_once('/')?.0.rsplit(':').next()?;
            Some((name.trim(), lane.contains("rma_bw#0") || lane.contains("rma#0")))
        })
        .collect();
    let (name, _) = lanes.iter().find(|(_, puts)| *puts).or(lanes.first())?;
    let shares_memory = lanes.iter().any(|(name, _)| SHARED_MEMORY.contains(name));
    Some(Transport { name: format!("ucx/{name}"), shares_memory })
}
