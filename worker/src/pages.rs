//! The engine's pages as a room's sender and receiver see them.

use std::sync::Arc;

use baton_engine::{Checked, Chunk, Exposed, Extent, Quarantined, Reserved, Sealed, Verified};
use baton_proto::{Message, RoomNote};
use baton_transfer::room::{Part, ReceiveBuffer, SealedChunk};

use crate::{blocking, wire};

pub struct Incoming(pub Reserved);

impl ReceiveBuffer for Incoming {
    type Exposed = Exposed;
    type Verified = Verified;
    type Quarantined = Quarantined;

    fn parts(&self) -> Vec<Part> {
        let start = self.0.data_plane_start();
        self.0.extents().into_iter().map(|extent| part_of(extent, start)).collect()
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

/// Turns a computed chunk into the parts that a room sends. It may wait long for a GPU or a disk.
pub fn sealed_chunk_of(Chunk { sealed, reuse, dispute, .. }: Chunk) -> SealedChunk {
    let disputed_page = dispute.as_ref().map(|dispute| dispute.page as u32);
    if let Some(dispute) = dispute {
        tracing::error!(page = dispute.page, "decode has a page with another CRC");
        dispute.forget();
    }
    let note = RoomNote { reuse: Some(wire::reuse(reuse)), disputed_page }.encode_to_vec();
    Sealed::export(&sealed);
    let start = sealed.first().map_or(0, Sealed::data_plane_start);
    let parts = sealed.iter().flat_map(Sealed::parts);
    let parts = parts.map(|(extent, checksum)| (part_of(extent, start), checksum)).collect();
    SealedChunk { parts, hold: Arc::new(sealed), reused_tokens: reuse.tokens() as u64, note }
}

/// The extent's cache lies from `start` on in the data plane's memory.
fn part_of(Extent { pool, page, bytes }: Extent, start: usize) -> Part {
    Part { pool, page, bytes: start + bytes.start..start + bytes.end }
}
