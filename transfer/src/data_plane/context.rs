//! The UCX context and the one block of memory that is registered with it.
#![allow(unsafe_code)]

use std::{
    error::Error,
    ffi::{CStr, c_void},
    ptr::{NonNull, null_mut},
};

use baton_ucx_sys::*;

use super::{DataPlaneError, Environment, NetworkScope, environment};
use crate::room::Hold;

/// UCX, started but with no memory yet.
pub struct Ucx {
    pub(super) api: Api,
    pub(super) handle: Handle,
}

/// The KV cache's memory, as UCX knows it.
pub struct Mapping {
    pub(super) context: Ucx,
    handle: Handle,
    start: NonNull<u8>,
    bytes: usize,
    /// Lets a peer write the memory.
    pub(super) key: Vec<u8>,
    /// Keeps memory that UCX did not allocate.
    _owner: Option<Hold>,
}

// SAFETY: once it is made, only the data plane's thread calls UCX, and it holds a reference until
// it has destroyed its workers. Other threads read plain fields, or drop the last reference.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Ucx {
    /// Call it before the process starts any thread.
    pub fn start(scope: NetworkScope) -> Result<Self, DataPlaneError> {
        Self::start_in(Environment::prepare(scope)?)
    }

    /// UCX looks for the NICs that are nearest the GPU whose context is current now.
    pub fn start_in(_: Environment) -> Result<Self, DataPlaneError> {
        let api = Api::load().map_err(|error| {
            DataPlaneError::Missing(
                error.source().map_or(error.to_string(), |cause| cause.to_string()),
            )
        })?;
        let parameters = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES,
            features: UCP_FEATURE_RMA | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
            ..Default::default()
        };
        let (major, minor) = API_VERSION;
        let mut handle = null_mut();
        // SAFETY: the pointers outlive the call, and a null configuration means the environment's.
        let status =
            unsafe { (api.ucp_init_version)(major, minor, &parameters, null_mut(), &mut handle) };
        check(&api, "start", status)?;
        Ok(Self { api, handle })
    }

    /// Major, minor and release.
    pub fn version(&self) -> [u32; 3] {
        let mut major = 0;
        let mut minor = 0;
        let mut release = 0;
        // SAFETY: the pointers outlive the call.
        unsafe { (self.api.ucp_get_version)(&mut major, &mut minor, &mut release) };
        [major, minor, release]
    }

    pub fn version_text(&self) -> String {
        self.version().map(|number| number.to_string()).join(".")
    }

    /// Whether `UCX_TLS` and `UCX_NET_DEVICES` have left it a transport that writes by RDMA.
    pub fn has_rdma(&self) -> bool {
        let is_rdma =
            |name: &String| ["rc_", "dc_", "srd/"].iter().any(|&own| name.starts_with(own));
        self.resources().iter().any(is_rdma)
    }

    /// Whether it has the modules for a CUDA GPU's memory.
    pub fn knows_cuda_memory(&self) -> bool {
        let mut found =
            ucp_context_attr_t { field_mask: UCP_ATTR_FIELD_MEMORY_TYPES, ..Default::default() };
        // SAFETY: the context is live, and the pointer outlives the call.
        let status = unsafe { (self.api.ucp_context_query)(self.handle, &mut found) };
        status == UCS_OK && found.memory_types >> UCS_MEMORY_TYPE_CUDA & 1 == 1
    }

    /// Each transport that it may use, with its device, as in `tcp/eth0`.
    pub fn resources(&self) -> Vec<String> {
        // SAFETY: the context is live, and the stream is open.
        let description =
            printed(|stream| unsafe { (self.api.ucp_context_print_info)(self.handle, stream) });
        let lines = description.lines().filter(|line| line.contains(" resource "));
        lines.filter_map(|line| line.split_whitespace().next_back()).map(String::from).collect()
    }

    /// Peers on the same host can map only memory that UCX allocated.
    pub fn allocate(self, bytes: usize) -> Result<Mapping, DataPlaneError> {
        let parameters = ucp_mem_map_params_t {
            field_mask: UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
            length: bytes,
            flags: UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_NONBLOCK,
            ..Default::default()
        };
        Mapping::new(self, &parameters, None)
    }

    /// Takes a GPU's memory as the KV cache.
    ///
    /// # Safety
    ///
    /// `start` must be the address of `bytes` bytes for as long as `owner` lives, of a kind of
    /// memory that this UCX can reach.
    pub unsafe fn register(
        self,
        start: NonNull<u8>,
        bytes: usize,
        owner: Hold,
    ) -> Result<Mapping, DataPlaneError> {
        let parameters = ucp_mem_map_params_t {
            field_mask: UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
            address: start.as_ptr().cast(),
            length: bytes,
            ..Default::default()
        };
        Mapping::new(self, &parameters, Some(owner))
    }
}

