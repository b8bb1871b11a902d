//! The cache of one running sequence.

use std::{collections::VecDeque, sync::Arc};

use super::{Extent, PagePool, Reserved, Verified, pool::Block};

/// A page, or a request's state, that will never change again. Clones share it.
#[derive(Clone)]
pub struct Sealed(Arc<(Block, Vec<u32>)>);

impl Sealed {
    fn new(block: Block) -> Self {
        let checksums = block.pool.memory().checksums(&Extent::ranges(block.extents()));
        Self(Arc::new((block, checksums)))
    }

    /// Puts the bytes where the link reads them.
    pub fn export(all: &[Self]) {
        if let Some(Self(first)) = all.first() {
            let extents = all.iter().flat_map(|sealed| sealed.0.0.extents());
            first.0.pool.memory().export(&Extent::ranges(extents));
        }
    }

    /// Each part, with the CRC that it had when it was sealed.
    pub fn parts(&self) -> impl Iterator<Item = (Extent, u32)> {
        self.0.0.extents().zip(self.0.1.iter().copied())
    }
}

pub struct Context {
    sealed: Vec<Sealed>,
    /// The page being filled, then any that are held for tokens to come.
    open: VecDeque<Block>,
    state: Block,
    tokens: usize,
}

impl From<Reserved> for Context {
    fn from(Reserved { pages, state, .. }: Reserved) -> Self {
        state.blank();
        Self { sealed: Vec::new(), open: pages.into(), state, tokens: 0 }
    }
}

impl From<Verified> for Context {
    fn from(
        Verified { pages: Reserved { tokens, mut pages, state }, checksums }: Verified,
    ) -> Self {
        let open = pages.split_off(tokens / state.pool.layout().page_tokens()).into();
        // Keep the sender's CRCs: computing them afresh would bless any damage since the check.
        let mut checksums = checksums.into_iter();
        let seal = |page: Block| {
            let own = checksums.by_ref().take(page.extents().count()).collect();
            Sealed(Arc::new((page, own)))
        };
        Self { sealed: pages.into_iter().map(seal).collect(), open, state, tokens }
    }
}

impl Context {
    /// How many tokens are cached.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    fn pool(&self) -> &PagePool {
        &self.state.pool
    }

    /// Makes room to write `more` tokens, and says whether the pool had it.
    pub fn prepare(&mut self, more: usize) -> bool {
        let open_for = |tokens| self.pool().layout().pages_for(tokens) - self.sealed.len();
        let (begun, needed) = (open_for(self.tokens), open_for(self.tokens + more));
        while self.open.len() < needed {
            match self.pool().take_page((self.sealed.len() + self.open.len()) as u32) {
                Some(page) => self.open.push_back(page),
                None => return false,
            }
        }
        self.open.range(begun..needed).for_each(Block::blank);
        true
    }

    /// Which copy of the per-request state is this sequence's.
    pub fn slot(&self) -> u32 {
        self.state.id
    }

    pub fn page_table(&self) -> impl Iterator<Item = u32> {
        self.sealed.iter().map(|sealed| &sealed.0.0).chain(&self.open).map(|page| page.id)
    }

    /// Counts `more` tokens as written, and returns the pages that this sealed.
    pub fn commit(&mut self, more: usize) -> &[Sealed] {
        self.tokens += more;
        let (before, full) = (self.sealed.len(), self.tokens / self.pool().layout().page_tokens());
        self.sealed.extend(self.open.drain(..full - before).map(Sealed::new));
        &self.sealed[before..]
    }

    /// Ends the sequence, sealing its unfinished page and its state as they are.
    pub fn freeze(self) -> impl Iterator<Item = Sealed> {
        let unfinished = self.pool().layout().pages_for(self.tokens) - self.sealed.len();
        self.open.into_iter().take(unfinished).chain([self.state]).map(Sealed::new)
    }
}
