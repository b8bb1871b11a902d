//! The thread that owns the UCX objects. It sleeps whenever none of them has work.

use std::{collections::HashMap, os::fd::OwnedFd, rc::Rc, sync::Arc};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::{mpsc, mpsc::error::TryRecvError, oneshot};

use super::{LinkError, Mapping, endpoint::Endpoint, inlet::Inboxes, worker::Worker};
use crate::room::{Door, Hold, Put, RoomId, Transport};

/// A peer that makes room in a shared queue sends no event, so a waiting sender has to look.
const BUSY_NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

pub type Reply<T> = oneshot::Sender<Result<T, LinkError>>;

/// Names one endpoint, and never another: a room cannot outlive its connection.
pub type Route = u64;

pub enum Command {
    OpenDoor(Arc<Inboxes>, Reply<Door>),
    CloseDoor(u64, Reply<()>),
    Dial(Door, Reply<(Route, Transport)>),
    Put(Route, Vec<Put>, Hold),
    Notify(Route, RoomId, Vec<u8>),
    Flush(Route, Reply<()>),
    Sever(Route, Reply<()>),
}

struct Objects<'a> {
    mapping: &'a Mapping,
    doors: HashMap<u64, Worker<'a>>,
    /// Created at the first dial, since a receiver needs none.
    dialer: Option<Rc<Worker<'a>>>,
    routes: HashMap<Route, (Endpoint<'a>, Transport)>,
    last_route: Route,
}

pub fn run(mapping: &Mapping, mut commands: mpsc::Receiver<Command>, bell: &OwnedFd) {
    let (doors, routes) = Default::default();
    let mut objects = Objects { mapping, doors, dialer: None, routes, last_route: 0 };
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
            objects.sleep(bell);
        }
    }
}

impl<'a> Objects<'a> {
    /// A command for a route that has gone is dropped, which its sender reads as `Closed`.
    fn obey(&mut self, command: Command) -> Option<()> {
        match command {
            Command::OpenDoor(inboxes, reply) => {
                let opened = reply.send(self.open_door(inboxes));
                self.doors.remove(&opened.err()?.ok()?.id);
            }
            Command::CloseDoor(id, reply) => {
                self.doors.remove(&id);
                reply.send(Ok(())).ok()?;
            }
            Command::Dial(door, reply) => reply.send(self.dial(door)).ok()?,
            Command::Put(route, puts, hold) => self.endpoint(route)?.put(puts, &hold),
            Command::Notify(route, room, frame) => self.endpoint(route)?.notify(room, frame),
            Command::Flush(route, reply) => self.endpoint(route)?.flush(reply),
            Command::Sever(route, reply) => self.endpoint(route)?.close(Some(reply)),
        }
        Some(())
    }

    fn open_door(&mut self, inboxes: Arc<Inboxes>) -> Result<Door, LinkError> {
        let worker = Worker::new(&self.mapping.context, inboxes)?;
        let door = Door {
            id: rand::random(),
            address: worker.address()?,
            key: self.mapping.key.clone(),
            pool_start: self.mapping.start().addr().get() as u64,
            pool_bytes: self.mapping.bytes() as u64,
        };
        self.doors.insert(door.id, worker);
        Ok(door)
    }

    fn dial(&mut self, door: Door) -> Result<(Route, Transport), LinkError> {
        let fits = |endpoint: &Endpoint| endpoint.is_working() && endpoint.door == door;
        if let Some((&route, (_, transport))) = self.routes.iter().find(|(_, (end, _))| fits(end)) {
            return Ok((route, transport.clone()));
        }
        let dialer = match self.dialer.take() {
            Some(dialer) => dialer,
            None => Rc::new(Worker::new(&self.mapping.context, Arc::default())?),
        };
        self.dialer = Some(dialer.clone());
        let endpoint = Endpoint::connect(dialer, self.mapping, door)?;
        let transport = endpoint.transport()?;
        self.last_route += 1;
        self.routes.insert(self.last_route, (endpoint, transport.clone()));
        Ok((self.last_route, transport))
    }

    fn endpoint(&mut self, route: Route) -> Option<&mut Endpoint<'a>> {
        self.routes.get_mut(&route).map(|(endpoint, _)| endpoint)
    }

    fn workers(&self) -> impl Iterator<Item = &Worker<'a>> {
        self.doors.values().chain(self.dialer.as_deref())
    }

    /// Returns whether there was anything to do.
    fn progress(&mut self) -> bool {
        let active = self.workers().filter(|worker| worker.progress()).count();
        self.routes.retain(|_, (endpoint, _)| {
            endpoint.retire();
            endpoint.is_working() || endpoint.is_busy()
        });
        active > 0
    }

    fn sleep(&self, bell: &OwnedFd) {
        let armed = self.workers().map(|w| Some(PollFd::from_borrowed_fd(w.arm()?, PollFlags::IN)));
        let Some(mut events) = armed.collect::<Option<Vec<_>>>() else { return };
        events.push(PollFd::new(bell, PollFlags::IN));
        let busy = self.routes.values().any(|(endpoint, _)| endpoint.is_busy());
        // An interrupted wait and a silent bell both only mean another turn of the loop.
        let _ = poll(&mut events, busy.then_some(&BUSY_NAP));
        let _ = rustix::io::read(bell, &mut [0; 8]);
    }
}
