//! The part of UCX's `ucp` interface that Baton uses, loaded when the program runs.
//!
//! Names and values are those of `ucp/api/ucp.h` in UCX 1.13, which later versions keep.
#![allow(unsafe_code, non_camel_case_types)]

mod types;

use std::ffi::{c_char, c_int, c_uint, c_void};

use libloading::Library;
pub use types::*;

pub const LIBRARY: &str = "libucp.so.0";
pub const API_VERSION: (c_uint, c_uint) = (1, 13);

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Api {
            /// Loads the library for good: UCX starts threads that outlive every handle.
            pub fn load() -> Result<Self, libloading::Error> {
                // SAFETY: UCX's initialisers only read its settings and set up its own state.
                let library = Box::leak(Box::new(unsafe { Library::new(LIBRARY) }?));
                // SAFETY: each type is its C declaration, and the library is never unloaded.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    fn ucs_status_string(Status) -> *const c_char;
    fn ucp_get_version(*mut c_uint, *mut c_uint, *mut c_uint);
    fn ucp_init_version(c_uint, c_uint, *const ucp_params_t, Handle, *mut Handle) -> Status;
    fn ucp_context_query(Handle, *mut ucp_context_attr_t) -> Status;
    fn ucp_context_print_info(Handle, *mut libc::FILE);
    fn ucp_cleanup(Handle);

    fn ucp_mem_map(Handle, *const ucp_mem_map_params_t, *mut Handle) -> Status;
    fn ucp_mem_query(Handle, *mut ucp_mem_attr_t) -> Status;
    fn ucp_mem_unmap(Handle, Handle) -> Status;
    fn ucp_rkey_pack(Handle, Handle, *mut *mut c_void, *mut usize) -> Status;
    fn ucp_rkey_buffer_release(*mut c_void);
    fn ucp_rkey_ptr(Handle, u64, *mut *mut c_void) -> Status;
    fn ucp_rkey_destroy(Handle);

    fn ucp_worker_create(Handle, *const ucp_worker_params_t, *mut Handle) -> Status;
    fn ucp_worker_destroy(Handle);
    fn ucp_worker_get_address(Handle, *mut *mut c_void, *mut usize) -> Status;
    fn ucp_worker_release_address(Handle, *mut c_void);
    fn ucp_worker_get_efd(Handle, *mut c_int) -> Status;
    fn ucp_worker_arm(Handle) -> Status;
    fn ucp_worker_progress(Handle) -> c_uint;
    fn ucp_worker_set_am_recv_handler(Handle, *const ucp_am_handler_param_t) -> Status;

    fn ucp_ep_create(Handle, *const ucp_ep_params_t, *mut Handle) -> Status;
    fn ucp_ep_print_info(Handle, *mut libc::FILE);
    fn ucp_ep_rkey_unpack(Handle, *const c_void, *mut Handle) -> Status;
    fn ucp_ep_flush_nbx(Handle, *const ucp_request_param_t) -> StatusPointer;
    fn ucp_ep_close_nbx(Handle, *const ucp_request_param_t) -> StatusPointer;
    fn ucp_put_nbx(
        Handle, *const c_void, usize, u64, Handle, *const ucp_request_param_t
    ) -> StatusPointer;
    fn ucp_am_send_nbx(
        Handle, c_uint, *const c_void, usize, *const c_void, usize, *const ucp_request_param_t
    ) -> StatusPointer;

    fn ucp_request_check_status(Handle) -> Status;
    fn ucp_request_free(Handle);
}
