//! A reply as a sequence of content blocks, which is how the responses and messages APIs see it.

use baton_parse::ParseEvent;

use crate::reply::{Delta, FinishReason};

/// About what a reply's blocks take for each token, with the copies that their events make.
pub const TOKEN_BYTES: usize = 64;

#[derive(Clone, PartialEq)]
pub enum BlockKind {
    Reasoning,
    Text,
    /// A call to the tool with this name.
    Call(String),
}

pub struct ContentBlock {
    pub id: String,
    pub kind: BlockKind,
    /// The block's text, or a call's arguments.
    pub text: String,
    /// False for a call whose arguments are not whole.
    pub complete: bool,
}

/// What happened to the block at an index.
pub enum BlockChange {
    Opened,
    Grew(String),
    Closed,
}

pub struct ContentBlocks {
    request_id: String,
    pub all: Vec<ContentBlock>,
    pub finish_reason: Option<FinishReason>,
    is_open: bool,
}

impl ContentBlocks {
    pub fn of(request_id: &str) -> Self {
        Self { request_id: request_id.into(), all: Vec::new(), finish_reason: None, is_open: false }
    }

    pub fn push(&mut self, delta: Delta) -> Vec<(usize, BlockChange)> {
        self.finish_reason = delta.finish_reason;
        delta.events.into_iter().flat_map(|event| self.add(event)).collect()
    }

    fn add(&mut self, event: ParseEvent) -> Vec<(usize, BlockChange)> {
        let (kind, text) = match event {
            ParseEvent::Reasoning(text) => (BlockKind::Reasoning, text),
            ParseEvent::Content(text) => (BlockKind::Text, text),
            ParseEvent::Call(name) => return self.open(BlockKind::Call(name)),
            ParseEvent::Arguments(text) => return self.grow(text).into_iter().collect(),
            ParseEvent::CallEnd => {
                if let Some(call) = self.all.last_mut() {
                    call.complete = true;
                }
                return self.close().into_iter().collect();
            }
            ParseEvent::Recovery(_) | ParseEvent::Leak => return Vec::new(),
        };
        let goes_on = self.is_open && self.all.last().is_some_and(|last| last.kind == kind);
        let mut changes = if goes_on { Vec::new() } else { self.open(kind) };
        changes.extend(self.grow(text));
        changes
    }

    pub fn close(&mut self) -> Option<(usize, BlockChange)> {
        std::mem::take(&mut self.is_open).then(|| (self.all.len() - 1, BlockChange::Closed))
    }

    fn open(&mut self, kind: BlockKind) -> Vec<(usize, BlockChange)> {
        let closed = self.close();
        let id = format!("_{}", baton_records::id::of_part(&self.request_id));
        let complete = !matches!(kind, BlockKind::Call(_));
        self.all.push(ContentBlock { id, kind, text: String::new(), complete });
        self.is_open = true;
        closed.into_iter().chain([(self.all.len() - 1, BlockChange::Opened)]).collect()
    }

    fn grow(&mut self, text: String) -> Option<(usize, BlockChange)> {
        self.all.last_mut()?.text += &text;
        Some((self.all.len() - 1, BlockChange::Grew(text)))
    }
}
