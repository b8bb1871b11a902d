//! The scheduler on a virtual clock, with a model that answers 1 unless told otherwise.

mod admission;
mod agents;
mod fairness;
mod fetches;
mod ranks;
mod rooms;
mod scoring;
mod speculation;
mod steps;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use baton_kernels::{BatchRow, CacheMemory, Drafted, ModelPart, Sampled};
use baton_prefix::Key;

use super::*;
use crate::{
    Claim, Extent, Generation, Options, Quarantined, Sampling, Target, Token,
    cache::{AllocationRequest, Purpose},
    executor::{StepOutput, StepPlan},
};

const PAGE_TOKENS: usize = 4;
const QUEUE_TIMEOUT: Duration = Duration::from_secs(600);
const READER_SPACE: usize = 256;

struct Rig {
    scheduler: Scheduler,
    cache: KvCache,
    memory: Arc<dyn CacheMemory>,
    now: Instant,
    arrivals: u64,
    in_flight: VecDeque<StepPlan>,
    results: BTreeMap<RequestId, Vec<Update>>,
    stalled_readers: BTreeSet<RequestId>,
    open_rooms: BTreeMap<RequestId, (Ticket, RoomOrder)>,
    /// The fetches that have not been answered.
    fetches: Vec<(RequestId, Vec<u32>)>,
    /// The model's token after each position.
    answers: Box<dyn Fn(usize) -> u32>,
    /// Stands for the model's drafter.
    drafts: Box<dyn FnMut() -> u32>,
    /// How long a step of so many rows lasts.
    step_time: fn(usize) -> Duration,
}

impl Rig {
    fn new(pages: usize, chunk_tokens: usize) -> Self {
        Self::with_slots(pages, 8, chunk_tokens)
    }

    fn with_slots(pages: usize, slots: usize, chunk_tokens: usize) -> Self {
        let (cache, memory) = KvCache::tiny(pages, slots);
        let options = Options {
            chunk_tokens,
            queue_timeout: QUEUE_TIMEOUT,
            ..Options::for_one_sequence(1, Target::Cpu { ranks: 1, threads: 1 })
        };
        Self {
            scheduler: Scheduler::new(0, cache.clone(), Policy::new(&options, None, &cache)),
            cache,
            memory,
            now: Instant::now(),
            arrivals: 0,
            in_flight: VecDeque::new(),
            results: BTreeMap::new(),
            stalled_readers: BTreeSet::new(),
            open_rooms: BTreeMap::new(),
            fetches: Vec::new(),
            answers: Box::new(|_| 1),
            drafts: Box::new(|| 1),
            step_time: |_| Duration::ZERO,
        }
    }

    /// A prompt that shares nothing with any other.
    fn fresh(&self, tokens: usize, max_tokens: usize) -> Generation {
        generation(vec![self.arrivals as u32 + 2; tokens], max_tokens)
    }

    fn reply(&mut self, tokens: usize, max_tokens: usize) -> RequestId {
        self.generate("", self.fresh(tokens, max_tokens), &[])
    }

    fn reply_to(&mut self, prompt: Vec<u32>, max_tokens: usize) -> RequestId {
        self.generate("", generation(prompt, max_tokens), &[])
    }

    fn reply_through(&mut self, peers: &[&str], tokens: usize, max_tokens: usize) -> RequestId {
        self.generate("", self.fresh(tokens, max_tokens), peers)
    }

    fn generate(&mut self, name: &str, generation: Generation, peers: &[&str]) -> RequestId {
        let goal = Goal::Reply(Reply::new(&generation, None, usize::MAX).into());
        let peers = Vec::from_iter(peers.iter().map(|peer| peer.to_string()));
        let remote = Some(RemotePrefill::new(&peers, String::new()));
        let tokens = generation.prompt;
        let need = need(&tokens[..tokens.len() - 1], Purpose::Compute);
        let request = Request::new(name, tokens, need, goal, remote, READER_SPACE, self.now);
        self.arrive(request.claimed(generation.claim))
    }

    /// A prompt that a peer has asked for.
    fn prefill(&mut self, tokens: Vec<u32>, claim: Claim) -> RequestId {
        let need = need(&tokens, Purpose::Compute);
        let goal = Goal::Pages { sent: 0, peer_checksums: Vec::new() };
        let request = Request::new("", tokens, need, goal, None, READER_SPACE, self.now);
        self.arrive(request.claimed(claim))
    }

    fn arrive(&mut self, request: Request) -> RequestId {
        let id = RequestId::new(self.arrivals, request.need().is_background);
        self.arrivals += 1;
        self.tell(Event::Arrived(id, request.into()));
        id
    }

    fn tell(&mut self, event: Event) {
        self.scheduler.handle(event, self.now);
    }

