//! The paged cache.
//!
//! A page's type says who may touch it:
//!
//! ```text
//! Reserved ──────────────────────────────> Context ──> Sealed
//!    └──> Exposed ──check──> Verified ────────┘
//!            └──> Quarantined
//! ```
//!
//! Only a [`Context`] gives a page table. Dropping any of these returns its pages, except for
//! [`Exposed`] and [`Quarantined`], which a peer may still be writing.

mod context;
mod incoming;
mod layout;
mod pool;

pub use context::{Context, Sealed};
pub use incoming::{Checked, Exposed, Quarantined, Verified};
pub(crate) use layout::{CacheSpec, PoolSpec, StateSpec};
pub use layout::{Extent, Layout};
pub use pool::{PagePool, Reserved, Usage};
