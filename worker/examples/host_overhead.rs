//! `make bench-host`: what the host spends on a decode step of 80 streams.
//!
//! It takes a decode worker's flags. Run on emulated GPUs that execute nothing, a step costs only
//! the scheduler, the executor and the driver's entry points. The wall clock adds the other ranks'
//! threads and the streams' readers, which may have to share cores with the step loop.

#![allow(clippy::unwrap_used)]

use std::time::Instant;

use baton_engine::{
    Blueprint, Dependencies, Engine, Filter, Generation, Sampling, Tiers, Token, Updates,
};
use baton_service::{Files, Metrics, Sourced};
use futures::{StreamExt, future::join_all};

const STREAMS: usize = 80;
const CONTEXT: u32 = 32_000;
const ROUNDS: usize = 9;
const STEPS_PER_ROUND: usize = 512;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let arguments = Vec::from_iter(std::env::args_os());
    let settings = Sourced::parse(clap::Command::new("host_overhead"), &arguments).unwrap();
    let _metrics = Metrics::install(&[]).unwrap();
    let model = settings.model.find(Files::All).unwrap();
    let options = baton_worker::options(&settings, baton_proto::Role::Decode).unwrap();
    let provision = Blueprint::read(model.path(), options).unwrap().provision().unwrap();
    let dependencies = Dependencies {
        data_plane: None,
        tiers: Tiers::default(),
        cores: None,
        on_damage: Box::new(|damage| panic!("{damage:?}")),
        progress: &mut drop,
    };
    let (engine, tasks) = Engine::start(provision, dependencies).unwrap();
    tokio::spawn(tasks.delivery.run());

    let mut streams = Vec::from_iter((0..STREAMS).map(|number| start(&engine, number)));
    read(&mut streams, STEPS_PER_ROUND).await;
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let began = Instant::now();
        let busy_before = engine_thread_nanoseconds();
        read(&mut streams, STEPS_PER_ROUND).await;
        let busy = engine_thread_nanoseconds() - busy_before;
        rounds.push([busy, began.elapsed().as_nanos()].map(|all| all / STEPS_PER_ROUND as u128));
    }
    for (at, clock) in ["of the step loop's thread", "by the wall clock"].iter().enumerate() {
        rounds.sort_by_key(|round| round[at]);
        let microseconds = rounds[ROUNDS / 2][at] as f64 / 1e3;
        println!("{microseconds:.1} µs {clock}, for a token of each of {STREAMS} streams");
    }
}

/// The streams share their prompt, so that only one has to compute it.
fn start(engine: &Engine, number: usize) -> Updates<Token> {
    let filter = Filter { temperature: 1.0, ..Filter::GREEDY };
    let generation = Generation {
        claim: Default::default(),
        prompt: (0..CONTEXT).collect(),
        generated: Vec::new(),
        cache_salt: String::new(),
        max_tokens: usize::MAX,
        stop_tokens: Vec::new(),
        sampling: Sampling { seed: number as u64, filter, ..Sampling::default() },
    };
    engine.intake().generate(&number.to_string(), generation, None, &[]).unwrap()
}

async fn read(streams: &mut [Updates<Token>], tokens: usize) {
    join_all(streams.iter_mut().map(async |stream| {
        for _ in 0..tokens {
            stream.next().await.unwrap().unwrap();
        }
    }))
    .await;
}

fn engine_thread_nanoseconds() -> u128 {
    let read = |task: &std::path::Path, file| std::fs::read_to_string(task.join(file)).unwrap();
    let mut tasks = std::fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let engine = tasks.find(|task| read(task, "comm") == "engine\n").unwrap();
    read(&engine, "schedstat").split(' ').next().unwrap().parse().unwrap()
}