impl Drop for Ucx {
    fn drop(&mut self) {
        // SAFETY: workers borrow the context and the mapping owns it, so all have gone.
        unsafe { (self.api.ucp_cleanup)(self.handle) }
    }
}

impl Mapping {
    fn new(
        context: Ucx,
        parameters: &ucp_mem_map_params_t,
        owner: Option<Hold>,
    ) -> Result<Self, DataPlaneError> {
        let api = &context.api;
        let bytes = parameters.length;
        let mut found =
            ucp_mem_attr_t { field_mask: UCP_MEM_ATTR_FIELD_ADDRESS, ..Default::default() };
        let mut handle = null_mut();
        let mut packed = null_mut();
        let mut packed_bytes = 0;
        // SAFETY: each call is given live handles, and pointers that outlive it. The packed key
        // is `packed_bytes` long, and is copied before it is released.
        let key = unsafe {
            let mapped = (api.ucp_mem_map)(context.handle, parameters, &mut handle);
            check(api, "allocate the cache (see --cache-tokens and ulimit -l)", mapped)?;
            check(api, "find the cache", (api.ucp_mem_query)(handle, &mut found))?;
            let status =
                (api.ucp_rkey_pack)(context.handle, handle, &mut packed, &mut packed_bytes);
            check(api, "make a key to the cache", status)?;
            let key = copied(packed, packed_bytes);
            (api.ucp_rkey_buffer_release)(packed);
            key
        };
        let start = NonNull::new(found.address.cast()).ok_or(DataPlaneError::OutOfBounds)?;
        Ok(Self { context, handle, start, bytes, key, _owner: owner })
    }

    /// Valid for [`Self::bytes`] bytes for as long as the mapping lives.
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether the pages must stay where they are, even while they are unused.
    pub fn is_pinned(&self) -> bool {
        environment::may_use_rdma()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the handles are live, and every user of the memory holds the mapping.
        unsafe { (self.context.api.ucp_mem_unmap)(self.context.handle, self.handle) };
    }
}

pub(super) fn check(api: &Api, action: &'static str, status: Status) -> Result<(), DataPlaneError> {
    if status == UCS_OK {
        return Ok(());
    }
    // SAFETY: UCX returns a static C string for any status.
    let status = unsafe { CStr::from_ptr((api.ucs_status_string)(status)) };
    Err(DataPlaneError::Failed { action, status: status.to_string_lossy().into() })
}

/// # Safety
/// Unless `bytes` is 0, `start` must point to that many readable bytes.
pub(super) unsafe fn copied(start: *const c_void, bytes: usize) -> Vec<u8> {
    match bytes {
        0 => Vec::new(),
        // SAFETY: the caller vouches for the range.
        _ => unsafe { std::slice::from_raw_parts(start.cast(), bytes) }.to_vec(),
    }
}

/// What `print` writes to the C stream that it is given.
pub(super) fn printed(print: impl FnOnce(*mut libc::FILE)) -> String {
    let mut start = null_mut();
    let mut bytes = 0;
    // SAFETY: the stream is checked, and its buffer is read after it has been closed and before it
    // is freed.
    unsafe {
        let stream = libc::open_memstream(&mut start, &mut bytes);
        if stream.is_null() {
            return String::new();
        }
        print(stream);
        libc::fclose(stream);
        let text = copied(start.cast(), bytes);
        libc::free(start.cast());
        String::from_utf8_lossy(&text).into()
    }
}
