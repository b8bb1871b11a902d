//! The paged cache, and the prefixes that it keeps.
//!
//! A page's type says who may touch it:
//!
//! ```text
//! PrefixMatch ──load──> Reserved ─────────────────────────> BlockTable ──> Sealed
//!                          └──> Exposed ──check──> Verified ───┘
//!                                  └──> Quarantined
//! ```
//!
//! Only a [`BlockTable`] lets a step use pages. Dropping any of these returns its pages, except for
//! [`Exposed`] and [`Quarantined`], which a peer may still be writing. Sealed pages and snapshots
//! stay under their names until they are evicted, and a later [`PrefixMatch`] finds them.

mod allocate;
mod allocator;
mod block_table;
mod comparison;
mod directory;
mod disk;
mod incoming;
#[cfg(any(test, fuzzing))]
pub mod invariants;
mod item;
mod kv_cache;
mod layout;
mod pending;
mod prefix_match;
mod reuse;
mod sealed;
mod tier;
mod writer;

pub use allocate::{AllocationRequest, Lookup, Purpose, Reserved, Wait};
pub use block_table::{BlockTable, Scheduled};
pub use comparison::Dispute;
pub use directory::{Change, Name};
pub use disk::Disk;
pub use incoming::{Checked, Exposed, Quarantined, Verified};
pub use kv_cache::{Blocks, KvCache, Usage};
pub(crate) use layout::{CacheSpec, PoolSpec, StateSpec};
pub use layout::{Extent, Layout};
pub use prefix_match::{Damage, PrefixMatch};
pub use reuse::{Miss, Reuse};
pub use sealed::Sealed;
pub use tier::{Host, Store, Tiers};
pub use writer::{Copier, Writer};
