//! The sender's handle on an endpoint.

use super::{
    Commands, DataPlane, DataPlaneError,
    thread::{Command, EndpointId},
};
use crate::room::{Connector, Hold, Put, RmaTarget, RoomId, SendHandle, Transport};

pub struct UcxSendHandle {
    commands: Commands,
    id: EndpointId,
    transport: Transport,
}

impl Connector for DataPlane {
    type SendHandle = UcxSendHandle;

    async fn connect(&self, rma_target: &RmaTarget) -> Result<UcxSendHandle, DataPlaneError> {
        let connected = self.commands.ask(|reply| Command::Connect(rma_target.clone(), reply));
        let (id, transport) = connected.await?;
        Ok(UcxSendHandle { commands: self.commands.clone(), id, transport })
    }
}

impl SendHandle for UcxSendHandle {
    fn transport(&self) -> Transport {
        self.transport.clone()
    }

    async fn put(&self, puts: Vec<Put>, hold: Hold) {
        self.commands.tell(Command::Put(self.id, puts, hold)).await;
    }

    async fn flush(&self) -> Result<(), DataPlaneError> {
        self.commands.ask(|reply| Command::Flush(self.id, reply)).await
    }

    async fn notify(&self, room: RoomId, frame: Vec<u8>) {
        self.commands.tell(Command::Notify(self.id, room, frame)).await;
    }

    async fn sever(&self) {
        // Every answer says that the endpoint is closed.
        let _ = self.commands.ask(|reply| Command::Sever(self.id, reply)).await;
    }
}
