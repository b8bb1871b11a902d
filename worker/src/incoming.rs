//! The engine's pages as a room's receiver sees them.

use baton_engine::{Checked, Exposed, Quarantined, Reserved, Verified};
use baton_transfer::room::{Part, ReceiveBuffer};
use tokio::runtime::{Handle, RuntimeFlavor};

pub struct Incoming(pub Reserved);

impl ReceiveBuffer for Incoming {
    type Exposed = Exposed;
    type Verified = Verified;
    type Quarantined = Quarantined;

    fn parts(&self) -> Vec<Part> {
        let start = self.0.data_plane_start();
        self.0.extents().into_iter().map(|extent| crate::part_of(extent, start)).collect()
    }

    fn expose(self) -> Exposed {
        self.0.expose()
    }

    fn check(pages: Exposed, expected: &[u32]) -> (Vec<u32>, Result<Verified, Exposed>) {
        let Checked { checksums, pages } = blocking(|| pages.check(expected));
        (checksums, pages)
    }

    fn quarantine(pages: Exposed) -> Quarantined {
        pages.quarantine()
    }

    fn release(pages: Quarantined) {
        pages.release();
    }
}

/// A large room takes a while to read, and other replies must keep flowing meanwhile.
pub fn blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::MultiThread => tokio::task::block_in_place(work),
        _ => work(),
    }
}
