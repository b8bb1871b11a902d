//! Eighty agents that grow from 2,000 to 80,000 tokens, on V4-Flash with `pp4` for prefill and `dp4`
//! for decode. The schedulers are the real ones; the steps' times are worked out from their counts.

use baton_kernels::{Batch, CacheDtype, HostMemory, Replicas, RowFormat, Split};
use rand::{Rng, SeedableRng};

use super::*;
use crate::{
    Layout, Tiers,
    cache::{CacheSpec, PoolSpec, StateSpec},
};

const AGENTS: usize = 80;
const CARDS: usize = 4;
const REAL_PAGE_TOKENS: usize = 128;
const TOOL_TIME: Duration = Duration::from_secs(2);
const ROOM_TIME: Duration = Duration::from_millis(5);

/// Assumed: 70% of a card's 1,792 GB/s, half of its 503 TFLOP/s, and 2 µs for a launch.
const BYTES_PER_SECOND: f64 = 1.25e12;
const FLOP_PER_SECOND: f64 = 250e12;
const PEER_BYTES_PER_SECOND: f64 = 25e9;
const LAUNCHES_SECONDS: f64 = 718.0 * 2e-6;
/// Counted, for all 43 layers.
const DENSE_BYTES: f64 = 7.8e9;
const EXPERT_BYTES: f64 = 147e9;
const FLOP_PER_ROW: f64 = 30e9;
const INDEX_FLOP_PER_CONTEXT_TOKEN: f64 = 86e3;
const CACHE_BYTES_PER_CONTEXT_TOKEN: f64 = 1.4e9 / 20.0 / 32e3;
const PEER_BYTES_PER_ROW: f64 = 43.0 * 12_288.0;

/// All layers, on one card that has one in `sharing` of the experts and sees `all_rows` there.
fn seconds_of(batch: &Batch, all_rows: usize, sharing: f64) -> f64 {
    let experts_read = 1.0 - (1.0 - 6.0 / 256f64).powi(all_rows as i32);
    let contexts = BTreeMap::from_iter(batch.rows().map(|row| (row.slot, row.position)));
    let bytes = DENSE_BYTES
        + EXPERT_BYTES * experts_read / sharing
        + CACHE_BYTES_PER_CONTEXT_TOKEN * contexts.values().sum::<usize>() as f64;
    let flop =
        |row: BatchRow<'_>| FLOP_PER_ROW + INDEX_FLOP_PER_CONTEXT_TOKEN * row.position as f64;
    bytes / BYTES_PER_SECOND
        + batch.rows().map(flop).sum::<f64>() / FLOP_PER_SECOND
        + LAUNCHES_SECONDS
}

struct Worker {
    split: Split,
    group: SchedulerGroup,
    memories: Vec<Arc<HostMemory>>,
    in_flight: VecDeque<(Instant, Vec<StepPlan>)>,
    /// When each stage of a pipeline is done with all that it has been given.
    free_at: [Instant; CARDS],
}

impl Worker {
    fn new(split: Split, chunk_tokens: usize, local_prefill_below: usize, now: Instant) -> Self {
        let options = Options {
            split,
            chunk_tokens,
            local_prefill_below,
            max_running: 128,
            snapshots: 256,
            ..Options::for_one_sequence(1, Target::Cpu { ranks: CARDS, threads: 1 })
        }
        .for_one_cache();
        let row = RowFormat { dtype: CacheDtype::F32, width: 1, bf16_tail: 0 };
        let page_tokens = REAL_PAGE_TOKENS;
        let pool =
            PoolSpec { name: "kv", layers: 0..1, tokens_per_entry: page_tokens, heads: 1, row };
        let state = vec![StateSpec { name: "window", bytes: 0..4 }];
        let spec = CacheSpec { page_tokens, pools: vec![pool], state, tail_tokens: None };
        let tokens = 12_000_000 / options.caches();
        let layout = Layout::new(spec, tokens, options.max_running, options.snapshots).unwrap();
        let memory = |_| Arc::new(HostMemory::private(layout.bytes()).unwrap());
        let memories = Vec::from_iter((0..options.caches()).map(memory));
        let caches = Vec::from_iter(memories.iter().map(|own| {
            KvCache::new(layout.clone(), Replicas::single(own.clone()), 0, Tiers::default(), drop).0
        }));
        let policy = Policy::new(&options, None, &caches[0]);
        let group = SchedulerGroup::new(caches, &policy);
        Self { split, group, memories, in_flight: VecDeque::new(), free_at: [now; CARDS] }
    }

