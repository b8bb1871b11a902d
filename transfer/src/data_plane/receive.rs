//! The receiver's handle on an RMA target.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{Commands, DataPlane, DataPlaneError, thread::Command};
use crate::{
    Identity,
    room::{ReceiveHandle, RmaTarget, RoomId},
};

/// A room expects one frame at a time.
const FRAMES_PER_ROOM: usize = 4;
const EXIT_POLL: Duration = Duration::from_millis(50);

/// Where the frames of an RMA target's rooms go; `None` once the RMA target has closed.
pub struct Inboxes(Mutex<Option<HashMap<RoomId, mpsc::Sender<Vec<u8>>>>>);

#[derive(Clone)]
pub struct OpenTarget {
    rma_target: RmaTarget,
    inboxes: Arc<Inboxes>,
}

pub struct UcxReceiveHandle {
    commands: Commands,
    open_target: OpenTarget,
    room: RoomId,
    frames: mpsc::Receiver<Vec<u8>>,
}

impl DataPlane {
    /// Opens `room` at the RMA target of the sender with this name, and that RMA target too if it
    /// is closed.
    pub async fn receive_handle(
        &self,
        sender: &str,
        room: RoomId,
    ) -> Result<UcxReceiveHandle, DataPlaneError> {
        let mut rma_targets = self.rma_targets.lock().await;
        rma_targets.retain(|_, open_target| open_target.inboxes.0.lock().is_some());
        let open_target = match rma_targets.get(sender) {
            Some(open_target) => open_target.clone(),
            None => {
                let inboxes = Arc::<Inboxes>::default();
                let rma_target =
                    self.commands.ask(|reply| Command::OpenTarget(inboxes.clone(), reply));
                let open_target = OpenTarget { rma_target: rma_target.await?, inboxes };
                rma_targets.entry(sender.into()).or_insert(open_target).clone()
            }
        };
        let (inbox, frames) = mpsc::channel(FRAMES_PER_ROOM);
        open_target.inboxes.0.lock().as_mut().ok_or(DataPlaneError::Closed)?.insert(room, inbox);
        Ok(UcxReceiveHandle { commands: self.commands.clone(), open_target, room, frames })
    }

    /// Closes the RMA target of the sender with this name unless a room uses it, and says whether
    /// it is now closed.
    pub async fn close_rma_target_if_idle(&self, sender: &str) -> bool {
        let mut rma_targets = self.rma_targets.lock().await;
        let Some(open_target) = rma_targets.get(sender) else { return true };
        if open_target.inboxes.0.lock().as_ref().is_some_and(|rooms| !rooms.is_empty()) {
            return false;
        }
        let _ =
            self.commands.ask(|reply| Command::CloseTarget(open_target.rma_target.id, reply)).await;
        rma_targets.remove(sender);
        true
    }
}

impl Default for Inboxes {
    fn default() -> Self {
        Self(Mutex::new(Some(HashMap::new())))
    }
}

impl Inboxes {
    /// A frame for a room that has ended, or that gets too many, is dropped.
    pub fn deliver(&self, room: RoomId, frame: Vec<u8>) {
        if let Some(inbox) = self.0.lock().as_ref().and_then(|inboxes| inboxes.get(&room)) {
            let _ = inbox.try_send(frame);
        }
    }

    pub fn close(&self) {
        self.0.lock().take();
    }
}

impl ReceiveHandle for UcxReceiveHandle {
    fn rma_target(&self) -> RmaTarget {
        self.open_target.rma_target.clone()
    }

    async fn frame(&mut self) -> Option<Vec<u8>> {
        self.frames.recv().await
    }

    async fn close(&self) {
        // This fails only if the thread has gone, and it destroys its RMA targets as it goes.
        let _ = self
            .commands
            .ask(|reply| Command::CloseTarget(self.open_target.rma_target.id, reply))
            .await;
    }

    async fn exit_of(&self, sender: &Identity) {
        while !sender.has_exited() {
            tokio::time::sleep(EXIT_POLL).await;
        }
    }
}

impl Drop for UcxReceiveHandle {
    fn drop(&mut self) {
        if let Some(inboxes) = self.open_target.inboxes.0.lock().as_mut() {
            inboxes.remove(&self.room);
        }
    }
}
