//! The cache of one running sequence. It writes nothing itself: it adds its edits to a step's plan.
//!
//! ```text
//!  tokens   0                      computed         scheduled
//!           |                         |                 |
//!  pages    [ sealed ][ sealed ][ open     ][ open         ][ open ]
//!           shared, with CRCs   a step in flight may write   held for tokens to come
//! ```

use std::{collections::VecDeque, mem, ops::Range, sync::Arc};

use baton_kernels::Edit;
use baton_prefix::Key;

use super::{
    KvCache, Name, Reserved, Sealed, Verified, kv_cache::Block, layout::Kind,
    pending::PendingPrefix,
};
use crate::executor::StepPlan;

pub struct BlockTable {
    /// The ids of the sealed pages and then of the open ones, as the kernels take them.
    page_ids: Vec<u32>,
    sealed: Vec<Sealed>,
    open: VecDeque<Block>,
    state: Block,
    computed: usize,
    scheduled: usize,
    /// The state is wrong before this position, since tokens have skipped the upper layers.
    exact_from: usize,
    /// The pages before this one hold nothing of an earlier request.
    clean_pages: usize,
    /// Whether the state still holds an earlier request's.
    has_stale_state: bool,
    prompt_keys: Arc<[Key]>,
    last_sealed_key: Key,
    allocation_number: u64,
    /// Until the prompt's whole pages are cached.
    pending: Option<PendingPrefix>,
    /// The block that is held for the snapshot after the prompt's whole pages.
    prompt_snapshot_block: Option<Block>,
    prompt_snapshot: Option<Sealed>,
    /// The snapshot at a reply's last whole page. It is cached only when no later one will come.
    reply_snapshot: Option<(Name, Sealed)>,
}

/// One sequence's part of a step in flight, with the blocks that only that step uses.
pub struct Scheduled {
    /// The sequence's length after the step.
    pub end: usize,
    /// Where its CRCs lie in the step's output: those of its pages, then those of its snapshot.
    page_checksums: Range<usize>,
    snapshot: Option<Block>,
}

impl From<Reserved> for BlockTable {
    fn from(reserved: Reserved) -> Self {
        let Reserved {
            need,
            allocation_number,
            pending,
            prefix,
            resumed,
            pages,
            snapshot,
            state,
            ..
        } = reserved;
        let tokens = prefix.len() * state.cache.layout().page_tokens();
        let page_ids = prefix.iter().map(|page| &*page.block).chain(&pages).map(|page| page.id);
        Self {
            page_ids: page_ids.collect(),
            computed: tokens,
            scheduled: tokens,
            exact_from: 0,
            clean_pages: prefix.len(),
            has_stale_state: resumed.is_none(),
            last_sealed_key: prefix.len().checked_sub(1).map_or(need.root, |last| need.keys[last]),
            pending: pending.filter(|_| prefix.len() < need.keys.len()),
            prompt_snapshot: resumed.filter(|_| prefix.len() == need.keys.len()),
            sealed: prefix,
            open: pages.into(),
            state,
            prompt_keys: need.keys,
            allocation_number,
            prompt_snapshot_block: snapshot,
            reply_snapshot: None,
        }
    }
}

impl From<Verified> for BlockTable {
    fn from(Verified { pages, checksums }: Verified) -> Self {
        let tokens = pages.need.tokens;
        let mut table = Self::from(pages);
        let mut checksums = checksums.into_iter();
        table.seal_pages(table.prompt_keys.len(), &[], &mut checksums);
        let mut checksums = checksums.skip(table.open.iter().flat_map(Block::extents).count());
        if let Some(block) = table.prompt_snapshot_block.take() {
            let snapshot = Sealed::with(block, &mut checksums);
            snapshot.publish(table.snapshot_name(), table.allocation_number);
        }
        Self {
            computed: tokens,
            scheduled: tokens,
            clean_pages: table.page_ids.len(),
            has_stale_state: false,
            pending: None,
            ..table
        }
    }
}

impl BlockTable {
    /// The tokens whose steps have ended.
    pub fn computed(&self) -> usize {
        self.computed
    }

    /// Those, and the tokens of the steps in flight.
    pub fn scheduled(&self) -> usize {
        self.scheduled
    }

    pub fn sealed(&self) -> &[Sealed] {
        &self.sealed
    }