    /// Ends the steps that are due, and starts as many as it may.
    fn turn(&mut self, now: Instant) {
        while let Some((_, plans)) = self.in_flight.pop_front_if(|(end, _)| *end <= now) {
            let output = |(plan, memory): (&StepPlan, &Arc<HostMemory>)| StepOutput {
                drawn: vec![Ok(Sampled::default()); plan.batch.logit_rows()],
                checksums: memory.checksums(&plan.seal),
                ..StepOutput::default()
            };
            self.group.commit(plans.iter().zip(&self.memories).map(output).collect(), now);
        }
        while let Some(plans) = self.group.plan(now) {
            let rows = plans.iter().map(|plan| plan.batch.tokens()).sum();
            let end = if self.split == Split::Pipeline {
                let stage =
                    Duration::from_secs_f64(seconds_of(&plans[0].batch, rows, 1.0) / CARDS as f64);
                self.free_at.iter_mut().fold(now, |ready, free_at| {
                    *free_at = ready.max(*free_at) + stage;
                    *free_at
                })
            } else {
                // Every rank's rows are padded to the most that any has.
                let padded = CARDS * plans.iter().map(|plan| plan.batch.tokens()).max().unwrap();
                let each = plans.iter().map(|plan| seconds_of(&plan.batch, rows, CARDS as f64));
                let exchange = padded as f64 * PEER_BYTES_PER_ROW / PEER_BYTES_PER_SECOND;
                now + Duration::from_secs_f64(each.fold(0.0, f64::max) + exchange)
            };
            self.in_flight.push_back((end, plans));
        }
    }
}

struct Agent {
    tokens: Vec<u32>,
    random: rand_chacha::ChaCha8Rng,
    /// When it asked, or when its last token came.
    since: Instant,
    has_first_token: bool,
}

enum Due {
    Turn(usize),
    Room(Ticket, Box<RoomOrder>),
}

struct Cluster {
    prefill: Worker,
    decode: Worker,
    now: Instant,
    agents: Vec<Agent>,
    /// The agent of each request, by its id.
    askers: Vec<usize>,
    rooms: BTreeMap<RequestId, (Ticket, Box<RoomOrder>)>,
    due: Vec<(Instant, Due)>,
    first_tokens: Vec<Duration>,
    gaps: Vec<Duration>,
}

fn request(tokens: Vec<u32>, known: usize, goal: Goal, now: Instant) -> Box<Request> {
    let keys = Key([0; 32]).chain(&tokens[..known], REAL_PAGE_TOKENS).into();
    let need = AllocationRequest { keys, ..need(&[], Purpose::Compute) };
    let remote = matches!(goal, Goal::Reply(_))
        .then(|| RemotePrefill::new(&["prefill".into()], String::new()));
    Request::new("", tokens, need, goal, remote, usize::MAX, now).into()
}

impl Cluster {
    /// Each turn adds 100 to 8,000 tokens, evenly on a log scale, and asks for 100 to 500.
    fn ask(&mut self, number: usize) {
        let agent = &mut self.agents[number];
        let more = 100.0 * 80f64.powf(agent.random.random());
        agent.tokens.extend(vec![1 + number as u32; more as usize]);
        (agent.since, agent.has_first_token) = (self.now, false);
        let asked = generation(agent.tokens.clone(), agent.random.random_range(100..=500));
        let goal = Goal::Reply(Reply::new(&asked, None, usize::MAX).into());
        let request = request(asked.prompt, agent.tokens.len() - 1, goal, self.now);
        self.decode
            .group
            .handle(Event::Arrived(RequestId(self.askers.len() as u64), request), self.now);
        self.askers.push(number);
    }

    fn fill(&mut self, ticket: Ticket, order: RoomOrder) {
        let checksums =
            self.decode.memories[ticket.rank].checksums(&Extent::ranges(order.pages.extents()));
        let pages = order.pages.expose().check(&checksums).pages.ok().unwrap().into();
        self.decode
            .group
            .handle(Event::RoomFilled { ticket, pages, reuse: Reuse::default() }, self.now);
    }