    /// Does what the scheduler has asked for, and says whether a prefix was loaded.
    fn act(&mut self) -> bool {
        let mut has_loaded = false;
        while let Some(action) = self.scheduler.poll_action() {
            match action {
                Action::Send(id, update) => {
                    self.results.entry(id).or_default().push(update);
                    if !self.stalled_readers.contains(&id) {
                        self.tell(Event::Read(id, 1));
                    }
                }
                Action::LoadPrefix(ticket, prefix) => {
                    self.tell(Event::PrefixLoaded(ticket, prefix.load().map(Box::new)));
                    has_loaded = true;
                }
                Action::OpenRoom(ticket, order) => {
                    self.open_rooms.insert(ticket.request, (ticket, *order));
                }
                Action::FetchRows { id, tokens, .. } => self.fetches.push((id, tokens)),
                Action::WithdrawLoad(_) | Action::WithdrawRoom(_) => {}
            }
        }
        has_loaded
    }

    /// Plans a step, once all prefixes have been loaded, and gives its number of tokens.
    fn submit(&mut self) -> usize {
        let plan = self.scheduler.plan_drafts(self.now).or_else(|| self.scheduler.plan(self.now));
        let has_loaded = self.act();
        let Some(plan) = plan else { return if has_loaded { self.submit() } else { 0 } };
        let tokens = plan.batch.tokens();
        self.in_flight.push_back(plan);
        tokens
    }

    /// Ends the oldest step in flight, and says which part of the model it ran.
    fn commit(&mut self) -> Option<ModelPart> {
        let plan = self.in_flight.pop_front()?;
        let rows = plan.batch.logit_rows();
        let block_rows = if plan.batch.part == ModelPart::BlockDraft { rows } else { 0 };
        let draws = rows - block_rows;
        if self.in_flight.is_empty() {
            assert_eq!(self.scheduler.draws().len(), draws);
        }
        let drafted =
            (0..block_rows).map(|_| Drafted { token: (self.drafts)(), confidence: 1.0 }).collect();
        self.now += (self.step_time)(plan.batch.tokens());
        let token = |row: BatchRow<'_>| match plan.batch.part {
            ModelPart::Main => (self.answers)(row.position),
            _ => (self.drafts)(),
        };
        let tokens = plan.batch.rows().filter(|row| row.wants_logits).take(draws).map(token);
        let drawn = tokens.map(|token| Ok(Sampled { token, ..Sampled::default() }));
        let output = StepOutput {
            drawn: drawn.collect(),
            drafted,
            checksums: self.memory.checksums(&plan.seal),
        };
        self.scheduler.commit(output, self.now);
        self.act();
        Some(plan.batch.part)
    }

    /// Runs a step of the main model, and gives its number of tokens.
    fn step(&mut self) -> usize {
        let tokens = self.submit();
        if self.commit().is_some_and(|part| part != ModelPart::Main) { self.step() } else { tokens }
    }

    /// Runs until nothing can, and gives the size of each step.
    fn settle(&mut self) -> Vec<usize> {
        (0..10_000).map(|_| self.step()).take_while(|&tokens| tokens > 0).collect()
    }

    /// Lets a deadline that began now pass.
    fn outwait(&mut self, deadline: Deadline) {
        self.now += self.scheduler.policy.deadlines.duration(deadline) + Duration::from_millis(1);
    }

    fn tokens(&self, id: RequestId) -> Vec<&Token> {
        let updates = self.results.get(&id).into_iter().flatten();
        updates
            .filter_map(|own| if let Update::Token(own) = own { Some(own) } else { None })
            .collect()
    }

    fn token_ids(&self, id: RequestId) -> Vec<u32> {
        self.tokens(id).iter().map(|token| token.sampled.token).collect()
    }

    fn is_answered(&self, id: RequestId) -> bool {
        self.tokens(id).last().is_some_and(|token| token.finish.is_some())
    }

    fn failure(&self, id: RequestId) -> Option<RequestError> {
        match self.results.get(&id)?.last()? {
            Update::Failed(error) => Some(error.clone()),
            _ => None,
        }
    }

    fn fill_room(&mut self, id: RequestId) {
        let (ticket, order) = self.open_rooms.remove(&id).unwrap();
        let checksums = self.memory.checksums(&Extent::ranges(order.pages.extents()));
        let pages = order.pages.expose().check(&checksums).pages.ok().unwrap().into();
        self.tell(Event::RoomFilled { ticket, pages, reuse: Reuse::default() });
        self.tell(Event::RoomClosed(ticket));
    }

    /// The room's peer may still write its pages.
    fn quarantine_room(&mut self, id: RequestId) -> (Ticket, Quarantined) {
        let (ticket, order) = self.open_rooms.remove(&id).unwrap();
        (ticket, order.pages.expose().quarantine())
    }

    fn time_out_room(&mut self, id: RequestId) -> (Ticket, Quarantined) {
        let (ticket, pages) = self.quarantine_room(id);
        self.tell(Event::RoomFailed(ticket, RoomFailure::Silence));
        (ticket, pages)
    }
}

fn generation(prompt: Vec<u32>, max_tokens: usize) -> Generation {
    Generation {
        claim: Claim::default(),
        prompt,
        generated: Vec::new(),
        cache_salt: String::new(),
        max_tokens,
        stop_tokens: Vec::new(),
        sampling: Sampling::default(),
    }
}

fn need(tokens: &[u32], purpose: Purpose) -> AllocationRequest {
    let root = Key([0; 32]);
    let keys = root.chain(tokens, PAGE_TOKENS).into();
    AllocationRequest { root, keys, tokens: tokens.len(), purpose, is_background: false }
}
