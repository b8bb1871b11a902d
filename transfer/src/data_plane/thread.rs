//! The thread that owns the UCX objects. It sleeps whenever none of them has work.

use std::{collections::HashMap, os::fd::OwnedFd, rc::Rc, sync::Arc};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::{mpsc, mpsc::error::TryRecvError, oneshot};

use super::{DataPlaneError, Mapping, endpoint::Endpoint, receive::Inboxes, worker::Worker};
use crate::room::{Hold, Put, RmaTarget, RoomId, Transport};

/// A peer that frees space in a shared queue sends no event, so a waiting sender has to look.
const BUSY_NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

pub type Reply<T> = oneshot::Sender<Result<T, DataPlaneError>>;

/// Names one endpoint, and never another: a room cannot outlive its connection.
pub type EndpointId = u64;

pub enum Command {
    OpenTarget(Arc<Inboxes>, Reply<RmaTarget>),
    CloseTarget(u64, Reply<()>),
    Connect(RmaTarget, Reply<(EndpointId, Transport)>),
    Put(EndpointId, Vec<Put>, Hold),
    Notify(EndpointId, RoomId, Vec<u8>),
    Flush(EndpointId, Reply<()>),
    Sever(EndpointId, Reply<()>),
}

struct Objects<'a> {
    mapping: &'a Mapping,
    rma_targets: HashMap<u64, Worker<'a>>,
    /// Created at the first connection, since a receiver needs none.
    connector: Option<Rc<Worker<'a>>>,
    endpoints: HashMap<EndpointId, (Endpoint<'a>, Transport)>,
    last_id: EndpointId,
}

pub fn run(mapping: &Mapping, mut commands: mpsc::Receiver<Command>, waker: &OwnedFd) {
    let (rma_targets, endpoints) = Default::default();
    let mut objects = Objects { mapping, rma_targets, connector: None, endpoints, last_id: 0 };
    loop {
        let obeyed = match commands.try_recv() {
            Ok(command) => {
                objects.obey(command);
                true
            }
            Err(TryRecvError::Empty) => false,
            Err(TryRecvError::Disconnected) => return,
        };
        if !objects.progress() && !obeyed {
            objects.sleep(waker);
        }
    }
}

impl<'a> Objects<'a> {
    /// A command for an endpoint that has gone is dropped, which its sender reads as `Closed`.
    fn obey(&mut self, command: Command) -> Option<()> {
        match command {
            Command::OpenTarget(inboxes, reply) => {
                let opened = reply.send(self.open_rma_target(inboxes));
                self.rma_targets.remove(&opened.err()?.ok()?.id);
            }
            Command::CloseTarget(id, reply) => {
                self.rma_targets.remove(&id);
                reply.send(Ok(())).ok()?;
            }
            Command::Connect(rma_target, reply) => reply.send(self.connect(rma_target)).ok()?,
            Command::Put(id, puts, hold) => self.endpoint(id)?.put(puts, &hold),
            Command::Notify(id, room, frame) => self.endpoint(id)?.notify(room, frame),
            Command::Flush(id, reply) => self.endpoint(id)?.flush(reply),
            Command::Sever(id, reply) => self.endpoint(id)?.close(Some(reply)),
        }
        Some(())
    }

    fn open_rma_target(&mut self, inboxes: Arc<Inboxes>) -> Result<RmaTarget, DataPlaneError> {
        let worker = Worker::new(&self.mapping.context, inboxes)?;
        let rma_target = RmaTarget {
            id: rand::random(),
            address: worker.address()?,
            key: self.mapping.key.clone(),
            memory_start: self.mapping.start().addr().get() as u64,
            memory_bytes: self.mapping.bytes() as u64,
        };
        self.rma_targets.insert(rma_target.id, worker);
        Ok(rma_target)
    }

    fn connect(
        &mut self,
        rma_target: RmaTarget,
    ) -> Result<(EndpointId, Transport), DataPlaneError> {
        let fits = |endpoint: &Endpoint| endpoint.is_working() && endpoint.rma_target == rma_target;
        if let Some((&id, (_, transport))) = self.endpoints.iter().find(|(_, (end, _))| fits(end)) {
            return Ok((id, transport.clone()));
        }
        let connector = match self.connector.take() {
            Some(connector) => connector,
            None => Rc::new(Worker::new(&self.mapping.context, Arc::default())?),
        };
        self.connector = Some(connector.clone());
        let endpoint = Endpoint::connect(connector, self.mapping, rma_target)?;
        let transport = endpoint.transport()?;
        self.last_id += 1;
        self.endpoints.insert(self.last_id, (endpoint, transport.clone()));
        Ok((self.last_id, transport))
    }

    fn endpoint(&mut self, id: EndpointId) -> Option<&mut Endpoint<'a>> {
        self.endpoints.get_mut(&id).map(|(endpoint, _)| endpoint)
    }

    fn workers(&self) -> impl Iterator<Item = &Worker<'a>> {
        self.rma_targets.values().chain(self.connector.as_deref())
    }

    /// Returns whether there was anything to do.
    fn progress(&mut self) -> bool {
        let active = self.workers().filter(|worker| worker.progress()).count();
        self.endpoints.retain(|_, (endpoint, _)| {
            endpoint.retire();
            endpoint.is_working() || endpoint.is_busy()
        });
        active > 0
    }

    fn sleep(&self, waker: &OwnedFd) {
        let armed = self.workers().map(|w| Some(PollFd::from_borrowed_fd(w.arm()?, PollFlags::IN)));
        let Some(mut events) = armed.collect::<Option<Vec<_>>>() else { return };
        events.push(PollFd::new(waker, PollFlags::IN));
        let busy = self.endpoints.values().any(|(endpoint, _)| endpoint.is_busy());
        // An interrupted wait and a silent waker both only mean another turn of the loop.
        let _ = poll(&mut events, busy.then_some(&BUSY_NAP));
        let _ = rustix::io::read(waker, &mut [0; 8]);
    }
}
