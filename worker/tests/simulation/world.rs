//! One seed's world: its weather, its course of events and its final accounts.

use std::{sync::Arc, time::Duration};

use baton_transfer::audit::{Journal, Outcome, Record, Rooms};
use parking_lot::Mutex;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    client::Client,
    node::Node,
    workers::{Decode, Prefill},
};

const REQUESTS: u32 = 10;
/// Longer than any chain of delays and deadlines.
const SETTLING: Duration = Duration::from_secs(1000);
/// Far longer than a request may be held up.
const LONG_FREEZE: Duration = Duration::from_secs(400);

/// A mistake that is planted, to show that it would be noticed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    SentinelBeforeFlush,
    IndexKeysUnchecked,
    QuarantineEndsOnTimer,
    /// The budget counts only pages.
    SlotsUnbudgeted,
    /// A prompt waits for the budget without a deadline, and only silence shuns a peer.
    BudgetWaitUnbounded,
}

/// The chance of each fault, per packet or frame. Many worlds lack any given one.
pub struct Weather {
    pub long_delay: f64,
    pub loss: f64,
    pub duplication: f64,
    pub bit_flip: f64,
    pub broken_stream: f64,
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
    failed_rooms: usize,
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
            broken_stream: rate(0.03),
        };
        let began = Instant::now();
        let random = random.into();
        let report = Mutex::default();
        let world = Arc::new(World { defect, weather, began, random, report });
        world.run().await;
        std::mem::take(&mut *world.report.lock())
    })
}

impl World {
    async fn run(self: &Arc<Self>) {
        let prefills = [0, 1].map(|place| Prefill::start(self, place, self.chance(0.5)));
        let prefills = Arc::new(Mutex::new(prefills));
        let mut decode = Decode::start(self, &prefills);
        let upheaval = self.below(3) as f64 * 0.2;
        // In a burst, all requests come at once and prefer one peer, which fills its budget.
        let is_burst = self.chance(0.25);
        let mut requests = Vec::new();
        for request in 0..REQUESTS {
            let first_peer = if is_burst { 0 } else { self.below(2) };
            let client = Client::new(self, request, first_peer, upheaval);
            requests.push(decode.node.process.spawn(client.run(decode.node.clone())));
            let longest_gap_ms = match (is_burst, self.chance(0.3)) {
                (true, _) => 40,
                (false, false) => 300,
                (false, true) => 6000,
            };
            sleep(self.up_to(longest_gap_ms)).await;
            let place = self.below(2);
            let prefill = prefills.lock()[place].clone();
            match self.chance(upheaval).then(|| self.below(9)) {
                Some(0) => decode = decode.crash_and_restart(),
                Some(1) => self.freeze(&decode.node, "decode froze", self.up_to(25_000)),
                Some(2..=3) => prefills.lock()[place] = prefill.crash_and_restart(),
                Some(4) => self.freeze(&prefill.node, "prefill froze", self.up_to(25_000)),
                Some(5..=6) => self.freeze(&prefill.node, "prefill froze for long", LONG_FREEZE),
                Some(_) => prefill.partition(),
                None => {}
            }
        }
        let ended = timeout(SETTLING, futures::future::join_all(requests)).await;
        self.require(ended.is_ok(), "a request hangs");
        sleep(SETTLING).await;

        let prefills = prefills.lock().clone();
        for prefill in prefills {
            self.require(prefill.node.memory.is_all_free(), "prefill has leaked blocks");
            // A writer that shares memory and cannot be heard is fenced only by its exit.
            if prefill.may_be_unheard() {
                prefill.node.process.crash();
            }
        }
        sleep(Duration::from_secs(1)).await;
        self.require(decode.node.memory.is_all_free(), "decode has leaked blocks");
        self.check_audit(upheaval == 0.0);
    }

    fn freeze(&self, node: &Node, event: &'static str, time: Duration) {
        self.tell(event, None);
        node.process.freeze(time);
    }

    fn check_audit(&self, without_upheaval: bool) {
        let report = self.report.lock();
        let summary = report.rooms.summary();
        let Report { used_rooms, failed_rooms, .. } = *report;
        drop(report);
        self.require(summary.mismatched == 0, "the audit log's sides disagree");
        let logged = summary.matched + summary.repaired;
        self.require(logged >= used_rooms, "a used room is not in the log");
        let Weather { long_delay, loss, bit_flip, broken_stream, .. } = self.weather;
        if without_upheaval && long_delay + loss + bit_flip + broken_stream == 0.0 {
            self.require(failed_rooms + summary.repaired == 0, "a room failed in a calm world");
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

    pub fn note_room(&self, failure: Option<&'static str>) {
        match failure {
            None => self.report.lock().used_rooms += 1,
            Some(event) => {
                self.tell(event, None);
                self.report.lock().failed_rooms += 1;
            }
        }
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
