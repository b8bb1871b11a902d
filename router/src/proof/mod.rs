//! What lets an operator prove a reply: its line in the request log, its capture, its spot check.
//!
//! ```text
//!  serving threads          the recorder's thread           tasks
//!  Trail --(last drop)-->   hashes, capture, line   --->   spot check ---> inquiry
//!                                  ^-------------- CheckRecord ------------'
//! ```

mod allowance;
mod recorder;
mod spot_check;
mod summary;
mod trail;
mod usage;

pub use recorder::Recorder;
pub use spot_check::SpotChecks;
pub use summary::EndedChoice;
pub use trail::{Trail, WeakTrail};
