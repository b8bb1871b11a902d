//! Moves numbered byte ranges from one process's pool to another's, and proves that they arrived.
//!
//! A *room* is one such handover. [`room`] is its protocol, written against traits so that a
//! simulation can run it; [`Link`] implements those traits on UCX; [`audit`] keeps the record.

pub mod audit;
mod identity;
mod link;
pub mod room;

pub use identity::Identity;
pub use link::{Environment, Link, LinkError, Mapping, Reach, Ucx, UcxInlet};
