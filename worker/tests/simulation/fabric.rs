//! What lies between the workers: control streams, and a data plane that does all that UCX may, and
//! worse.
//!
//! Over a network a write may land after its sender has been severed or has died, until the RMA
//! target closes. Over shared memory an RMA target stops nothing, but a dead or severed sender
//! writes no more.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use baton_transfer::{
    DataPlaneError, Identity,
    room::{
        Connector, ControlStream, Hold, Put, ReceiveHandle, RmaTarget, RoomId, SendHandle,
        Transport,
    },
};
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc},
    time::sleep,
};

use crate::{memory::Memory, workers::Prefill, world::Defect};

/// Less than a page, so that pages arrive torn.
const PACKET_BYTES: usize = 48;

/// One RMA target of a decode worker, with the one connection that may be open through it.
pub struct Gate {
    pub memory: Arc<Memory>,
    /// By room. `None` once the RMA target has closed.
    inboxes: Mutex<Option<BTreeMap<u64, mpsc::Sender<Vec<u8>>>>>,
    endpoint: Mutex<Arc<Endpoint>>,
}

#[derive(Default)]
struct Endpoint {
    severed: AtomicBool,
    /// How many packets there have been, and those that are under way.
    packets: Mutex<(u64, BTreeSet<u64>)>,
    changed: Notify,
}

/// Both ends of the data plane for one room.
#[derive(Clone)]
pub struct Wire {
    pub room: u64,
    pub prefill: Arc<Prefill>,
    pub gate: Arc<Gate>,
}

pub struct SimReceiveHandle(Wire, mpsc::Receiver<Vec<u8>>);
pub struct SimSendHandle(Wire, Arc<Endpoint>);

impl Gate {
    pub fn new(memory: Arc<Memory>) -> Arc<Self> {
        Arc::new(Self { memory, inboxes: Some(BTreeMap::new()).into(), endpoint: Mutex::default() })
    }

    pub fn is_open(&self) -> bool {
        self.inboxes.lock().is_some()
    }

    pub fn close(&self) {
        self.inboxes.lock().take();
    }
}

impl Wire {
    pub fn receive_handle(&self, room: RoomId) -> SimReceiveHandle {
        let (inbox, frames) = mpsc::channel(4);
        self.gate.inboxes.lock().as_mut().map(|inboxes| inboxes.insert(room.number, inbox));
        SimReceiveHandle(self.clone(), frames)
    }

    /// The receiver's end and the sender's.
    pub fn control_streams(&self) -> [ControlStream; 2] {
        let cut = Arc::new(AtomicBool::new(false));
        let [(orders, heard_orders), (reports, heard_reports)] = [(); 2].map(|()| {
            let ((outgoing, said), (heard, mut incoming)) =
                (mpsc::channel(ControlStream::CAPACITY), mpsc::channel(1024));
            tokio::spawn(self.clone().carry(said, heard, cut.clone()));
            (
                outgoing,
                Box::new(futures::stream::poll_fn(move |task| incoming.poll_recv(task)).map(Ok)),
            )
        });
        [
            ControlStream { outgoing: orders, incoming: heard_reports },
            ControlStream { outgoing: reports, incoming: heard_orders },
        ]
    }

    async fn carry(
        self,
        mut said: mpsc::Receiver<Vec<u8>>,
        heard: mpsc::Sender<Vec<u8>>,
        cut: Arc<AtomicBool>,
    ) {
        let world = &self.prefill.world;
        while let Some(mut frame) = said.recv().await {
            self.prefill.travel().await;
            if world.chance(world.weather.broken_stream) {
                world.tell("a control stream broke", None);
                self.prefill.garble();
                match world.chance(0.5) {
                    true => cut.store(true, Relaxed),
                    false => world.flip_a_bit(&mut frame),
                }
            }
            if cut.load(Relaxed) || heard.send(frame).await.is_err() {
                return;
            }
        }
    }

    /// How many times one packet or frame arrives.
    fn copies(&self) -> usize {
        let world = &self.prefill.world;
        if world.chance(world.weather.loss) {
            0
        } else {
            1 + usize::from(world.chance(world.weather.duplication))
        }
    }
}

impl ReceiveHandle for SimReceiveHandle {
    fn rma_target(&self) -> RmaTarget {
        RmaTarget { memory_bytes: self.0.gate.memory.len() as u64, ..RmaTarget::default() }
    }

    async fn frame(&mut self) -> Option<Vec<u8>> {
        self.1.recv().await
    }

