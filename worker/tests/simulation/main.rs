//! Runs the daemons' own scheduler, step loop, rooms and cache in a hostile world, on a virtual
//! clock.
//!
//! `SEEDS=N` worlds are run, starting with `FIRST_SEED`. `SEED=N` replays one with its story.
#![allow(clippy::unwrap_used)]

mod client;
mod fabric;
mod memory;
mod model;
mod node;
mod process;
mod tiers;
mod workers;
mod world;

use std::{collections::BTreeMap, ops::Range};

use world::{Defect, Report, simulate};

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().filter(|text| !text.is_empty()).map(|text| text.parse().unwrap())
}

fn chosen_seeds() -> Range<u64> {
    let first = variable("FIRST_SEED").unwrap_or(0);
    first..first + variable("SEEDS").unwrap_or(4000)
}

#[test]
fn no_seed_breaks_a_promise() {
    if let Some(seed) = variable("SEED") {
        let Report { story, violations, .. } = simulate(seed, None);
        story
            .iter()
            .for_each(|(time, event, room)| println!("{time:>12.3?} request {room:?}: {event}"));
        return assert_eq!(violations, [""; 0]);
    }
    let seeds = chosen_seeds().count() as u64;
    let threads = std::thread::available_parallelism().unwrap().get();
    let share = |first: usize| {
        let mut counts = BTreeMap::<&str, u64>::new();
        for seed in chosen_seeds().skip(first).step_by(threads) {
            let Report { story, violations, .. } = simulate(seed, None);
            assert!(violations.is_empty(), "{violations:?}; replay with `make sim SEED={seed}`");
            for (_, event, _) in &story {
                *counts.entry(event).or_default() += 1;
            }
        }
        counts
    };
    let mut counts = BTreeMap::<&str, u64>::new();
    std::thread::scope(|scope| {
        for thread in Vec::from_iter((0..threads).map(|first| scope.spawn(move || share(first)))) {
            thread
                .join()
                .unwrap()
                .into_iter()
                .for_each(|(event, n)| *counts.entry(event).or_default() += n);
        }
    });
    println!("{seeds} seeds: {counts:#?}");
    for event in [
        "verified",
        "repaired",
        "gave up on damage",
        "found the peer silent",
        "withdrawn",
        "a late write landed in quarantine",
        "a write met a closed RMA target",
        "the sender's exit was seen",
        "decode crashed",
        "prefill froze for long",
        "a token stayed on the device",
        "a stalled reader got all its tokens",
        "a stalled reader was cut off",
        "answered while pages were in quarantine",
    ] {
        assert!(counts.get(event).is_some_and(|&count| count > seeds / 100), "{event} is too rare");
    }
}

#[test]
fn a_seed_always_gives_the_same_story() {
    for seed in 0..200 {
        assert_eq!(simulate(seed, None).story, simulate(seed, None).story, "seed {seed}");
    }
    for seed in 0..25 {
        assert_eq!(tiers::simulate(seed, false), tiers::simulate(seed, false), "seed {seed}");
    }
}

#[test]
fn each_known_defect_is_caught() {
    for (defect, symptom) in [
        (Defect::SentinelBeforeFlush, "a write landed after its room's pages were verified"),
        (Defect::IndexKeysUnchecked, client::WRONG_REPLY),
        (Defect::QuarantineEndsOnTimer, "a write landed on pages that had been given back"),
        (Defect::SlotsUnbudgeted, client::HELD_UP),
        (Defect::BudgetWaitUnbounded, client::HELD_UP),
    ] {
        let caught =
            (0..2000).filter(|&seed| simulate(seed, Some(defect)).violations.contains(&symptom));
        let first: Vec<_> = caught.take(3).collect();
        println!("{defect:?} is caught by seeds {first:?}");
        assert_eq!(first.len(), 3, "{defect:?}");
    }
}

#[test]
fn no_seed_makes_a_cache_give_a_wrong_page() {
    let chosen = chosen_seeds().step_by(8);
    let seeds = chosen.clone().count() as u64;
    let mut counts = BTreeMap::<&str, u64>::new();
    for seed in variable("SEED").map_or(chosen, |seed| (seed..seed + 1).step_by(1)) {
        let tiers::Tale { events, violations } = tiers::simulate(seed, false);
        assert!(
            violations.is_empty(),
            "{violations:?} in {events:?}; replay with `make sim SEED={seed}`"
        );
        for event in events {
            *counts.entry(event).or_default() += 1;
        }
    }
    println!("{counts:#?}");
    let hits = [
        "a page came from disk",
        "a page came from host memory",
        "a snapshot was resumed",
        "a room carried a delta",
    ];
    for event in hits.into_iter().chain(tiers::DAMAGE).chain(["index keys were late"]) {
        let is_common = counts.get(event).is_some_and(|&count| count > seeds / 100);
        assert!(is_common || variable("SEED").is_some(), "{event} is too rare");
    }
}

#[test]
fn a_cache_that_does_not_check_its_index_keys_is_caught() {
    assert!(
        (0..1000).any(|seed| tiers::simulate(seed, true).violations.contains(&tiers::WRONG_PAGES))
    );
}
