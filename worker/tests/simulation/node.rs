//! What both kinds of worker have: the engine's own step loop, on a toy model and a virtual clock.

use std::{sync::Arc, time::Duration};

use baton_engine::{
    Bounds, Fingerprint, Intake, Options, Speculation, Target, Transfers,
    parts::{BackgroundWork, Deadline, DraftBlock, Policy, StepLoop, Turn},
};
use baton_transfer::{Identity, room::LocalPeer};
use tokio::time::sleep;

use crate::{
    memory::Memory,
    model::{PAGE_TOKENS, ToyExecutor, VOCABULARY},
    process::Process,
    world::{Defect, Log, World},
};

const QUEUE_TIMEOUT: Duration = Duration::from_secs(200);
/// Polling as often as a real worker would only make each seed slower.
const BLOCKED_POLL: Duration = Duration::from_millis(500);
const IDLE_POLL: Duration = Duration::from_secs(1);

pub struct Node {
    pub process: Process,
    pub memory: Arc<Memory>,
    pub local: LocalPeer,
    pub intake: Intake,
}

impl Node {
    pub fn start(world: &Arc<World>, name: String, pages: usize) -> (Arc<Self>, Transfers) {
        let memory = Memory::new(world, pages, 2 + world.below(4));
        let bounds = Bounds {
            fingerprint: Fingerprint(Default::default()),
            page_tokens: PAGE_TOKENS,
            vocabulary: VOCABULARY as usize,
            max_context: pages * PAGE_TOKENS,
            places: 64,
            unread_results: 6,
        };
        let executor = Box::new(ToyExecutor::new(memory.clone()));
        let (step_loop, intake, background) =
            StepLoop::new(executor, vec![memory.cache.clone()], policy(world, &memory), bounds);
        let BackgroundWork { delivery, mut verifications, transfers, .. } = background;

        let process = Process::new();
        process.spawn(run(step_loop, world.clone()));
        process.spawn(delivery.run());
        let slow_world = world.clone();
        process.spawn(async move {
            while let Some(load) = verifications.recv().await {
                sleep(slow_world.up_to(100)).await;
                load.run();
            }
        });
        let incarnation = world.below(usize::MAX) as u64;
        let local = LocalPeer {
            identity: Identity { name, incarnation, ..Identity::default() },
            pools: ["kv", "index_k", "window"].map(String::from).into(),
            journal: Arc::new(Log(world.clone())),
        };
        (Arc::new(Self { process, memory, local, intake }), transfers)
    }
}

fn policy(world: &World, memory: &Memory) -> Policy {
    let drafters = [Speculation::Ngram, Speculation::Mtp, Speculation::Dspark];
    let speculation = drafters.get(world.below(2 * drafters.len())).copied();
    let block = (speculation == Some(Speculation::Dspark))
        .then_some(DraftBlock { tokens: 2, noise_token: 0 });
    let options = Options {
        chunk_tokens: 2 + world.below(8),
        speculation,
        local_prefill_below: world.below(4),
        queue_timeout: QUEUE_TIMEOUT,
        ..Options::for_one_sequence(1, Target::Cpu { ranks: 1, threads: 1 })
    };
    let mut policy = Policy::new(&options, block, &memory.cache);
    if speculation.is_none() && world.chance(0.8) {
        policy.feeds_drawn_tokens = world.chance(0.7);
        policy.steps_in_flight = if policy.feeds_drawn_tokens { 2 } else { 4 };
    }
    match world.defect {
        Some(Defect::SlotsUnbudgeted) => {
            for limit in [&mut policy.all_rooms, &mut policy.one_peer] {
                limit.slots = usize::MAX;
                limit.snapshots = usize::MAX;
            }
        }
        Some(Defect::BudgetWaitUnbounded) => {
            policy.deadlines.disabled =
                vec![Deadline::RoomBudget, Deadline::ShortRoomBudget, Deadline::Drain];
        }
        _ => {}
    }
    policy
}

async fn run(mut step_loop: StepLoop, world: Arc<World>) {
    let slowest_step_ms = [20, 200][world.below(2)];
    loop {
        let patience = match step_loop.turn(drop).unwrap() {
            Turn::Computed => {
                sleep(world.up_to(slowest_step_ms)).await;
                continue;
            }
            Turn::Stopped => return,
            Turn::Blocked => BLOCKED_POLL,
            Turn::Idle if step_loop.load().requests() > 0 => IDLE_POLL,
            Turn::Idle => Duration::MAX,
        };
        step_loop.wait_for_message(patience).await;
    }
}