    /// Which copy of the per-request state is this sequence's.
    pub fn slot(&self) -> u32 {
        self.state.id
    }

    pub fn page_ids(&self) -> &[u32] {
        &self.page_ids
    }

    pub(super) fn prompt_keys(&self) -> Arc<[Key]> {
        self.prompt_keys.clone()
    }

    pub(super) fn cache(&self) -> &KvCache {
        &self.state.cache
    }

    fn page_tokens(&self) -> usize {
        self.cache().layout().page_tokens()
    }

    /// How many of the next tokens may skip the upper layers. A snapshot is due before any logits.
    pub fn tokens_before_tail(&self) -> usize {
        let tail_start = || {
            let tail = self.cache().layout().tail_tokens()?;
            (self.pending.as_ref()?.next_snapshot()? * self.page_tokens()).checked_sub(tail)
        };
        tail_start().unwrap_or(0).saturating_sub(self.scheduled)
    }

    /// How many tokens the next step may add: it must end where a tail begins or a snapshot is due.
    pub fn step_limit(&self) -> usize {
        if let tokens @ 1.. = self.tokens_before_tail() {
            return tokens;
        }
        if !self.cache().layout().has_state() {
            return usize::MAX;
        }
        let stop = self.pending.as_ref().and_then(PendingPrefix::next_snapshot);
        let page_tokens = self.page_tokens();
        stop.unwrap_or(self.scheduled / page_tokens + 1) * page_tokens - self.scheduled
    }

    /// Takes pages for `more` tokens after the scheduled ones, and says whether the cache had them.
    pub fn grow(&mut self, more: usize) -> bool {
        while self.page_ids.len() * self.page_tokens() < self.scheduled + more {
            let Some(page) = self.cache().take(Kind::Page, self.page_ids.len()) else {
                return false;
            };
            self.page_ids.push(page.id);
            self.open.push_back(page);
        }
        true
    }

    /// Wipes what an earlier request left wherever the next `more` tokens go, so that it cannot
    /// travel in this one's unused rows.
    pub fn clean(&mut self, more: usize, edits: &mut Vec<Edit>) {
        if mem::take(&mut self.has_stale_state) {
            edits.extend(self.state.blanking());
        }
        while self.clean_pages * self.page_tokens() < self.scheduled + more {
            edits.extend(self.open[self.clean_pages - self.sealed.len()].blanking());
            self.clean_pages += 1;
        }
    }

    /// Adds to `plan` all that goes with the next `more` tokens, for which it must have grown.
    pub fn schedule(&mut self, more: usize, plan: &mut StepPlan) -> Scheduled {
        self.clean(more, &mut plan.before);
        let page_tokens = self.page_tokens();
        let filled = self.scheduled / page_tokens..(self.scheduled + more) / page_tokens;
        if self.tokens_before_tail() > 0 {
            let tail = self.cache().layout().tail_tokens().unwrap_or(0);
            self.exact_from = self.scheduled + more + tail;
        }
        self.scheduled += more;
        let first_checksum = plan.seal.len();
        for page in filled.clone() {
            plan.seal.extend(self.open[page - self.sealed.len()].ranges());
        }
        let page_checksums = first_checksum..plan.seal.len();
        let snapshot = if filled.is_empty() { None } else { self.snapshot_block(filled.end) };
        if let Some(snapshot) = &snapshot {
            plan.after.extend(self.state.copying_to(snapshot));
            plan.seal.extend(snapshot.ranges());
        }
        Scheduled { end: self.scheduled, page_checksums, snapshot }
    }

    /// A block for the state after `pages`, if a snapshot is due there. Only the prompt's last one
    /// is certain; another is left out if all blocks are in use, or it was asked for too late.
    fn snapshot_block(&mut self, pages: usize) -> Option<Block> {
        let is_asked_for = self.pending.as_ref().is_some_and(|own| own.schedule(pages));
        let is_due =
            (is_asked_for || pages > self.prompt_keys.len()) && self.scheduled >= self.exact_from;
        let is_at_page_end = self.scheduled.is_multiple_of(self.page_tokens());
        if !(is_due && is_at_page_end && self.cache().layout().has_state()) {
            return None;
        }
        let held = self.prompt_snapshot_block.take_if(|_| pages == self.prompt_keys.len());
        held.or_else(|| self.cache().take(Kind::Snapshot, pages)).or_else(|| {
            self.reply_snapshot = None;
            self.cache().take(Kind::Snapshot, pages)
        })
    }

