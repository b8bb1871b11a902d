//! Who gets what: the limits of rooms and of one request, a step's token budget, and the victim of
//! a preemption. Among equals, requests rank by arrival, which is the order of their ids.

use std::{cmp::Reverse, collections::BTreeMap, time::Instant};

use baton_kernels::Bucket;

use super::{
    Deadlines, Goal, Phase, Request, RequestId,
    fairness::{Fairness, holdings},
};
use crate::{Claim, KvCache, Options, Speculation, cache::Blocks, drafter::DraftBlock};

/// A prompt that overflows from prefill holds up replies, so its steps are this much smaller.
const OVERFLOW_DIVISOR: usize = 4;

#[derive(Clone, Debug)]
pub struct Policy {
    /// The most prompt tokens in one step.
    pub chunk_tokens: usize,
    pub speculation: Option<Speculation>,
    /// DSpark's block. An MTP block and n-grams have none.
    pub draft_block: Option<DraftBlock>,
    /// The rows of logits that a step has beyond one for each slot.
    pub draft_rows: usize,
    pub steps_in_flight: usize,
    /// Whether a step may take a token that the step before it has yet to draw. Its draws then
    /// wait for that step's output.
    pub feeds_drawn_tokens: bool,
    /// Whether the model has host tables.
    pub fetches_rows: bool,
    /// A prompt that lacks fewer tokens than this gets no room.
    pub local_prefill_below: usize,
    pub deadlines: Deadlines,
    pub capacity: Blocks,
    /// What the rooms of all peers, and those of one, may pin.
    pub all_rooms: Blocks,
    pub one_peer: Blocks,
}

/// How many tokens each request may feed in a step.
pub(super) struct Shares {
    pub tokens: Vec<(RequestId, usize)>,
    /// The rows of logits that are left when each of them has those that it needs.
    spare_rows: usize,
}

struct Prompt<'a> {
    id: RequestId,
    claim: &'a Claim,
    scheduled: usize,
    unscheduled: usize,
    wanted: usize,
    share: usize,
}

impl Policy {
    pub fn new(options: &Options, draft_block: Option<DraftBlock>, cache: &KvCache) -> Self {
        let capacity = cache.capacity();
        // A worker with one block of a kind could otherwise open no room at all.
        let all_but = |count: usize, share: usize| (count - count.div_ceil(share)).max(1);
        let Blocks { pages, slots, snapshots } = capacity;
        Self {
            chunk_tokens: options.chunk_tokens,
            speculation: options.speculation,
            draft_block,
            draft_rows: options.draft_rows(),
            steps_in_flight: options.steps_in_flight(),
            feeds_drawn_tokens: options.feeds_drawn_tokens(),
            fetches_rows: options.fetches_rows,
            local_prefill_below: options.local_prefill_below.max(1),
            deadlines: Deadlines::new(options.queue_timeout),
            capacity,
            all_rooms: Blocks {
                pages: all_but(pages, 8),
                slots: all_but(slots, 8),
                snapshots: all_but(snapshots, 8),
            },
            one_peer: Blocks {
                pages: pages.div_ceil(2),
                slots: all_but(slots, 4),
                snapshots: snapshots.div_ceil(2),
            },
        }
    }

    /// A room that is larger than its peer's whole share counts as three quarters of that share, so
    /// that it can open and short prompts can still pass it.
    pub(super) fn charge_to_peer(&self, room: Blocks) -> Blocks {
        let share = self.one_peer.pages;
        if room.pages > share { Blocks { pages: share - share / 4, ..room } } else { room }
    }

    /// Each slot can have a load, and as many withdrawn ones may wait behind a slow disk.
    pub fn most_tier_loads(&self) -> usize {
        2 * self.capacity.slots
    }

    /// The last slots are not for the further choices of a request that has one running.
    pub(super) fn slots_kept_for_others(&self) -> usize {
        self.capacity.slots.div_ceil(4)
    }

