//! Moves numbered byte ranges from one worker's KV cache to another's, and proves that they
//! arrived.
//!
//! A *room* is one such transfer. [`room`] is its protocol, written against traits so that a
//! simulation can run it; [`DataPlane`] implements those traits on UCX; [`audit`] keeps the record.

pub mod audit;
mod data_plane;
mod identity;
pub mod room;

pub use data_plane::{
    DataPlane, DataPlaneError, Environment, Mapping, NetworkScope, Ucx, UcxReceiveHandle,
};
pub use identity::Identity;
