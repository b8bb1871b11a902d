//! Whether a worker takes new work, and how much it still has.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;
use tonic::Status;

const IDLE_POLL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Drain {
    is_on: watch::Sender<bool>,
    calls: Arc<()>,
}

/// Held for as long as a reply or a room lasts.
pub type Call = Arc<()>;

impl Drain {
    pub fn admit(&self) -> Result<Call, Status> {
        let call = self.calls.clone();
        if self.is_on() { Err(Status::unavailable(baton_proto::DRAINING)) } else { Ok(call) }
    }

    pub(crate) fn is_on(&self) -> bool {
        *self.is_on.borrow()
    }

    pub(crate) fn set(&self, on: bool) {
        if self.is_on.send_replace(on) != on {
            tracing::info!("the worker {}", if on { "is draining" } else { "takes work again" });
        }
    }

    pub(crate) fn change(&self) -> impl Future<Output = ()> + use<> {
        let mut is_on = self.is_on.subscribe();
        async move { drop(is_on.changed().await) }
    }

    pub(crate) async fn idle(&self) {
        while Arc::strong_count(&self.calls) > 1 {
            tokio::time::sleep(IDLE_POLL).await;
        }
    }
}
