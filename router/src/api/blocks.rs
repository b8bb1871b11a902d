//! A reply as a run of blocks, which is how the responses and messages APIs see it.

use crate::{
    parse::Event,
    reply::{Delta, Ending},
};

#[derive(Clone, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    /// Of the tool with this name.
    Call(String),
}

pub struct Block {
    pub id: String,
    pub kind: Kind,
    /// For a call, its arguments.
    pub text: String,
    /// False for a call whose arguments are not whole.
    pub complete: bool,
}

/// What happened to the block at an index.
pub enum Change {
    Opened,
    Grew(String),
    Closed,
}

#[derive(Default)]
pub struct Blocks {
    pub all: Vec<Block>,
    pub ending: Option<Ending>,
    is_open: bool,
}

impl Blocks {
    pub fn hear(&mut self, delta: Delta) -> Vec<(usize, Change)> {
        self.ending = delta.ending;
        delta.events.into_iter().flat_map(|event| self.add(event)).collect()
    }

    fn add(&mut self, event: Event) -> Vec<(usize, Change)> {
        let (kind, text) = match event {
            Event::Reasoning(text) => (Kind::Reasoning, text),
            Event::Content(text) => (Kind::Text, text),
            Event::Call(name) => return self.open(Kind::Call(name)),
            Event::Arguments(text) => return self.grow(text).into_iter().collect(),
            Event::CallEnd => {
                if let Some(call) = self.all.last_mut() {
                    call.complete = true;
                }
                return self.close().into_iter().collect();
            }
            Event::Recovery(_) | Event::Leak => return Vec::new(),
        };
        let goes_on = self.is_open && self.all.last().is_some_and(|last| last.kind == kind);
        let mut changes = if goes_on { Vec::new() } else { self.open(kind) };
        changes.extend(self.grow(text));
        changes
    }

    pub fn close(&mut self) -> Option<(usize, Change)> {
        std::mem::take(&mut self.is_open).then(|| (self.all.len() - 1, Change::Closed))
    }

    fn open(&mut self, kind: Kind) -> Vec<(usize, Change)> {
        let closed = self.close();
        let (id, complete) = (super::respond::fresh_id(""), !matches!(kind, Kind::Call(_)));
        self.all.push(Block { id, kind, text: String::new(), complete });
        self.is_open = true;
        closed.into_iter().chain([(self.all.len() - 1, Change::Opened)]).collect()
    }

    fn grow(&mut self, text: String) -> Option<(usize, Change)> {
        self.all.last_mut()?.text += &text;
        Some((self.all.len() - 1, Change::Grew(text)))
    }
}
