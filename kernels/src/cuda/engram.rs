//! Engram's operations on the rows that the host has looked up.

use std::sync::Arc;

use super::{
    Cuda,
    arguments::Address,
    gpu::Result,
    passes::{AddGated, Pass, Widen},
    rows::Rows,
    stream::{Buffer, Stream},
    workspace::Upload,
};
use crate::EngramOps;

pub struct HostRows {
    upload: Upload,
    /// It never moves, since graphs read from it.
    start: Address,
}

impl HostRows {
    pub(super) fn new(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        if stream.is_surveying() {
            // A survey counts allocations, but not what a workspace will grow to.
            stream.allocate(bytes)?;
        }
        let mut upload = Upload::new(stream);
        Ok(Self { start: upload.reserve(bytes)?, upload })
    }
}

impl EngramOps for Cuda {
    fn feed(&mut self, bytes: &[u8], to: &mut HostRows) {
        if !bytes.is_empty() {
            let start = self.queue.note(to.upload.send(&[bytes]));
            assert!(start.is_none_or(|start| start == to.start));
        }
    }

    fn widen(&mut self, fed: &HostRows, out: &mut Rows) {
        let to = out.resize(self.step.rows);
        let widen = Widen { from: fed.start, to: to.place(), width: to.width as u32, unused: 0 };
        self.queue.pass(Pass::new(widen, [to.len, to.width / 8], &[to.written()]));
    }

    fn add_gated(&mut self, to: &mut Rows, found: &Rows, gains: [&Buffer; 2], eps: f32) {
        let add = AddGated {
            streams: self.streams(to, found.width - to.width),
            found: found.place(),
            gains: gains.map(|gains| gains.start),
            eps,
            unused: 0,
        };
        self.queue.pass(Pass::new(
            add,
            [to.len, 32 * add.streams.count as usize],
            &[found.read(), to.written()],
        ));
    }
}