    async fn close(&self) {
        self.0.prefill.world.tell("an RMA target closed", None);
        self.0.gate.close();
    }

    async fn exit_of(&self, sender: &Identity) {
        let prefill = &self.0.prefill;
        prefill
            .world
            .require(*sender == prefill.node.local.identity, "the wrong process is watched");
        while prefill.node.process.is_alive() {
            sleep(Duration::from_millis(900)).await;
        }
        prefill.world.tell("the sender's exit was seen", None);
    }
}

impl Connector for Wire {
    type SendHandle = SimSendHandle;

    async fn connect(&self, _: &RmaTarget) -> Result<SimSendHandle, DataPlaneError> {
        let mut endpoint = self.gate.endpoint.lock();
        if endpoint.severed.load(Relaxed) {
            *endpoint = Arc::default();
        }
        Ok(SimSendHandle(self.clone(), endpoint.clone()))
    }
}

impl SimSendHandle {
    fn launch(&self, put: Put, hold: Hold) {
        let Wire { room, prefill, gate } = self.0.clone();
        let endpoint = self.1.clone();
        let as_it_was = prefill.node.memory.read(put.from.clone());
        let copies = self.0.copies();
        let shares_memory = prefill.shares_memory;
        let packet = {
            let (count, under_way) = &mut *endpoint.packets.lock();
            *count += 1;
            under_way.insert(*count);
            *count
        };
        let journey = async move {
            let world = &prefill.world;
            sleep(world.delay()).await;
            let left = prefill.node.process.is_alive() && !endpoint.severed.load(Relaxed);
            let mut bytes = left.then(|| prefill.node.memory.read(put.from));
            let is_unchanged = bytes.as_ref().is_none_or(|bytes| *bytes == as_it_was);
            world.require(is_unchanged, "a put's pages were reused before it had read them");
            drop(hold);
            for _ in 0..copies {
                let Some(bytes) = &mut bytes else { break };
                if !shares_memory {
                    prefill.travel().await;
                }
                if world.chance(world.weather.bit_flip) {
                    world.flip_a_bit(bytes);
                }
                match shares_memory || gate.is_open() {
                    true => gate.memory.land(room, put.to as usize, bytes),
                    false => world.tell("a write met a closed RMA target", None),
                }
            }
            endpoint.packets.lock().1.remove(&packet);
            endpoint.changed.notify_waiters();
        };
        drop(if shares_memory {
            self.0.prefill.node.process.spawn(journey)
        } else {
            tokio::spawn(journey)
        });
    }
}

impl SendHandle for SimSendHandle {
    fn transport(&self) -> Transport {
        Transport { name: "simulated".into(), shares_memory: self.0.prefill.shares_memory }
    }

    async fn put(&self, puts: Vec<Put>, hold: Hold) {
        for Put { from, to } in puts {
            for start in from.clone().step_by(PACKET_BYTES) {
                let to = to + (start - from.start) as u64;
                self.launch(
                    Put { from: start..from.end.min(start + PACKET_BYTES), to },
                    hold.clone(),
                );
            }
        }
    }

    async fn flush(&self) -> Result<(), DataPlaneError> {
        let Self(Wire { prefill, gate, .. }, endpoint) = self;
        let waits = prefill.world.defect != Some(Defect::SentinelBeforeFlush);
        let last = if waits { endpoint.packets.lock().0 } else { 0 };
        loop {
            if endpoint.severed.load(Relaxed) || !(prefill.shares_memory || gate.is_open()) {
                return Err(DataPlaneError::Closed);
            }
            if endpoint.packets.lock().1.first().is_none_or(|&oldest| oldest > last) {
                return Ok(());
            }
            endpoint.changed.notified().await;
        }
    }

    async fn notify(&self, room: RoomId, frame: Vec<u8>) {
        for _ in 0..self.0.copies() {
            let Wire { prefill, gate, .. } = self.0.clone();
            let mut frame = frame.clone();
            tokio::spawn(async move {
                let world = &prefill.world;
                prefill.travel().await;
                if world.chance(world.weather.bit_flip / 4.0) {
                    world.flip_a_bit(&mut frame);
                }
                // The header that names the room has no checksum.
                let number = room.number ^ u64::from(world.chance(world.weather.bit_flip / 2.0));
                if let Some(inbox) = gate.inboxes.lock().as_ref().and_then(|all| all.get(&number)) {
                    let _ = inbox.try_send(frame);
                }
            });
        }
    }

    async fn sever(&self) {
        self.1.severed.store(true, Relaxed);
        self.1.changed.notify_waiters();
    }
}
