//! The record that each side keeps of each room, and the comparison of the two.

#[cfg(any(test, fuzzing))]
pub mod invariants;
mod log;
mod record;
mod verify;

pub use log::AuditLog;
pub use record::{
    CacheDamage, Checksum, Contents, DamageRecord, Outcome, Peer, PoolContents, Record, Repair,
    Side,
};
pub use verify::{AuditError, Finding, Rooms, Summary};

/// Where records go. A failure to keep one must not stop its room.
pub trait Journal: Send + Sync {
    fn write(&self, record: &Record);
}