    /// How many tokens each request may feed in the next step. A reply's one rides along, unless
    /// its key has more than its share. Prompts share the chunk as [`Self::share_chunk`] says.
    /// Background requests get what is left, and nothing while another request is queued.
    pub(super) fn share_tokens(
        &self,
        requests: &BTreeMap<RequestId, Request>,
        fairness: &Fairness,
        now: Instant,
    ) -> Shares {
        let mut shares = Vec::with_capacity(self.capacity.slots);
        let mut prompts = Vec::new();
        let feeders = requests.values().filter(|request| request.feedable() > 0).count();
        let mut spare_rows = self.capacity.slots.saturating_sub(feeders);
        let mut is_one_queued = false;
        for (&id, request) in requests {
            is_one_queued |= !id.is_background() && request.is_ready_for_blocks();
            let fetched = request.fetches.ready.unwrap_or(usize::MAX);
            match (&request.phase, request.feedable()) {
                (_, 0) => {}
                _ if fetched == 0 => {}
                _ if id.is_background() && is_one_queued => {}
                (Phase::Prefill(table), unscheduled) => {
                    let mut wanted =
                        unscheduled.min(table.step_limit()).min(self.chunk_tokens).min(fetched);
                    if let Goal::Scores(scorer) = &request.goal {
                        let rows = scorer.rows_among(table.scheduled()..table.scheduled() + wanted);
                        let granted = rows.min(1 + spare_rows);
                        wanted -= rows - granted;
                        spare_rows -= granted.saturating_sub(1);
                    }
                    prompts.push(Prompt {
                        id,
                        claim: &request.claim,
                        scheduled: table.scheduled(),
                        unscheduled,
                        wanted,
                        share: 0,
                    });
                }
                _ => shares.push((id, 1)),
            }
        }
        fairness.thin(&mut shares, requests);
        let holds_up =
            |claim: &Claim| shares.iter().any(|(id, _)| requests[id].claim.key != claim.key);
        prompts.retain(|own| !(fairness.rests(own.claim, now) && holds_up(own.claim)));
        prompts.sort_by_cached_key(|own| fairness.standing(own.id, own.claim, 0));
        let has_overflow = prompts.iter().any(|own| requests[&own.id].has_overflowed);
        let divisor = if has_overflow { OVERFLOW_DIVISOR } else { 1 };
        Self::share_chunk(self.chunk_tokens.div_ceil(divisor), &mut prompts);
        shares.extend(prompts.iter().filter(|own| own.share > 0).map(|own| (own.id, own.share)));
        Shares { tokens: shares, spare_rows }
    }

    /// The leaders are the prompts with the first one's key and priority. A quarter of the chunk goes
    /// to the oldest, and the rest to those with the least left. Each other key may add as much
    /// again.
    fn share_chunk(chunk: usize, prompts: &mut [Prompt]) {
        let Some(first) = prompts.first().map(|own| own.claim) else { return };
        let leads = |own: &&Prompt| {
            !own.id.is_background()
                && (&own.claim.key, own.claim.priority) == (&first.key, first.priority)
        };
        let (leaders, others) = prompts.split_at_mut(prompts.iter().take_while(leads).count());
        let give = |prompt: &mut Prompt, most: usize| {
            let more = (prompt.wanted - prompt.share).min(most);
            prompt.share += more;
            more
        };
        let mut nearest = Vec::from_iter(leaders.iter_mut());
        // Among prompts with about as much left, the longest pins the most pages while it waits.
        nearest.sort_by_key(|prompt| (prompt.unscheduled.ilog(4), Reverse(prompt.scheduled)));
        let most = chunk - chunk.div_ceil(4);
        let given = nearest.into_iter().fold(0, |given, prompt| given + give(prompt, most - given));
        let mut left = chunk - given;
        for prompt in leaders {
            left -= give(prompt, left);
        }
        if others.first().is_some_and(|own| !own.id.is_background()) {
            let keys = others.chunk_by(|a, b| a.claim.key == b.claim.key).count();
            left = left.min(keys * (chunk - left));
        }
        for prompt in others {
            left -= give(prompt, left);
        }
    }

    /// How many draft tokens a step of these shares may add. They keep it within the rows that
    /// have logits and a CUDA graph.
    pub(super) fn draft_tokens(&self, shares: &Shares) -> usize {
        if self.draft_rows == 0 {
            return 0;
        }
        let tokens: usize = shares.tokens.iter().map(|&(_, share)| share).sum();
        let in_graph = self.logit_rows().checked_sub(tokens).unwrap_or(usize::MAX);
        in_graph.min(shares.spare_rows + self.draft_rows)
    }

    pub(super) fn has_drafter(&self) -> bool {
        self.draft_rows > 0
            && matches!(self.speculation, Some(Speculation::Mtp | Speculation::Dspark))
    }

    /// How many replies one pass of the model's drafter can serve.
    pub(super) fn most_drafting(&self) -> usize {
        let blocks = |block: DraftBlock| self.logit_rows().min(Bucket::MOST_ROWS) / block.tokens;
        self.draft_block.map_or(self.capacity.slots, blocks)
    }

    fn logit_rows(&self) -> usize {
        self.capacity.slots + self.draft_rows
    }
}

/// Who gives up its blocks when a reply needs a page and there is none: a request whose reader has
/// stalled, or else the youngest of the worst class, of the key that holds most for its weight.
pub fn victim(requests: &BTreeMap<RequestId, Request>) -> Option<RequestId> {
    let held = holdings(requests);
    let eligible = requests.iter().filter(|(_, request)| request.holds_blocks());
    let worst = eligible.max_by_key(|&(id, Request { claim, phase, .. })| {
        (
            matches!(phase, Phase::Paused(_)),
            id.is_background(),
            claim.class,
            held(claim, 0),
            claim.priority,
            id,
        )
    });
    worst.map(|(&id, _)| id)
}
