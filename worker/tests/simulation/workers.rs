//! The two kinds of worker, joined by the simulated fabric in place of gRPC and UCX.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use baton_engine::{Reserved, Verified};
use baton_proto::Open;
use baton_transfer::room::{Arrival, ControlStream, LocalPeer, RoomError, RoomId, Sender};
use baton_worker::{Network, sealed_chunk_of};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    client::LONGEST_PAGES,
    fabric::{Gate, SimReceiveHandle, Wire},
    memory::Watched,
    node::Node,
    world::World,
};

/// The prefill workers that are up. Each one's address is its place.
pub type Prefills = Arc<Mutex<[Arc<Prefill>; 2]>>;

pub struct Prefill {
    pub world: Arc<World>,
    pub node: Arc<Node>,
    pub shares_memory: bool,
    place: usize,
    cut_off_until: Mutex<Instant>,
    garbled: AtomicBool,
}

pub struct Decode {
    world: Arc<World>,
    pub node: Arc<Node>,
    prefills: Prefills,
    /// By the incarnation of their prefill worker.
    gates: Mutex<BTreeMap<u64, Arc<Gate>>>,
}

impl Prefill {
    pub fn start(world: &Arc<World>, place: usize, shares_memory: bool) -> Arc<Self> {
        let (node, _) = Node::start(world, format!("prefill-{place}"), LONGEST_PAGES);
        Arc::new(Self {
            world: world.clone(),
            node,
            shares_memory,
            place,
            cut_off_until: Instant::now().into(),
            garbled: AtomicBool::new(false),
        })
    }

    pub fn crash_and_restart(&self) -> Arc<Self> {
        self.world.tell("prefill crashed", None);
        self.node.process.crash();
        Self::start(&self.world, self.place, self.shares_memory)
    }

    pub fn partition(&self) {
        self.world.tell("prefill was cut off", None);
        *self.cut_off_until.lock() = Instant::now() + self.world.up_to(25_000);
    }

    /// The way of one packet or frame, to or from this worker.
    pub async fn travel(&self) {
        sleep(self.world.delay()).await;
        let until = *self.cut_off_until.lock();
        sleep_until(until).await;
    }

    pub fn garble(&self) {
        self.garbled.store(true, Relaxed);
    }

    pub fn may_be_unheard(&self) -> bool {
        self.shares_memory && self.garbled.load(Relaxed)
    }

    fn open_room(&self, wire: Wire, control: ControlStream, open: Open) {
        self.node.process.spawn(async move {
            let Node { intake, local, .. } = &*wire.prefill.node;
            let Open {
                request_id, claim, tokens, cache_salt, skipped_pages, page_checksums, ..
            } = open;
            let chunks = intake.prefill(
                &request_id,
                baton_worker::wire::claim(claim),
                tokens,
                &cache_salt,
                skipped_pages as usize,
                page_checksums,
            );
            let chunks = chunks.unwrap().map_ok(sealed_chunk_of).map_err(|error| error.to_string());
            if let Ok(sender) = Sender::accept(local, control, &wire).await {
                let _ = sender.send(chunks.boxed()).await;
            }
        });
    }
}

impl Decode {
    pub fn start(world: &Arc<World>, prefills: &Prefills) -> Arc<Self> {
        let pages = LONGEST_PAGES + world.below(2 * LONGEST_PAGES);
        let (node, mut transfers) = Node::start(world, "decode".into(), pages);
        let gates = Mutex::default();
        let decode =
            Arc::new(Self { world: world.clone(), node, prefills: prefills.clone(), gates });
        let network = decode.clone();
        decode.node.process.spawn(async move {
            for number in 0.. {
                let Some(transfer) = transfers.recv().await else { return };
                let own = network.clone();
                let room = async move { baton_worker::receive(&*own, number, transfer).await };
                network.node.process.spawn(room);
            }
        });
        decode
    }

    pub fn crash_and_restart(&self) -> Arc<Self> {
        self.world.tell("decode crashed", None);
        self.node.process.crash();
        self.node.memory.abandon();
        for gate in self.gates.lock().values() {
            gate.close();
        }
        Self::start(&self.world, &self.prefills)
    }

    fn gate(&self, prefill: &Prefill) -> Arc<Gate> {
        let mut gates = self.gates.lock();
        gates.retain(|_, gate| gate.is_open());
        let new = || Gate::new(self.node.memory.clone());
        gates.entry(prefill.node.local.identity.incarnation).or_insert_with(new).clone()
    }
}

impl Network for Decode {
    type ReceiveHandle = SimReceiveHandle;
    type ReceiveBuffer = Watched;

    fn local(&self) -> &LocalPeer {
        &self.node.local
    }

    async fn connect(
        &self,
        peer: &str,
        room: RoomId,
        open: Open,
    ) -> Result<(ControlStream, SimReceiveHandle), RoomError> {
        let prefill = self.prefills.lock()[peer.parse::<usize>().unwrap()].clone();
        let wire = Wire { room: room.number, gate: self.gate(&prefill), prefill };
        let [ours, theirs] = wire.control_streams();
        wire.prefill.open_room(wire.clone(), theirs, open);
        Ok((ours, wire.receive_handle(room)))
    }

    fn receive_buffer(&self, room: RoomId, pages: Reserved) -> Watched {
        self.node.memory.watch(room.number, pages)
    }

    fn note(&self, _: &str, outcome: Result<&Arrival<Verified>, &RoomError>) {
        self.world.note_room(outcome.err().map(|error| match error {
            RoomError::Damaged(_) => "gave up on damage",
            RoomError::Silent => "found the peer silent",
            _ => "aborted",
        }));
    }
}
