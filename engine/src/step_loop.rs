//! Carries messages to the scheduler, its plans to the executor and its results to their readers.
//!
//! It starts no thread, so a simulation can run it on a virtual clock.

use std::{collections::BTreeMap, ops::ControlFlow, sync::Arc, time::Duration};

use baton_kernels::BackendError;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc, oneshot},
    time::{Instant, timeout},
};

use crate::{
    RoomReport, Transfer,
    cache::{AllocationRequest, KvCache, PrefixMatch},
    delivery::{Delivery, Post},
    executor::Executor,
    host_tables::HostTables,
    intake::{Bounds, Intake},
    scheduler::{Action, Event, Load, Policy, Request, RequestId, SchedulerGroup, Ticket, Update},
};

/// A `drop` sends on it, and can neither wait nor lose its message. So the bound is the intake's,
/// on requests, and each of those has few messages.
pub type Inbox = mpsc::UnboundedSender<Message>;

pub enum Message {
    Arrival {
        id: RequestId,
        request: Box<Request>,
        reader: mpsc::Sender<Update>,
        _unseen: OwnedSemaphorePermit,
    },
    Event(Event),
    /// Ends every request, and is answered when none can cache another page.
    Purge(oneshot::Sender<()>),
    BetweenSteps(Chore),
    Stop,
}

/// Work that needs the devices to itself. An error stops the step loop.
pub type Chore = Box<dyn FnOnce(&mut dyn Executor) -> Result<(), BackendError> + Send>;

/// Whoever takes it first has its blocks: the loader, or a withdrawal.
type SharedPrefix = Arc<Mutex<Option<Box<PrefixMatch>>>>;

pub struct StepLoop {
    /// It comes first, so that its steps have ended before their pages are dropped.
    executor: Box<dyn Executor>,
    scheduler: SchedulerGroup,
    messages: mpsc::UnboundedReceiver<Message>,
    inbox: Inbox,
    /// The message that ended the last wait.
    early: Option<Message>,
    /// When the executor began on the oldest step in flight.
    busy_since: Instant,
    chores: Vec<Chore>,
    posts: Vec<Post>,
    delivery: mpsc::UnboundedSender<Vec<Post>>,
    /// Dropping one withdraws its room.
    rooms: BTreeMap<Ticket, oneshot::Sender<()>>,
    loads: BTreeMap<Ticket, SharedPrefix>,
    verifications: mpsc::Sender<PrefixLoad>,
    tier_loads: mpsc::Sender<PrefixLoad>,
    prefetches: mpsc::Sender<AllocationRequest>,
    row_fetches: mpsc::Sender<RowFetch>,
    transfers: mpsc::Sender<Transfer>,
}

/// The work that a step loop leaves to others.
pub struct BackgroundWork {
    pub delivery: Delivery,
    /// Prefixes that are all on the device, apart from the others so that a slow disk spares them.
    pub verifications: mpsc::Receiver<PrefixLoad>,
    pub tier_loads: mpsc::Receiver<PrefixLoad>,
    /// Requests that have just arrived, whose pages the disk may start to read.
    pub prefetches: mpsc::Receiver<AllocationRequest>,
    pub row_fetches: mpsc::Receiver<RowFetch>,
    pub transfers: mpsc::Receiver<Transfer>,
}

pub struct PrefixLoad {
    ticket: Ticket,
    prefix: SharedPrefix,
    inbox: Inbox,
}

pub struct RowFetch {
    id: RequestId,
    tokens: Vec<u32>,
    earlier: usize,
    inbox: Inbox,
}

/// What one [`StepLoop::turn`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Computed,
    /// Requests wait for something that may come without a message.
    Blocked,
    /// Only a message, or a deadline of seconds, can give it work.
    Idle,
    Stopped,
}

impl PrefixLoad {
    /// Blocks until the prefix is on the device and verified.
    pub fn run(self) {
        let prefix = self.prefix.lock().take();
        let pages = prefix.and_then(|prefix| prefix.load()).map(Box::new);
        let _ = self.inbox.send(Message::Event(Event::PrefixLoaded(self.ticket, pages)));
    }
}

impl RowFetch {
    pub(crate) fn run(self, tables: &HostTables) {
        tables.fetch(&self.tokens, self.earlier);
        let _ = self.inbox.send(Message::Event(Event::RowsFetched(self.id)));
    }
}

impl StepLoop {
    pub fn new(
        executor: Box<dyn Executor>,
        caches: Vec<KvCache>,
        policy: Policy,
        bounds: Bounds,
    ) -> (Self, Intake, BackgroundWork) {
        let (inbox, messages) = mpsc::unbounded_channel();
        let delivery = mpsc::unbounded_channel();
        // These three never fill: a verification or a transfer holds a state slot, and the
        // scheduler counts its tier loads.
        let verifications = mpsc::channel(caches.len() * policy.capacity.slots);
        let transfers = mpsc::channel(caches.len() * policy.capacity.slots);
        let tier_loads = mpsc::channel(caches.len() * policy.most_tier_loads());
        let prefetches = mpsc::channel(policy.capacity.slots);
        let row_fetches = mpsc::channel(bounds.places);
        let step_loop = Self {
            executor,
            scheduler: SchedulerGroup::new(caches, &policy),
            messages,
            inbox: inbox.clone(),
            early: None,
            busy_since: Instant::now(),
            chores: Vec::new(),
            posts: Vec::new(),
            delivery: delivery.0,
            rooms: BTreeMap::new(),
            loads: BTreeMap::new(),
            verifications: verifications.0,
            tier_loads: tier_loads.0,
            prefetches: prefetches.0,
            row_fetches: row_fetches.0,
            transfers: transfers.0,
        };
        let background = BackgroundWork {
            delivery: Delivery(delivery.1),
            verifications: verifications.1,
            tier_loads: tier_loads.1,
            prefetches: prefetches.1,
            row_fetches: row_fetches.1,
            transfers: transfers.1,
        };
        (step_loop, Intake::new(bounds, inbox), background)
    }

