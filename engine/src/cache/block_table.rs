//! The cache of one running sequence.

use std::{collections::VecDeque, sync::Arc};

use baton_prefix::Key;

use super::{
    KvCache, Name, Reserved, Sealed, Verified, kv_cache::Block, layout::Kind,
    pending::PendingPrefix,
};

pub struct BlockTable {
    sealed: Vec<Sealed>,
    /// The page being filled, then any that are held for tokens to come.
    open: VecDeque<Block>,
    state: Block,
    tokens: usize,
    /// Those of the prompt's whole pages, and that of the last sealed page.
    keys: Arc<[Key]>,
    key: Key,
    allocation_number: u64,
    pending: Option<PendingPrefix>,
    /// Where the snapshot after the prompt's whole pages will go, and then that snapshot.
    spare: Option<Block>,
    prompt_snapshot: Option<Sealed>,
    reply_snapshot: Latest,
    /// The state from before a step that may be taken back.
    backup: Option<Block>,
}

/// The snapshot at a reply's last whole page. It is cached only when no later one will replace it.
struct Latest(Option<(Name, Sealed, u64)>);

impl From<Reserved> for BlockTable {
    fn from(reserved: Reserved) -> Self {
        if reserved.resumed.is_none() {
            reserved.state.blank();
        }
        Self::new(reserved)
    }
}

impl From<Verified> for BlockTable {
    fn from(Verified { pages, checksums }: Verified) -> Self {
        let (tokens, mut context) = (pages.need.tokens, Self::new(pages));
        let (mut checksums, whole) =
            (checksums.into_iter(), context.keys.len() - context.sealed.len());
        for page in Vec::from_iter(context.open.drain(..whole)) {
            context.keep(Sealed::with(page, &mut checksums), &[]);
        }
        let mut checksums = checksums.skip(context.open.iter().flat_map(Block::extents).count());
        if let Some(snapshot) = context.spare.take() {
            Sealed::with(snapshot, &mut checksums)
                .publish(context.snapshot_name(), context.allocation_number);
        }
        Self { tokens, pending: None, ..context }
    }
}

impl BlockTable {
    fn new(
        Reserved { need, allocation_number, pending, prefix, resumed, pages, snapshot, state }: Reserved,
    ) -> Self {
        Self {
            tokens: prefix.len() * state.cache.layout().page_tokens(),
            key: prefix.len().checked_sub(1).map_or(need.root, |last| need.keys[last]),
            prompt_snapshot: resumed.filter(|_| prefix.len() == need.keys.len()),
            sealed: prefix,
            open: pages.into(),
            state,
            keys: need.keys,
            allocation_number,
            pending,
            spare: snapshot,
            reply_snapshot: Latest(None),
            backup: None,
        }
    }

