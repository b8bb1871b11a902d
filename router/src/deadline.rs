//! Tells work on a blocking thread when to give up.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use crate::error::ApiError;

/// How long a request may take to be parsed, rendered and tokenized, with its wait for a thread.
pub const PREPARATION: Duration = Duration::from_secs(60);

pub struct Deadline {
    until: Instant,
    client: Weak<()>,
}

impl Deadline {
    /// The work is given up at once when the second part is dropped, as it is at a hang-up.
    pub fn start() -> (Self, Arc<()>) {
        let client = Arc::new(());
        (Self { until: Instant::now() + PREPARATION, client: Arc::downgrade(&client) }, client)
    }

    pub fn check(&self) -> Result<(), ApiError> {
        let is_wanted = self.client.strong_count() > 0 && Instant::now() < self.until;
        if is_wanted { Ok(()) } else { Err(Self::missed()) }
    }

    pub fn missed() -> ApiError {
        ApiError::Overloaded(format!("the request was not prepared in {} s", PREPARATION.as_secs()))
    }
}
