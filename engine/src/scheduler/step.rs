//! What the scheduler keeps of a step, from its plan until its output.

use super::{RequestId, reply::Draft};
use crate::cache::Scheduled;

/// A step whose output has not come.
pub enum InFlight {
    /// The model's drafter guesses for each of these.
    Draft(Vec<RequestId>),
    Main {
        sequences: Vec<Sequence>,
        /// Its size, if all its rows have logits.
        decode_rows: Option<usize>,
    },
}

/// One request's rows of a step.
pub struct Sequence {
    pub id: RequestId,
    pub scheduled: Scheduled,
    pub draft: Draft,
    pub draws: usize,
    /// Its tokens, apart from the draft.
    pub share: usize,
    /// If the step ends a prompt for a peer, where the CRCs of its last parts begin.
    pub freeze_checksums: Option<usize>,
}