    /// Ends the oldest step in flight, and caches what it filled. `tokens` are the sequence from
    /// its start, as far as the step was right, and `checksums` are all those of the step's output.
    pub fn commit(&mut self, step: Scheduled, tokens: &[u32], checksums: &[u32]) {
        let is_rejected = tokens.len() < step.end;
        self.computed = tokens.len();
        if is_rejected {
            // The rejected tokens' rows of a page are written again before they are read.
            self.scheduled = self.computed;
        }
        if step.page_checksums.is_empty() {
            return;
        }
        let mut own = checksums.iter().copied().skip(step.page_checksums.start);
        let sealed_before = self.sealed.len();
        self.seal_pages(self.computed / self.page_tokens(), tokens, &mut own);
        for &id in &self.page_ids[sealed_before..self.sealed.len()] {
            self.cache().0.bookkeeping.lock()[Kind::Page].mark_computed_here(id);
        }
        if let Some(block) = step.snapshot.filter(|_| !is_rejected) {
            self.keep_snapshot(Sealed::with(block, &mut own));
        }
        if let Some(pending) = &self.pending {
            pending.publish(self.sealed.len());
        }
        self.pending.take_if(|_| self.sealed.len() >= self.prompt_keys.len());
    }

    /// Seals and caches pages until there are `count`. `tokens` are needed only past the prompt.
    fn seal_pages(
        &mut self,
        count: usize,
        tokens: &[u32],
        checksums: &mut impl Iterator<Item = u32>,
    ) {
        let page_tokens = self.page_tokens();
        for ordinal in self.sealed.len()..count {
            let Some(block) = self.open.pop_front() else { return };
            self.last_sealed_key = match self.prompt_keys.get(ordinal) {
                Some(&key) => key,
                None => self.last_sealed_key.then(&tokens[ordinal * page_tokens..][..page_tokens]),
            };
            let page = Sealed::with(block, checksums);
            page.publish(Name::page(self.last_sealed_key, ordinal), self.allocation_number);
            self.sealed.push(page);
        }
    }

    fn snapshot_name(&self) -> Name {
        Name::snapshot(self.last_sealed_key, self.sealed.len())
    }

    fn keep_snapshot(&mut self, snapshot: Sealed) {
        let name = self.snapshot_name();
        if self.sealed.len() > self.prompt_keys.len() {
            self.reply_snapshot = Some((name, snapshot));
        } else {
            snapshot.publish(name, self.allocation_number);
            self.prompt_snapshot =
                Some(snapshot).filter(|_| self.sealed.len() == self.prompt_keys.len());
        }
    }

    /// Caches a reply's last snapshot. The sequence must take no further step.
    pub fn publish_last_snapshot(&mut self) {
        if let Some((name, snapshot)) = self.reply_snapshot.take() {
            snapshot.publish(name, self.allocation_number);
        }
    }

    /// Lets go of the prompt's snapshot, which only [`freeze`](Self::freeze) needs.
    pub fn will_not_freeze(&mut self) {
        self.prompt_snapshot = None;
    }

    /// Has `plan`, which holds the sequence's last tokens, also seal what [`freeze`](Self::freeze)
    /// gives. Returns where those CRCs will begin in the step's output.
    pub fn schedule_freeze(&self, plan: &mut StepPlan) -> usize {
        let first_checksum = plan.seal.len();
        let unfinished = self.open.get(self.scheduled / self.page_tokens() - self.sealed.len());
        plan.seal.extend(unfinished.into_iter().chain([&self.state]).flat_map(Block::ranges));
        first_checksum
    }

    /// Ends a prompt. Gives its unfinished page, its snapshot and its state, in a manifest's order.
    /// Without `checksums` no step has run, and the state is a verified copy of the snapshot.
    pub fn freeze(mut self, checksums: Option<&[u32]>) -> Vec<Sealed> {
        let of_snapshot = self.prompt_snapshot.as_ref().map(|snapshot| &*snapshot.checksums);
        let mut checksums = checksums.or(of_snapshot).unwrap_or_default().iter().copied();
        let unfinished = self.open.pop_front().map(|page| Sealed::with(page, &mut checksums));
        let state = Sealed::with(self.state, &mut checksums);
        unfinished.into_iter().chain(self.prompt_snapshot).chain([state]).collect()
    }
}