    /// How many tokens are cached.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    pub fn sealed(&self) -> &[Sealed] {
        &self.sealed
    }

    fn cache(&self) -> &KvCache {
        &self.state.cache
    }

    /// How many tokens one step may add: it must end where a snapshot is due.
    pub fn step_limit(&self) -> usize {
        if !self.cache().layout().has_state() {
            return usize::MAX;
        }
        let stop = self.pending.as_ref().and_then(PendingPrefix::next_stop);
        stop.unwrap_or(self.sealed.len() + 1) * self.cache().layout().page_tokens() - self.tokens
    }

    /// Makes room to write `more` tokens, and says whether the pool had it.
    pub fn prepare(&mut self, more: usize) -> bool {
        let open_for = |tokens| self.cache().layout().pages_for(tokens) - self.sealed.len();
        let (begun, needed) = (open_for(self.tokens), open_for(self.tokens + more));
        while self.open.len() < needed {
            match self.cache().take(Kind::Page, self.sealed.len() + self.open.len()) {
                Some(page) => self.open.push_back(page),
                None => return false,
            }
        }
        self.open.range(begun..needed).for_each(Block::blank);
        true
    }

    /// Like [`prepare`](Self::prepare), for a step that may end in [`roll_back`](Self::roll_back).
    pub fn prepare_to_try(&mut self, more: usize) -> bool {
        let is_prepared = self.prepare(more);
        if !is_prepared || !self.cache().layout().has_state() {
            return is_prepared;
        }
        self.backup = self.cache().take(Kind::Snapshot, self.sealed.len());
        self.backup.as_ref().inspect(|backup| self.state.copy_to(backup)).is_some()
    }

    /// Ends a step that went wrong after `tokens`. A page's later rows are never read before they are
    /// written again, but a state has moved on, so with one the whole step is taken back.
    pub fn roll_back(&mut self, tokens: &[u32]) {
        match self.backup.take() {
            Some(backup) => backup.copy_to(&self.state),
            None => self.commit(tokens),
        }
    }

    /// Which copy of the per-request state is this sequence's.
    pub fn slot(&self) -> u32 {
        self.state.id
    }

    pub fn page_table(&self) -> impl Iterator<Item = u32> {
        self.sealed.iter().map(|sealed| &*sealed.block).chain(&self.open).map(|page| page.id)
    }

    /// Counts all of `tokens`, from the sequence's first, as written. It caches the pages that
    /// this fills, and takes the snapshot that is due.
    pub fn commit(&mut self, tokens: &[u32]) {
        (self.tokens, self.backup) = (tokens.len(), None);
        let page_tokens = self.cache().layout().page_tokens();
        let filled = self.tokens / page_tokens - self.sealed.len();
        if filled == 0 {
            return;
        }
        for page in Sealed::all(self.open.drain(..filled).collect()) {
            self.keep(page, &tokens[self.sealed.len() * page_tokens..][..page_tokens]);
        }
        let is_asked = self.pending.as_ref().is_some_and(|own| own.reach(self.sealed.len()));
        let is_due = is_asked || self.sealed.len() > self.keys.len();
        if is_due && self.cache().layout().has_state() && self.tokens.is_multiple_of(page_tokens) {
            self.take_snapshot();
        }
    }

    /// `tokens` are the page's own. They are needed only past the prompt.
    fn keep(&mut self, page: Sealed, tokens: &[u32]) {
        self.key =
            self.keys.get(self.sealed.len()).copied().unwrap_or_else(|| self.key.then(tokens));
        page.publish(Name::page(self.key, self.sealed.len()), self.allocation_number);
        self.sealed.push(page);
    }

    fn snapshot_name(&self) -> Name {
        Name::snapshot(self.key, self.sealed.len())
    }

    fn take_snapshot(&mut self) {
        let (name, pages) = (self.snapshot_name(), self.sealed.len());
        self.reply_snapshot.0 = None;
        // Only the prompt's is promised. Another is left out if all are in use.
        let spare = self.spare.take_if(|_| pages == self.keys.len());
        let Some(block) = spare.or_else(|| self.cache().take(Kind::Snapshot, pages)) else {
            return;
        };
        self.state.copy_to(&block);
        let Some(snapshot) = Sealed::all(vec![block]).pop() else { return };
        if pages > self.keys.len() {
            self.reply_snapshot.0 = Some((name, snapshot, self.allocation_number));
        } else {
            snapshot.publish(name, self.allocation_number);
            self.prompt_snapshot = Some(snapshot).filter(|_| pages == self.keys.len());
        }
    }

    /// Lets go of what only [`freeze`](Self::freeze) needs.
    pub fn will_not_freeze(&mut self) {
        self.prompt_snapshot = None;
    }

    /// Ends the sequence. It gives its unfinished page, its prompt's snapshot and its state.
    pub fn freeze(self) -> Vec<Sealed> {
        let unfinished = self.cache().layout().pages_for(self.tokens) - self.sealed.len();
        let mut frozen =
            Sealed::all(self.open.into_iter().take(unfinished).chain([self.state]).collect());
        frozen.splice(unfinished..unfinished, self.prompt_snapshot);
        frozen
    }
}

impl Drop for Latest {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|(name, snapshot, allocation_number)| {
            snapshot.publish(name, allocation_number)
        });
    }
}