    fn take(&mut self, id: RequestId, update: Update) {
        let number = self.askers[id.0 as usize];
        let agent = &mut self.agents[number];
        match update {
            Update::Token(token) => {
                let is_later = std::mem::replace(&mut agent.has_first_token, true);
                let times = if is_later { &mut self.gaps } else { &mut self.first_tokens };
                times.push(self.now - std::mem::replace(&mut agent.since, self.now));
                agent.tokens.push(token.sampled.token);
                if token.finish.is_some() && agent.tokens.len() < 80_000 {
                    self.due.push((self.now + TOOL_TIME, Due::Turn(number)));
                }
            }
            Update::Chunk(chunk) if !chunk.is_last => {}
            Update::Chunk(_) => {
                let (ticket, order) = self.rooms.remove(&id).unwrap();
                self.due.push((self.now + ROOM_TIME, Due::Room(ticket, order)));
            }
            Update::Scores(_) | Update::Failed(_) => panic!("a request failed"),
        }
    }

    /// Does one thing that a scheduler has asked for, and says whether there was one.
    fn act(&mut self) -> bool {
        let now = self.now;
        let groups = [&mut self.decode.group, &mut self.prefill.group];
        let asked = groups.into_iter().find_map(|group| Some((group.poll_action()?, group)));
        match asked {
            None => return false,
            Some((Action::Send(id, update), _)) => self.take(id, update),
            Some((Action::LoadPrefix(ticket, prefix), group)) => {
                group.handle(Event::PrefixLoaded(ticket, prefix.load().map(Box::new)), now);
            }
            Some((Action::OpenRoom(ticket, order), _)) => {
                let goal = Goal::Pages { sent: 0, peer_checksums: Vec::new() };
                let request = request(order.tokens.clone(), order.tokens.len(), goal, now);
                self.prefill.group.handle(Event::Arrived(ticket.request, request), now);
                self.rooms.insert(ticket.request, (ticket, order));
            }
            Some(_) => panic!("a room was withdrawn"),
        }
        true
    }

    fn run(&mut self) {
        loop {
            for (_, due) in Vec::from_iter(self.due.extract_if(.., |(at, _)| *at <= self.now)) {
                match due {
                    Due::Turn(number) => self.ask(number),
                    Due::Room(ticket, order) => self.fill(ticket, *order),
                }
            }
            self.prefill.turn(self.now);
            self.decode.turn(self.now);
            if std::iter::from_fn(|| self.act().then_some(())).count() > 0 {
                continue;
            }
            let steps =
                [&self.prefill, &self.decode].map(|own| own.in_flight.front().map(|step| step.0));
            match steps.into_iter().flatten().chain(self.due.iter().map(|due| due.0)).min() {
                Some(next) => self.now = next,
                None => return assert!(self.agents.iter().all(|own| own.tokens.len() >= 80_000)),
            }
        }
    }
}

#[test]
#[ignore = "it prints a table: run it with `make bench-agents`"]
fn eighty_agents_on_eight_cards() {
    println!(
        "| `--chunk-tokens` | `--local-prefill-below` | Time, s | First token, ms | Token gap, ms |"
    );
    println!("| --- | --- | --- | --- | --- |");
    for (chunk, local) in [(1024, 8), (2048, 8), (4096, 8), (8192, 8), (2048, 512), (2048, 2048)] {
        let now = Instant::now();
        let agent = |seed| Agent {
            tokens: vec![0; 2000],
            random: SeedableRng::seed_from_u64(seed as u64),
            since: now,
            has_first_token: false,
        };
        let mut cluster = Cluster {
            prefill: Worker::new(Split::Pipeline, chunk, local, now),
            decode: Worker::new(Split::Data, chunk, local, now),
            now,
            agents: (0..AGENTS).map(agent).collect(),
            askers: Vec::new(),
            rooms: BTreeMap::new(),
            due: (0..AGENTS).map(|number| (now, Due::Turn(number))).collect(),
            first_tokens: Vec::new(),
            gaps: Vec::new(),
        };
        cluster.run();
        let [first, gap] = [cluster.first_tokens, cluster.gaps].map(|mut times| {
            times.sort_unstable();
            let [median, high] = [50, 99].map(|share| times[times.len() * share / 100].as_millis());
            format!("{median} / {high}")
        });
        println!("| {chunk} | {local} | {} | {first} | {gap} |", (cluster.now - now).as_secs());
    }
}
