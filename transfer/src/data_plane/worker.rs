//! A UCX worker: a set of sockets, queues and queue pairs with one address.
#![allow(unsafe_code)]

use std::{
    ffi::{c_uint, c_void},
    os::fd::BorrowedFd,
    ptr::null_mut,
    sync::Arc,
};

use baton_ucx_sys::*;
use prost::Message;

use super::{
    DataPlaneError,
    context::{Ucx, check, copied},
    receive::Inboxes,
};
use crate::room::RoomId;

/// The id of the one kind of active message: a frame, with its room as the header.
pub const FRAME: c_uint = 1;

pub struct Worker<'a> {
    pub api: &'a Api,
    pub handle: Handle,
    events: i32,
    inboxes: Arc<Inboxes>,
}

impl<'a> Worker<'a> {
    /// Frames that reach the worker are put into `inboxes`, which close when it has gone.
    pub fn new(context: &'a Ucx, inboxes: Arc<Inboxes>) -> Result<Self, DataPlaneError> {
        let api = &context.api;
        let mut handle = null_mut();
        // SAFETY: the context is live, and the pointers outlive the call.
        let status =
            unsafe { (api.ucp_worker_create)(context.handle, &Default::default(), &mut handle) };
        check(api, "create a worker", status)?;
        let mut worker = Self { api, handle, events: -1, inboxes };
        let handler = ucp_am_handler_param_t {
            field_mask: UCP_AM_HANDLER_PARAM_FIELD_ID
                | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                | UCP_AM_HANDLER_PARAM_FIELD_CB
                | UCP_AM_HANDLER_PARAM_FIELD_ARG,
            id: FRAME,
            flags: UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_frame),
            arg: Arc::as_ptr(&worker.inboxes).cast_mut().cast(),
            ..Default::default()
        };
        // SAFETY: the worker is live, and it holds the handler's argument until it is destroyed.
        unsafe {
            check(api, "listen", (api.ucp_worker_set_am_recv_handler)(handle, &handler))?;
            check(api, "wait for events", (api.ucp_worker_get_efd)(handle, &mut worker.events))?;
        }
        Ok(worker)
    }

    pub fn address(&self) -> Result<Vec<u8>, DataPlaneError> {
        let mut start = null_mut();
        let mut bytes = 0;
        // SAFETY: the worker is live, and its address is copied before it is released.
        unsafe {
            let status = (self.api.ucp_worker_get_address)(self.handle, &mut start, &mut bytes);
            check(self.api, "find a worker's address", status)?;
            let address = copied(start, bytes);
            (self.api.ucp_worker_release_address)(self.handle, start);
            Ok(address)
        }
    }

    /// Returns whether there was anything to do.
    pub fn progress(&self) -> bool {
        // SAFETY: the worker is live, and cannot leave its thread.
        unsafe { (self.api.ucp_worker_progress)(self.handle) != 0 }
    }

    /// What to sleep on until the next event, or `None` if one has already come.
    pub fn arm(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the worker is live, and its descriptor stays open for as long as it is.
        unsafe {
            let busy = (self.api.ucp_worker_arm)(self.handle) == UCS_ERR_BUSY;
            (!busy).then(|| BorrowedFd::borrow_raw(self.events))
        }
    }
}

impl Drop for Worker<'_> {
    fn drop(&mut self) {
        // SAFETY: endpoints hold their worker, so none is left.
        unsafe { (self.api.ucp_worker_destroy)(self.handle) };
        self.inboxes.close();
    }
}

unsafe extern "C" fn on_frame(
    inboxes: *mut c_void,
    header: *const c_void,
    header_bytes: usize,
    data: *mut c_void,
    data_bytes: usize,
    message: *const ucp_am_recv_param_t,
) -> Status {
    // SAFETY: the argument is the live worker's inboxes. UCX keeps the header valid during the
    // call, and the data too unless it only announces a rendezvous, which no sender asks for.
    unsafe {
        if (*message).recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV == 0
            && let Ok(room) = RoomId::decode(copied(header, header_bytes).as_slice())
        {
            (*inboxes.cast::<Inboxes>()).deliver(room, copied(data, data_bytes));
        }
    }
    UCS_OK
}
