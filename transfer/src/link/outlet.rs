//! The sender's handle on an endpoint.

use super::{
    Commands, Link, LinkError,
    thread::{Command, Route},
};
use crate::room::{Dialer, Door, Hold, Outlet, Put, RoomId, Transport};

pub struct UcxOutlet {
    commands: Commands,
    route: Route,
    transport: Transport,
}

impl Dialer for Link {
    type Outlet = UcxOutlet;

    async fn dial(&self, door: &Door) -> Result<UcxOutlet, LinkError> {
        let dialled = self.commands.ask(|reply| Command::Dial(door.clone(), reply));
        let (route, transport) = dialled.await?;
        self.note_transport(transport.clone());
        Ok(UcxOutlet { commands: self.commands.clone(), route, transport })
    }
}

impl Outlet for UcxOutlet {
    fn transport(&self) -> Transport {
        self.transport.clone()
    }

    async fn put(&self, puts: Vec<Put>, hold: Hold) {
        self.commands.tell(Command::Put(self.route, puts, hold)).await;
    }

    async fn flush(&self) -> Result<(), LinkError> {
        self.commands.ask(|reply| Command::Flush(self.route, reply)).await
    }

    async fn notify(&self, room: RoomId, frame: Vec<u8>) {
        self.commands.tell(Command::Notify(self.route, room, frame)).await;
    }

    async fn sever(&self) {
        // Every answer says that the endpoint is closed.
        let _ = self.commands.ask(|reply| Command::Sever(self.route, reply)).await;
    }
}
