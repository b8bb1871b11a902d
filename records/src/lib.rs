//! What a router keeps of each request under its state folder, and how that is read back.
//!
//! | Folder | Holds | Has users' tokens |
//! | --- | --- | --- |
//! | `requests` | a [`RequestRecord`] for each request | no |
//! | `checks` | a [`CheckRecord`] for each spot check that found no mismatch | no |
//! | `audit` | one for each mismatch, among the workers' records of rooms | no |
//! | `captures` | a [`Capture`] of each reply, if the operator wants that | yes |

mod capture;
mod check;
pub mod id;
mod order;
mod read;
mod request;

pub use capture::{Capture, CaptureLog};
pub use check::{CheckKind, CheckOutcome, CheckRecord, Verdict};
pub use order::{DRY_RUN, Drawn, Interjection, Order, Replay, ReplayEvent, Rules, hash};
pub use read::ReadError;
pub use request::{CANCELLED, ChoiceRecord, Failure, Leg, RequestRecord, SamplingRecord};

/// The format version that every record of this crate carries.
pub const VERSION: u32 = 1;