    pub fn load(&self) -> Load {
        self.scheduler.load()
    }

    pub(crate) fn set_gap_per_prompt(&mut self, gap: Duration) {
        self.scheduler.set_gap_per_prompt(gap);
    }

    /// Takes in the messages, submits the next step if there is one, and waits for the oldest
    /// unless another may be submitted first. `before_step` is called if one is submitted.
    pub fn turn(&mut self, before_step: impl FnOnce(Load)) -> Result<Turn, BackendError> {
        let now = Instant::now().into_std();
        while let Some(message) = self.early.take().or_else(|| self.messages.try_recv().ok()) {
            if self.receive(message, now).is_break() {
                return Ok(Turn::Stopped);
            }
        }
        if self.scheduler.steps_in_flight() == 0 {
            self.chores.drain(..).try_for_each(|chore| chore(&mut *self.executor))?;
        }
        let plan = self.chores.is_empty().then(|| self.scheduler.plan(now)).flatten();
        self.dispatch();
        let draws_wait = self.scheduler.policy().feeds_drawn_tokens;
        if let Some(plan) = plan {
            before_step(self.load());
            if self.scheduler.steps_in_flight() == 1 {
                self.busy_since = Instant::now();
            }
            self.executor.submit(plan)?;
            if self.scheduler.steps_in_flight() == 1 || !draws_wait {
                self.executor.sample(self.scheduler.draws())?;
            }
            if self.scheduler.can_overlap() {
                return Ok(Turn::Computed);
            }
        }
        if self.scheduler.steps_in_flight() == 0 {
            let is_blocked = self.load().waiting > 0 || self.scheduler.is_holding_back();
            return Ok(if is_blocked { Turn::Blocked } else { Turn::Idle });
        }
        let output = self.executor.wait()?;
        let ended = Instant::now();
        let began = std::mem::replace(&mut self.busy_since, ended);
        metrics::histogram!("baton_step_seconds").record(ended - began);
        self.scheduler.commit(output, ended.into_std());
        if self.scheduler.steps_in_flight() > 0 && draws_wait {
            self.executor.sample(self.scheduler.draws())?;
        }
        self.dispatch();
        Ok(Turn::Computed)
    }

    /// Says whether a message came within `patience`.
    pub async fn wait_for_message(&mut self, patience: Duration) -> bool {
        self.early = timeout(patience, self.messages.recv()).await.ok().flatten();
        self.early.is_some()
    }

    fn receive(&mut self, message: Message, now: std::time::Instant) -> ControlFlow<()> {
        match message {
            Message::Stop => return ControlFlow::Break(()),
            Message::BetweenSteps(chore) => self.chores.push(chore),
            Message::Purge(done) => {
                self.scheduler.handle(Event::Purge, now);
                let _ = done.send(());
            }
            Message::Arrival { id, request, reader, .. } => {
                let _ = self.prefetches.try_send(request.need().clone());
                self.posts.push(Post::Subscribe(id, reader));
                self.scheduler.handle(Event::Arrived(id, request), now);
            }
            Message::Event(event) => {
                match &event {
                    Event::Cancelled(id) => self.posts.push(Post::Unsubscribe(*id)),
                    Event::PrefixLoaded(ticket, _) => drop(self.loads.remove(ticket)),
                    Event::RoomClosed(ticket) => drop(self.rooms.remove(ticket)),
                    _ => {}
                }
                self.scheduler.handle(event, now);
            }
        }
        ControlFlow::Continue(())
    }

    /// Nothing here waits. A send fails only if its receiver has gone, and that drops the work.
    fn dispatch(&mut self) {
        while let Some(action) = self.scheduler.poll_action() {
            match action {
                Action::Send(id, update) => self.posts.push(Post::Send(id, update)),
                Action::LoadPrefix(ticket, prefix) => {
                    let to =
                        if prefix.reads_tiers() { &self.tier_loads } else { &self.verifications };
                    let prefix = Arc::new(Mutex::new(Some(prefix)));
                    self.loads.insert(ticket, prefix.clone());
                    let _ = to.try_send(PrefixLoad { ticket, prefix, inbox: self.inbox.clone() });
                }
                Action::WithdrawLoad(ticket) => {
                    drop(self.loads.remove(&ticket).and_then(|prefix| prefix.lock().take()));
                }
                // The queue fills only behind a stalled disk, and the request then meets its deadline.
                Action::FetchRows { id, tokens, earlier } => {
                    let inbox = self.inbox.clone();
                    let _ = self.row_fetches.try_send(RowFetch { id, tokens, earlier, inbox });
                }
                Action::OpenRoom(ticket, order) => {
                    let (withdraw, withdrawal) = oneshot::channel();
                    self.rooms.insert(ticket, withdraw);
                    let report = RoomReport { ticket, inbox: self.inbox.clone(), withdrawal };
                    let _ = self.transfers.try_send(Transfer { order: *order, report });
                }
                Action::WithdrawRoom(ticket) => drop(self.rooms.remove(&ticket)),
            }
        }
        if !self.posts.is_empty() {
            let next = Vec::with_capacity(self.posts.len());
            let _ = self.delivery.send(std::mem::replace(&mut self.posts, next));
        }
    }
}
