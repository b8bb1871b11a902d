//! The receiver's handle on a door.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{Commands, Link, LinkError, thread::Command};
use crate::{
    Identity,
    room::{Door, Inlet, RoomId},
};

/// A room expects one frame at a time.
const FRAMES_PER_ROOM: usize = 4;
const EXIT_POLL: Duration = Duration::from_millis(50);

/// Where the frames of a door's rooms go; `None` once the door has closed.
pub struct Inboxes(Mutex<Option<HashMap<RoomId, mpsc::Sender<Vec<u8>>>>>);

#[derive(Clone)]
pub struct Doorway {
    door: Door,
    inboxes: Arc<Inboxes>,
}

pub struct UcxInlet {
    commands: Commands,
    doorway: Doorway,
    room: RoomId,
    frames: mpsc::Receiver<Vec<u8>>,
}

impl Link {
    /// Opens `room` at the door of the sender with this name, and that door too if it is shut.
    pub async fn inlet(&self, sender: &str, room: RoomId) -> Result<UcxInlet, LinkError> {
        let mut doors = self.doors.lock().await;
        doors.retain(|_, doorway| doorway.inboxes.0.lock().is_some());
        let doorway = match doors.get(sender) {
            Some(doorway) => doorway.clone(),
            None => {
                let inboxes = Arc::<Inboxes>::default();
                let door = self.commands.ask(|reply| Command::OpenDoor(inboxes.clone(), reply));
                let doorway = Doorway { door: door.await?, inboxes };
                doors.entry(sender.into()).or_insert(doorway).clone()
            }
        };
        let (inbox, frames) = mpsc::channel(FRAMES_PER_ROOM);
        doorway.inboxes.0.lock().as_mut().ok_or(LinkError::Closed)?.insert(room, inbox);
        Ok(UcxInlet { commands: self.commands.clone(), doorway, room, frames })
    }

    /// Closes the door of the sender with this name unless a room uses it, and says whether it is
    /// now shut.
    pub async fn close_door_if_idle(&self, sender: &str) -> bool {
        let mut doors = self.doors.lock().await;
        let Some(doorway) = doors.get(sender) else { return true };
        if doorway.inboxes.0.lock().as_ref().is_some_and(|rooms| !rooms.is_empty()) {
            return false;
        }
        let _ = self.commands.ask(|reply| Command::CloseDoor(doorway.door.id, reply)).await;
        doors.remove(sender);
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

impl Inlet for UcxInlet {
    fn door(&self) -> Door {
        self.doorway.door.clone()
    }

    async fn frame(&mut self) -> Option<Vec<u8>> {
        self.frames.recv().await
    }

    async fn close(&self) {
        // This fails only if the thread has gone, and it destroys its doors as it goes.
        let _ = self.commands.ask(|reply| Command::CloseDoor(self.doorway.door.id, reply)).await;
    }

    async fn exit_of(&self, sender: &Identity) {
        while !sender.has_exited() {
            tokio::time::sleep(EXIT_POLL).await;
        }
    }
}

impl Drop for UcxInlet {
    fn drop(&mut self) {
        if let Some(inboxes) = self.doorway.inboxes.0.lock().as_mut() {
            inboxes.remove(&self.room);
        }
    }
}
