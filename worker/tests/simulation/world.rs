//! One seed's world: its weather, its course of events and its final accounts.

use std::{sync::Arc, time::Duration};

use baton_transfer::audit::{Journal, Outcome, Record, Rooms};
use parking_lot::Mutex;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tokio::time::{Instant, sleep, timeout};

use crate::nodes::{Decode, Prefill};

const REQUESTS: u32 = 10;
/// Longer than any chain of delays and deadlines.
const SETTLING: Duration = Duration::from_secs(600);

/// A mistake that is put between the room code and the world, to show that it would be noticed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    SentinelBeforeFlush,
    IndexKeysUnchecked,
    QuarantineEndsOnTimer,
}

/// The chance of each fault, per packet or frame. Many worlds lack any given one.
pub struct Weather {
    pub long_delay: f64,
    pub loss: f64,
    pub duplication: f64,
    pub bit_flip: f64,
    pub broken_line: f64,
}

pub struct World {
    pub defect: Option<Defect>,
    pub weather: Weather,
    began: Instant,
    random: Mutex<ChaCha8Rng>,
    report: Mutex<Report>,
}

#[derive(Default)]
pub struct Report {
    /// When, what, and to which request.
    pub story: Vec<(Duration, &'static str, Option<u32>)>,
    pub violations: Vec<&'static str>,
    rooms: Rooms,
    used_rooms: usize,
}

pub fn simulate(seed: u64, defect: Option<Defect>) -> Report {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut rate =
            |most: f64| if random.random() { random.random_range(0.0..most) } else { 0.0 };
        let weather = Weather {
            long_delay: rate(0.05),
            loss: rate(0.1),
            duplication: rate(0.2),
            bit_flip: rate(0.2),
            broken_line: rate(0.03),
        };
        let (began, random, report) = (Instant::now(), random.into(), Mutex::default());
        let world = Arc::new(World { defect, weather, began, random, report });
        world.run().await;
        std::mem::take(&mut *world.report.lock())
    })
}

impl World {
    async fn run(self: &Arc<Self>) {
        let mut decode = Decode::start(self);
        let mut prefills = [0, 1].map(|place| Prefill::start(self, place, self.chance(0.5)));
        let (upheaval, mut requests) = (self.below(3) as f64 * 0.2, Vec::new());
        for request in 0..REQUESTS {
            let patience = self.chance(upheaval / 2.0).then(|| self.up_to(1500));
            requests.push(decode.request(request, prefills[self.below(2)].clone(), patience));
            sleep(self.up_to(if self.chance(0.3) { 6000 } else { 300 })).await;
            let prefill = &mut prefills[self.below(2)];
            match self.chance(upheaval).then(|| self.below(8)) {
                Some(0) => decode = decode.crash_and_restart(),
                Some(1) => decode.process.freeze(self, "decode froze"),
                Some(2..=3) => *prefill = prefill.crash_and_restart(),
                Some(4..=5) => prefill.process.freeze(self, "prefill froze"),
                Some(_) => prefill.partition(),
                None => {}
            }
        }
        let ended = timeout(SETTLING, futures::future::join_all(requests)).await;
        self.require(ended.is_ok(), "a request hangs");
        sleep(SETTLING).await;

        for prefill in &prefills {
            self.require(prefill.memory.is_all_free(), "prefill has leaked pages");
            // A writer that shares memory and cannot be heard is fenced only by its exit.
            if prefill.may_be_unheard() {
                prefill.crash_and_restart();
            }
        }
        sleep(Duration::from_secs(1)).await;
        self.require(decode.memory.is_all_free(), "decode has leaked pages");
        self.check_audit(upheaval == 0.0);
    }

    fn check_audit(&self, without_upheaval: bool) {
        let report = self.report.lock();
        let (summary, used_rooms) = (report.rooms.summary(), report.used_rooms);
        drop(report);
        self.require(summary.mismatched == 0, "the audit log's sides disagree");
        self.require(
            summary.matched + summary.repaired >= used_rooms,
            "a used room is not in the log",
        );
        let Weather { long_delay, loss, bit_flip, broken_line, .. } = self.weather;
        if without_upheaval && long_delay + loss + bit_flip + broken_line == 0.0 {
            self.require(summary.matched == REQUESTS as usize, "a room failed in a calm world");
        }
    }

    pub fn chance(&self, probability: f64) -> bool {
        self.random.lock().random_bool(probability)
    }

    pub fn below(&self, limit: usize) -> usize {
        self.random.lock().random_range(0..limit)
    }

    pub fn up_to(&self, milliseconds: usize) -> Duration {
        Duration::from_millis(self.below(milliseconds) as u64)
    }

    /// How long one packet or frame is under way.
    pub fn delay(&self) -> Duration {
        self.up_to(if self.chance(self.weather.long_delay) { 20_000 } else { 60 })
    }

    pub fn flip_a_bit(&self, bytes: &mut [u8]) {
        bytes[self.below(bytes.len())] ^= 1 << self.below(8);
    }

    pub fn tell(&self, event: &'static str, request: Option<u32>) {
        self.report.lock().story.push((self.began.elapsed(), event, request));
    }

    pub fn require(&self, holds: bool, violation: &'static str) {
        if !holds {
            self.tell(violation, None);
            self.report.lock().violations.push(violation);
        }
    }

    pub fn note_use(&self) {
        self.report.lock().used_rooms += 1;
    }
}

pub struct Log(pub Arc<World>);

impl Journal for Log {
    fn write(&self, record: &Record) {
        if record.outcome != Outcome::Aborted {
            self.0.tell(record.outcome.name(), record.request_id.parse().ok());
        }
        self.0.report.lock().rooms.add(record.clone());
    }
}
