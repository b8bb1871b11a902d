//! Tells reasoning from content, and calls from prose that only quotes their markup.
//!
//! A run of calls in plain content flows as soon as it names a declared tool. Any other run is held
//! back: it is calls if the reply or the reasoning ends with it, and text if prose follows.

use std::{mem::take, sync::Arc};

use crate::{
    CallFormat, ParseEvent, Signatures,
    calls::{CallReader, closes_something},
    format::Tag,
    lexer::{Lexer, Token},
    quotation::Quotation,
};

/// A cut-off tag that has more bytes than this is markup, and a shorter one may be prose.
const SHORTEST_MARKUP: usize = 5;

/// What a parser must know of its request. The default finds only content.
#[derive(Clone, Default)]
pub struct ParserConfig {
    pub format: Option<&'static dyn CallFormat>,
    pub tools: Arc<Signatures>,
    pub thinks: bool,
    /// The prompt ended with `<think>`.
    pub starts_in_reasoning: bool,
}

pub struct Parser {
    config: ParserConfig,
    lexer: Lexer,
    section: Section,
    quotation: Quotation,
    run: Option<Run>,
    events: Vec<ParseEvent>,
    has_content: bool,
    has_leaked: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Section {
    /// The model may open its reasoning itself.
    Start,
    Reasoning,
    Content,
}

/// Tags and text that may be calls.
struct Run {
    reader: CallReader,
    /// All of its text, until it is known to be calls.
    held: Option<String>,
    /// It is in the content, and not in a quotation.
    is_plain: bool,
    begins_line: bool,
    is_bare: bool,
}

impl Parser {
    pub fn new(config: ParserConfig) -> Self {
        let section = match config {
            ParserConfig { starts_in_reasoning: true, .. } => Section::Reasoning,
            ParserConfig { thinks: true, .. } => Section::Start,
            _ => Section::Content,
        };
        Self {
            lexer: Lexer::new(config.format, section != Section::Content),
            config,
            section,
            quotation: Quotation::default(),
            run: None,
            events: Vec::new(),
            has_content: false,
            has_leaked: false,
        }
    }

    pub fn is_reasoning(&self) -> bool {
        self.section == Section::Reasoning
    }

    /// Whether the reply is inside what is, or may be, a call.
    pub fn is_in_call(&self) -> bool {
        self.run.is_some()
    }

    pub fn push(&mut self, text: &str) -> Vec<ParseEvent> {
        self.lexer.push(text);
        self.read_all();
        take(&mut self.events)
    }

    /// Ends the reply. If `max_tokens` has `cut_off` a call, that is left open.
    pub fn finish(&mut self, cut_off: bool) -> Vec<ParseEvent> {
        let rest = self.lexer.rest().trim_start();
        let is_markup = self.config.format.is_some() && rest.len() > SHORTEST_MARKUP;
        if !(cut_off && (is_markup || self.run.as_ref().is_some_and(|run| run.is_plain))) {
            self.lexer.end();
            self.read_all();
        }
        if let Some(run) = self.run.take() {
            self.end_run(run, cut_off);
        }
        take(&mut self.events)
    }

    fn read_all(&mut self) {
        while let Some(token) = self.lexer.next() {
            self.read(token);
        }
    }

    fn read(&mut self, token: Token) {
        if token.tag == Some(Tag::ThinkClose) && self.is_reasoning() {
            let has_calls = self.run.take().is_some_and(|run| self.end_run(run, false));
            self.write(if has_calls { "" } else { token.newlines() });
            self.section = Section::Content;
            self.quotation = Quotation::default();
        } else if let Some(run) = self.run.take() {
            self.read_in_run(run, token);
        } else if self.section == Section::Start {
            self.section = Section::Content;
            match token.tag {
                Some(Tag::ThinkOpen) if token.newlines().is_empty() => {
                    self.section = Section::Reasoning
                }
                Some(Tag::ThinkClose) if token.newlines().is_empty() => {
                    self.events.push(ParseEvent::Recovery("stray_think_close"));
                }
                _ => self.read(token),
            }
        } else {
            self.read_prose(token);
        }
    }

