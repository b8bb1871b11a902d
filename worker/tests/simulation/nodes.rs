//! The workers, with pages of known contents in place of a model.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use baton_engine::{BlockTable, Chunk};
use baton_transfer::{
    Identity,
    room::{Line, Parcel, Receiver, RoomError, RoomId, Sender, Station},
};
use baton_worker::{Incoming, parcel_of};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    fabric::{Gate, Wire},
    memory::{Memory, Watched},
    process::Process,
    world::{Log, World},
};

const PAGE_TOKENS: usize = 4;

pub struct Prefill {
    pub world: Arc<World>,
    pub process: Process,
    pub memory: Arc<Memory>,
    pub station: Station,
    pub shares_memory: bool,
    place: usize,
    cut_off_until: Mutex<Instant>,
    garbled: AtomicBool,
}

pub struct Decode {
    world: Arc<World>,
    pub process: Process,
    pub memory: Arc<Memory>,
    station: Station,
    /// By the incarnation of their prefill worker.
    gates: Mutex<BTreeMap<u64, Arc<Gate>>>,
}

fn station(world: &Arc<World>, name: String) -> Station {
    let identity =
        Identity { name, incarnation: world.below(usize::MAX) as u64, ..Identity::default() };
    let pools = ["kv", "index_k", "window"].map(String::from).into();
    Station { identity, pools, journal: Arc::new(Log(world.clone())) }
}

impl Prefill {
    pub fn start(world: &Arc<World>, place: usize, shares_memory: bool) -> Arc<Self> {
        Arc::new(Self {
            world: world.clone(),
            process: Process::new(),
            memory: Memory::new(world, 8),
            station: station(world, format!("prefill-{place}")),
            shares_memory,
            place,
            cut_off_until: Instant::now().into(),
            garbled: AtomicBool::new(false),
        })
    }

    pub fn crash_and_restart(&self) -> Arc<Self> {
        self.world.tell("prefill crashed", None);
        self.process.crash();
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

    fn open_room(self: &Arc<Self>, wire: Wire, line: Line, tokens: usize) {
        let (parcels, mut ready) = mpsc::channel(64);
        self.process.spawn(self.clone().compute(wire.request, tokens, parcels));
        self.process.spawn(async move {
            if let Ok(sender) = Sender::accept(&wire.prefill.station, line, &wire).await {
                let _ = sender.send(futures::stream::poll_fn(|task| ready.poll_recv(task))).await;
            }
        });
    }

    /// Seals a page at a time, as the scheduler does.
    async fn compute(
        self: Arc<Self>,
        request: u32,
        tokens: usize,
        out: mpsc::Sender<Result<Parcel, String>>,
    ) {
        let Some((reserved, claim)) = self.memory.reserve(request, tokens).await else { return };
        // Its pages go back one by one, as the puts let go of them, and the pool guards that.
        drop(claim);
        let extents = reserved.extents();
        let mut context = BlockTable::from(reserved);
        for (start, page) in (0..tokens).step_by(PAGE_TOKENS).zip(extents.chunks(2)) {
            sleep(self.world.up_to(700)).await;
            let count = PAGE_TOKENS.min(tokens - start);
            assert!(context.prepare(count));
            page.iter()
                .chain(extents.last())
                .for_each(|extent| self.memory.compute(request, extent));
            context.commit(&vec![0; start + count]);
            let sealed = context.sealed()[start / PAGE_TOKENS..].into();
            if out.try_send(Ok(parcel_of(Chunk { sealed, reused_tokens: 0 }))).is_err() {
                return;
            }
        }
        let _ = out.try_send(Ok(parcel_of(Chunk { sealed: context.freeze(), reused_tokens: 0 })));
    }
}

impl Decode {
    pub fn start(world: &Arc<World>) -> Arc<Self> {
        let (memory, station) = (Memory::new(world, 9), station(world, "decode".into()));
        Arc::new(Self {
            world: world.clone(),
            process: Process::new(),
            memory,
            station,
            gates: Mutex::default(),
        })
    }

    pub fn crash_and_restart(&self) -> Arc<Self> {
        self.world.tell("decode crashed", None);
        self.process.crash();
        self.memory.abandon();
        self.gates.lock().values().for_each(|gate| gate.close());
        Self::start(&self.world)
    }

    /// The client hangs up after `patience`, if there is one.
    pub fn request(
        self: &Arc<Self>,
        request: u32,
        prefill: Arc<Prefill>,
        patience: Option<Duration>,
    ) -> JoinHandle<()> {
        let decode = self.clone();
        self.process.spawn(async move {
            if timeout(patience.unwrap_or(Duration::MAX), decode.fetch(request, prefill))
                .await
                .is_err()
            {
                decode.world.tell("withdrawn", Some(request));
            }
        })
    }

    async fn fetch(self: &Arc<Self>, request: u32, prefill: Arc<Prefill>) {
        let (world, tokens) = (&self.world, 1 + self.world.below(4 * PAGE_TOKENS));
        let Some((reserved, claim)) = self.memory.reserve(request, tokens).await else {
            return world.tell("found no pages", Some(request));
        };
        let (extents, (answer, answered)) = (reserved.extents(), oneshot::channel());
        let room =
            RoomId { incarnation: self.station.identity.incarnation, number: request.into() };
        let wire = Wire { request, gate: self.gate(&prefill), prefill };
        let ([ours, theirs], inlet, decode) = (wire.lines(), wire.inlet(room), self.clone());
        wire.prefill.open_room(wire.clone(), theirs, tokens);
        self.process.spawn(async move {
            let receiver =
                Receiver::invite(&decode.station, ours, inlet, room, &request.to_string());
            receiver.receive(Watched(Incoming(reserved), claim), answer).await;
        });

        let failure = match answered.await {
            Ok(Ok(_pages)) => {
                world.note_use();
                for pause in [world.up_to(3000), Duration::ZERO] {
                    let right = self.memory.holds_what_was_computed(request, &extents);
                    world.require(right, "verified pages do not hold what was computed");
                    sleep(pause).await;
                }
                return;
            }
            Ok(Err(RoomError::Damaged(_))) => "gave up on damage",
            Ok(Err(RoomError::Silent)) => "found the peer silent",
            Ok(Err(_)) => "aborted",
            Err(_) => return world.require(false, "a room ended without an answer"),
        };
        world.tell(failure, Some(request));
    }

    fn gate(&self, prefill: &Prefill) -> Arc<Gate> {
        let mut gates = self.gates.lock();
        gates.retain(|_, gate| gate.is_open());
        let new = || Gate::new(self.memory.clone());
        gates.entry(prefill.station.identity.incarnation).or_insert_with(new).clone()
    }
}
