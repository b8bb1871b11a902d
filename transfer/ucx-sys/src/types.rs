//! Structs and constants, each listed for the test that compares it with the C headers.

use std::ffi::{c_int, c_uint, c_void};

pub type Handle = *mut c_void;
pub type Status = i8;
/// Null when an operation is done, a negative [`Status`] when it failed, or else a request.
pub type StatusPointer = *mut c_void;

pub type ErrorHandler = unsafe extern "C" fn(argument: *mut c_void, endpoint: Handle, Status);
pub type MessageHandler = unsafe extern "C" fn(
    argument: *mut c_void,
    header: *const c_void,
    header_length: usize,
    data: *mut c_void,
    length: usize,
    *const ucp_am_recv_param_t,
) -> Status;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[doc(hidden)]
        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            #[derive(Default)]
            pub struct $name {
                $(pub $field: $type,)*
                /// Zeroes in place of the fields that Baton leaves out or later versions add.
                pub rest: [u64; 32],
            }
        )*

        /// Each field's struct, name, offset and size.
        #[doc(hidden)]
        pub const FIELDS: &[(&str, &str, usize, usize)] = &[$($((
            stringify!($name),
            stringify!($field),
            std::mem::offset_of!($name, $field),
            size_of::<$type>(),
        ),)*)*];
    };
}

constants! {
    UCS_OK: Status = 0;
    UCS_INPROGRESS: Status = 1;
    UCS_ERR_BUSY: Status = -15;
    UCS_ERR_LAST: Status = -100;
    UCP_PARAM_FIELD_FEATURES: u64 = 1 << 0;
    UCP_FEATURE_RMA: u64 = 1 << 1;
    UCP_FEATURE_WAKEUP: u64 = 1 << 4;
    UCP_FEATURE_AM: u64 = 1 << 6;
    UCP_ATTR_FIELD_MEMORY_TYPES: u64 = 1 << 2;
    UCS_MEMORY_TYPE_CUDA: c_uint = 1;
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1 << 0;
    UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
    UCP_MEM_MAP_PARAM_FIELD_FLAGS: u64 = 1 << 2;
    UCP_MEM_MAP_NONBLOCK: c_uint = 1 << 0;
    UCP_MEM_MAP_ALLOCATE: c_uint = 1 << 1;
    UCP_MEM_ATTR_FIELD_ADDRESS: u64 = 1 << 0;
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1 << 0;
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
    UCP_ERR_HANDLING_MODE_PEER: c_int = 1;
    UCP_EP_CLOSE_FLAG_FORCE: u32 = 1 << 0;
    UCP_AM_HANDLER_PARAM_FIELD_ID: u64 = 1 << 0;
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS: u64 = 1 << 1;
    UCP_AM_HANDLER_PARAM_FIELD_CB: u64 = 1 << 2;
    UCP_AM_HANDLER_PARAM_FIELD_ARG: u64 = 1 << 3;
    UCP_AM_FLAG_WHOLE_MSG: u32 = 1 << 0;
    UCP_AM_SEND_FLAG_EAGER: u32 = 1 << 1;
    UCP_AM_RECV_ATTR_FLAG_RNDV: u64 = 1 << 17;
    UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
}

structs! {
    ucp_params_t { field_mask: u64, features: u64 }
    ucp_context_attr_t { field_mask: u64, request_size: usize, thread_mode: c_int, memory_types: u64 }
    ucp_worker_params_t { field_mask: u64 }
    ucp_mem_map_params_t { field_mask: u64, address: *mut c_void, length: usize, flags: c_uint }
    ucp_mem_attr_t { field_mask: u64, address: *mut c_void }
    ucp_ep_params_t {
        field_mask: u64,
        address: *const c_void,
        err_mode: c_int,
        err_handler: ucp_err_handler_t,
    }
    ucp_am_handler_param_t {
        field_mask: u64,
        id: c_uint,
        flags: u32,
        cb: Option<MessageHandler>,
        arg: *mut c_void,
    }
    ucp_am_recv_param_t { recv_attr: u64 }
    ucp_request_param_t { op_attr_mask: u32, flags: u32 }
}

#[repr(C)]
#[derive(Default)]
pub struct ucp_err_handler_t {
    pub cb: Option<ErrorHandler>,
    pub arg: *mut c_void,
}