    fn read_prose(&mut self, token: Token) {
        let format = self.config.format.filter(|_| !self.config.tools.is_empty());
        let Some(spelling) = format.map(CallFormat::spelling) else {
            return self.write_token(&token);
        };
        let may_be_bare = spelling.is_json() && !self.is_reasoning() && !self.has_content;
        let (token, is_bare) = match &token.tag {
            Some(Tag::BlockOpen | Tag::Invoke { .. } | Tag::CallOpen(_)) => (token, false),
            Some(Tag::UnmarkedClose) => return self.write_token(&token),
            Some(_) if closes_something(&token) && !self.has_leaked => (token, false),
            None if may_be_bare && token.text.trim_start().starts_with('{') => {
                let object = token.text.trim_start();
                self.write(&token.text[..token.text.len() - object.len()]);
                (Token::of_text(object), true)
            }
            _ => return self.write_token(&token),
        };
        let mut run = Run {
            reader: CallReader::new(self.config.tools.clone(), spelling, is_bare),
            held: Some(token.text.clone()),
            is_plain: !self.is_reasoning() && !self.quotation.would_quote(&token.text),
            begins_line: self.quotation.would_begin_line(&token.text),
            is_bare,
        };
        match run.reader.read(token.clone()) {
            Ok(()) => self.go_on(run),
            Err(rest) if run.reader.found.calls > 0 => self.leave(run, rest),
            Err(_) => self.write_token(&token),
        }
    }

    fn read_in_run(&mut self, mut run: Run, token: Token) {
        if let Some(held) = &mut run.held {
            *held += &token.text;
        }
        match run.reader.read(token) {
            Ok(()) => self.go_on(run),
            Err(rest) => self.leave(run, rest),
        }
    }

    fn go_on(&mut self, mut run: Run) {
        self.pass_on_if_certain(&mut run);
        self.run = Some(run);
    }

    /// Ends a run that `rest` is no part of.
    fn leave(&mut self, mut run: Run, rest: Token) {
        run.reader.leave();
        self.pass_on_if_certain(&mut run);
        let is_empty_block = run.reader.found.empty_block && run.is_plain && run.begins_line;
        match &run.held {
            Some(_) if is_empty_block && run.reader.found.calls == 0 => {
                self.events.push(ParseEvent::Recovery("stray_tag"));
                self.write_markup(&run.reader.unused);
            }
            Some(held) => self.write_markup(&held[..held.len() - rest.text.len()]),
            None => self.write_markup(&run.reader.unused),
        }
        self.has_content |= !self.is_reasoning();
        self.read(rest);
    }

    /// Ends a run that the reply or the reasoning ends with, and says whether it was calls.
    fn end_run(&mut self, mut run: Run, cut_off: bool) -> bool {
        let has_only_tags = run.reader.is_between_calls();
        run.reader.finish(cut_off);
        let found = &run.reader.found;
        let is_likely = found.is_certain || found.has_arguments || run.begins_line;
        let is_whole = if cut_off { run.is_plain } else { found.is_closed && is_likely };
        match run.held.take() {
            Some(_) if found.calls > 0 && is_whole => {
                let slip =
                    self.is_reasoning().then_some(ParseEvent::Recovery("calls_in_reasoning"));
                self.events.extend(slip);
            }
            Some(_) if cut_off && run.is_plain && !run.is_bare => return false,
            Some(_) if found.calls == 0 && has_only_tags && run.is_plain && run.begins_line => {
                self.events.push(ParseEvent::Recovery("stray_tag"));
                return false;
            }
            Some(held) => {
                self.write_markup(&held);
                return false;
            }
            None => {}
        }
        self.pass_on(&mut run);
        let is_stray = cut_off || has_only_tags || run.reader.unused.trim().is_empty();
        self.write_markup(if is_stray { "" } else { &run.reader.unused });
        true
    }

    fn pass_on_if_certain(&mut self, run: &mut Run) {
        run.held.take_if(|_| run.is_plain && run.reader.found.is_certain);
        if run.held.is_none() {
            self.pass_on(run);
        }
    }

    fn pass_on(&mut self, run: &mut Run) {
        self.has_content = true;
        for event in run.reader.events.drain(..) {
            match event {
                ParseEvent::Leak => self.note_leak(),
                event => self.events.push(event),
            }
        }
    }

    fn write_token(&mut self, token: &Token) {
        if !matches!(token.tag, None | Some(Tag::ThinkOpen | Tag::UnmarkedClose)) {
            self.note_leak();
        }
        self.write(&token.text);
    }

    /// Writes what was held back as a possible call.
    fn write_markup(&mut self, text: &str) {
        if text.trim_start().starts_with('<') {
            self.note_leak();
        }
        self.write(text);
    }

    fn note_leak(&mut self) {
        if !self.is_reasoning() && !self.has_leaked {
            self.has_leaked = true;
            self.events.push(ParseEvent::Leak);
        }
    }

    fn write(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        self.quotation.read(text);
        if self.is_reasoning() {
            self.events.push(ParseEvent::Reasoning(text.into()));
        } else {
            self.has_content |= !text.trim().is_empty();
            self.events.push(ParseEvent::Content(text.into()));
        }
    }
}
