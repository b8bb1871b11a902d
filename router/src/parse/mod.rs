//! Splits a reply into reasoning, content and calls as it is generated, in linear time.

mod argument;
mod calls;
mod scanner;
mod syntax;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use argument::Argument;
use scanner::{Scanned, Scanner};
pub use syntax::{DSML, Flavour, GLM, Syntax, is_tool_name};

use crate::chat::Tool;

pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";

#[derive(Clone, Debug, PartialEq)]
pub enum ParseEvent {
    Reasoning(String),
    Content(String),
    /// A call to the tool of this name begins.
    Call(String),
    /// More of the current call's arguments, as JSON.
    Arguments(String),
    /// The current call's arguments are complete.
    CallEnd,
    /// The model broke its format in this way, and was understood all the same.
    Recovery(&'static str),
    /// Tool call markup has gone into the content.
    Leak,
}

/// What a parser must know of its request. The default finds only content.
#[derive(Clone, Default)]
pub struct ParserConfig {
    pub syntax: Option<&'static Syntax>,
    pub tools: Arc<[Tool]>,
    pub thinks: bool,
    /// The prompt ended with `<think>`.
    pub starts_in_reasoning: bool,
}

pub struct Parser {
    config: ParserConfig,
    scanner: Scanner,
    state: State,
    events: Vec<ParseEvent>,
    /// Text whose meaning depends on what follows it.
    held: String,
    call: calls::Progress,
}

enum State {
    Start,
    Reasoning,
    /// Tool calls have begun inside the reasoning. They may be real, or only being thought about.
    EarlyCalls,
    Content,
    BetweenCalls,
    Name,
    InCall,
    Key,
    Value(Argument),
}

impl Parser {
    pub fn new(config: ParserConfig) -> Self {
        let state = match config {
            ParserConfig { starts_in_reasoning: true, .. } => State::Reasoning,
            ParserConfig { thinks: true, .. } => State::Start,
            _ => State::Content,
        };
        Self {
            config,
            scanner: Scanner::default(),
            state,
            events: Vec::new(),
            held: String::new(),
            call: calls::Progress::default(),
        }
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning | State::EarlyCalls)
    }

    pub fn push(&mut self, text: &str) -> Vec<ParseEvent> {
        self.scanner.push(text);
        while self.step().is_some() {}
        std::mem::take(&mut self.events)
    }

    /// Ends the reply. `cut_off` means that `max_tokens` ended it, and an open call is then left
    /// open.
    pub fn finish(&mut self, cut_off: bool) -> Vec<ParseEvent> {
        if matches!(self.state, State::EarlyCalls) && !cut_off {
            self.take_early_calls();
            while self.step().is_some() {}
        }
        if !self.ends_inside_markup(cut_off) {
            self.scanner.ended = true;
            while self.step().is_some() {}
            self.end_calls(cut_off);
        }
        std::mem::take(&mut self.events)
    }

    /// Reads one marker or run of text. Gives `None` when more text is needed.
    fn step(&mut self) -> Option<()> {
        let syntax = self.config.syntax;
        let openings =
            syntax.filter(|_| !self.config.tools.is_empty()).map_or(&[][..], |s| s.openings);
        match self.state {
            State::Start => match self.scanner.next(&[&[THINK_OPEN, THINK_CLOSE]])? {
                Scanned::Marker(THINK_OPEN) => self.state = State::Reasoning,
                Scanned::Marker(_) => self.recover("stray_think_close", State::Content),
                Scanned::Text(text) => self.reread(&text, State::Content),
            },
            State::Reasoning => match self.scanner.next(&[&[THINK_CLOSE], openings])? {
                Scanned::Text(text) => self.events.push(ParseEvent::Reasoning(text)),
                Scanned::Marker(THINK_CLOSE) => self.state = State::Content,
                Scanned::Marker(opening) => {
                    self.held = opening.into();
                    self.state = State::EarlyCalls;
                }
            },
            State::EarlyCalls => match self.scanner.next(&[&[THINK_CLOSE]])? {
                Scanned::Text(text) => self.held += &text,
                Scanned::Marker(_) => self.take_early_calls(),
            },
            State::Content => {
                let think_close = if self.config.thinks { THINK_CLOSE } else { "" };
                match self
                    .scanner
                    .next(&[openings, &[think_close, syntax.map_or("", |s| s.markup_hint)]])?
                {
                    Scanned::Text(text) => self.events.push(ParseEvent::Content(text)),
                    Scanned::Marker(marker) if openings.contains(&marker) => {
                        self.open_calls(syntax?, marker)
                    }
                    Scanned::Marker(marker) => self.leak(marker.into()),
                }
            }
            _ => self.step_in_calls(syntax?)?,
        }
        Some(())
    }

    /// Settles the calls that began inside the reasoning. They are real if it ended with them, and
    /// otherwise they stay reasoning.
    fn take_early_calls(&mut self) {
        let text = std::mem::take(&mut self.held);
        let closers = self.config.syntax.into_iter().flat_map(|s| [s.block_close, s.call_close]);
        if closers
            .filter(|closer| !closer.is_empty())
            .any(|closer| text.trim_end().ends_with(closer))
        {
            self.scanner.unread(&text);
            self.recover("calls_in_reasoning", State::Content);
        } else {
            self.events.push(ParseEvent::Reasoning(text));
            self.state = State::Content;
        }
    }

    fn reread(&mut self, text: &str, state: State) {
        self.scanner.unread(text);
        self.state = state;
    }

    fn recover(&mut self, fault: &'static str, state: State) {
        self.events.push(ParseEvent::Recovery(fault));
        self.state = state;
    }

    fn leak(&mut self, markup: String) {
        self.events.extend([ParseEvent::Content(markup), ParseEvent::Leak]);
        self.state = State::Content;
    }
}
