//! The paged cache, and the prefixes that it keeps.
//!
//! A page's type says who may touch it:
//!
//! ```text
//! Claim ──recall──> Reserved ─────────────────────────> Context ──> Sealed
//!                      └──> Exposed ──check──> Verified ───┘
//!                              └──> Quarantined
//! ```
//!
//! Only a [`Context`] gives a page table. Dropping any of these returns its pages, except for
//! [`Exposed`] and [`Quarantined`], which a peer may still be writing. Sealed pages and snapshots
//! stay under their names until their room is needed, and a later [`Claim`] finds them.

mod claim;
mod context;
mod directory;
mod disk;
mod incoming;
mod item;
mod layout;
mod pool;
mod promise;
mod recall;
mod sealed;
mod shelf;
mod tier;
mod writer;

pub use claim::{Need, Purpose, Reach, Reserved, Wait};
pub use context::Context;
pub use directory::{Change, Name};
pub use disk::Disk;
pub use incoming::{Checked, Exposed, Quarantined, Verified};
pub(crate) use layout::{CacheSpec, PoolSpec, StateSpec};
pub use layout::{Extent, Layout};
pub use pool::{PagePool, Usage};
pub use recall::{Claim, Damage};
pub use sealed::Sealed;
pub use tier::{Host, Store, Tiers};
pub use writer::{Copier, Writer};
