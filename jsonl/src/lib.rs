//! Folders of JSON Lines files, which several processes may share, and which rotate within a size.

mod read;
mod rotating;

pub use read::{files_in, lines, version_of};
pub use rotating::{RotatingLog, Rotation, line_of};
