//! One request, which checks that its reply is right and that nobody holds it up.

use std::{sync::Arc, time::Duration};

use baton_engine::{Generation, RequestError, Sampling, Token, TokenMask, Updates};
use futures::StreamExt;
use tokio::time::{sleep, timeout};

use crate::{
    model::{NoRepeats, PAGE_TOKENS, VOCABULARY, expected_reply},
    node::Node,
    world::World,
};

pub const WRONG_REPLY: &str = "a reply differs from an undisturbed run";
pub const HELD_UP: &str = "a request that fits was not answered in time";

const LONGEST_PROMPT: usize = 20;
const LONGEST_REPLY: usize = 12;
pub const LONGEST_PAGES: usize = (LONGEST_PROMPT + LONGEST_REPLY) / PAGE_TOKENS;
/// How long a request may wait in all, while its pages would fit beside the quarantined ones.
const LIVENESS_BOUND: Duration = Duration::from_secs(100);
const LIVENESS_TICK: Duration = Duration::from_secs(5);

pub struct Client {
    world: Arc<World>,
    number: u32,
    generation: Generation,
    is_constrained: bool,
    peers: Vec<String>,
    /// It hangs up after this.
    patience: Duration,
    /// It reads nothing for this long.
    stall: Option<Duration>,
}

impl Client {
    pub fn new(world: &Arc<World>, number: u32, first_peer: usize, upheaval: f64) -> Self {
        // Most pages are of one kind, so that prompts share prefixes and drafts find matches.
        let page = |_| [world.below(6).saturating_sub(2) as u32; PAGE_TOKENS];
        let prompt = (0..).flat_map(page).take(1 + world.below(LONGEST_PROMPT)).collect();
        let presence_penalty = if world.chance(0.3) { 1.0 } else { 0.0 };
        // A client that may pause others gets past some of the planted defects.
        let turn = if world.defect.is_none() { number } else { 2 };
        let class = i32::from(turn.is_multiple_of(7));
        let key = ["first", "second", "first"][turn as usize % 3].into();
        let generation = Generation {
            claim: baton_engine::Claim { key, class, priority: class, ..Default::default() },
            prompt,
            generated: Vec::new(),
            cache_salt: String::new(),
            max_tokens: 1 + world.below(LONGEST_REPLY),
            stop_tokens: Vec::from_iter(world.chance(0.3).then_some(VOCABULARY - 1)),
            sampling: Sampling { presence_penalty, ..Sampling::default() },
        };
        let peers = [first_peer, 1 - first_peer].into_iter().take(1 + world.below(2));
        let hangs_up = world.chance(upheaval / 2.0);
        Self {
            world: world.clone(),
            number,
            generation,
            is_constrained: world.chance(0.3),
            peers: peers.map(|place| place.to_string()).collect(),
            patience: if hangs_up { world.up_to(1500) } else { Duration::MAX },
            stall: world.chance(0.05).then(|| world.up_to(150_000)),
        }
    }

    pub async fn run(self, decode: Arc<Node>) {
        let mask = self.is_constrained.then(|| TokenMask::new(Box::new(NoRepeats::default())));
        // Some requests are choices of one completion.
        let id = if self.number.is_multiple_of(3) { 0 } else { self.number }.to_string();
        let generation = self.generation.clone();
        let updates =
            decode.intake.generate(&id, generation, mask.map(Result::unwrap), &self.peers);
        if timeout(self.patience, self.read(updates.unwrap(), &decode)).await.is_err() {
            self.tell("withdrawn");
        }
    }

    async fn read(&self, updates: Updates<Token>, decode: &Node) {
        sleep(self.stall.unwrap_or_default()).await;
        let results: Vec<_> = tokio::select! {
            biased;
            results = updates.collect() => results,
            () = self.overdue(decode) => return self.world.require(false, HELD_UP),
        };
        let expected = expected_reply(&self.generation, self.is_constrained);
        let tokens = Vec::from_iter(results.iter().flatten().map(|token| token.sampled.token));
        self.world.require(expected.starts_with(&tokens), WRONG_REPLY);
        match results.last().unwrap() {
            Ok(_) => {
                self.world.require(tokens == expected, WRONG_REPLY);
                if self.stall.is_some() {
                    self.tell("a stalled reader got all its tokens");
                }
                if decode.memory.cache.usage().quarantined > 0 {
                    self.tell("answered while pages were in quarantine");
                }
            }
            Err(RequestError::Unread(_)) if self.stall.is_some() => {
                self.tell("a stalled reader was cut off");
            }
            // Had it fitted for most of that time, it would have been overdue.
            Err(RequestError::QueueTimeout(_)) => self.tell("did not fit beside the quarantine"),
            Err(_) => self.world.require(false, "a request failed"),
        }
    }

    /// It runs in the decode worker's process, so a freeze of that counts as one tick at most.
    async fn overdue(&self, decode: &Node) {
        let tokens = self.generation.prompt.len() + self.generation.max_tokens;
        let mut waited = Duration::ZERO;
        while waited < LIVENESS_BOUND {
            sleep(LIVENESS_TICK).await;
            let usage = decode.memory.cache.usage();
            if tokens.div_ceil(PAGE_TOKENS) <= usage.total - usage.quarantined {
                waited += LIVENESS_TICK;
            }
        }
    }

    fn tell(&self, event: &'static str) {
        self.world.tell(event, Some(self.number));
    }
}
