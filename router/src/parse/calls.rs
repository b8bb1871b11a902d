//! The parser's states inside calls.

use std::{collections::HashSet, mem::take};

use serde_json::{Map, Value};

use super::{Argument, Flavour, ParseEvent, Parser, Scanned, State, Syntax};

#[derive(Default)]
pub struct Progress {
    /// The block's opening tag has been seen, and not its closing one.
    in_block: bool,
    /// A call has been made since the calls were opened.
    any: bool,
    name: String,
    keys: HashSet<String>,
}

impl Parser {
    pub(super) fn open_calls(&mut self, syntax: &Syntax, opening: &str) {
        let is_block = !opening.ends_with(syntax.call_open);
        self.call = Progress { in_block: is_block, ..Progress::default() };
        self.held = opening.into();
        self.state = if is_block { State::BetweenCalls } else { State::Name };
    }

    pub(super) fn step_in_calls(&mut self, syntax: &'static Syntax) -> Option<()> {
        match &mut self.state {
            State::BetweenCalls => self.between_calls(syntax)?,
            State::Name => self.name(syntax)?,
            State::InCall => self.in_call(syntax)?,
            State::Key => self.key(syntax)?,
            State::Value(argument) => {
                let json =
                    match self.scanner.next(&[&[syntax.value_close, syntax.unclosed_ending]])? {
                        Scanned::Marker(marker) if marker == syntax.value_close => {
                            return self.close_value();
                        }
                        Scanned::Marker(text) => argument.push(text),
                        Scanned::Text(text) => argument.push(&text),
                    };
                self.arguments(json);
            }
            _ => return None,
        }
        Some(())
    }

    fn between_calls(&mut self, syntax: &Syntax) -> Option<()> {
        match self.scanner.next(&[&[syntax.call_open, syntax.block_open, syntax.block_close]])? {
            Scanned::Text(text) if text.trim().is_empty() => self.held += &text,
            Scanned::Text(text) => {
                let words = text.trim_start();
                self.held += &text[..text.len() - words.len()];
                self.scanner.unread(words);
                self.leave_calls();
            }
            Scanned::Marker(marker) if marker == syntax.block_close => {
                self.call.in_block = false;
                self.call.any = true;
                self.held.clear();
            }
            Scanned::Marker(marker) => {
                self.held += marker;
                if marker == syntax.call_open {
                    self.state = State::Name;
                } else {
                    self.call.in_block = true;
                }
            }
        }
        Some(())
    }

    /// Returns to content. Text that was held back because it might have begun a call becomes
    /// content too.
    fn leave_calls(&mut self) {
        let held = take(&mut self.held);
        if self.call.in_block && self.call.any {
            self.events.push(ParseEvent::Recovery("unclosed_block"));
        }
        if !held.trim().is_empty() {
            return self.leak(held);
        }
        self.events.extend((!held.is_empty()).then_some(ParseEvent::Content(held)));
        self.state = State::Content;
    }

    fn name(&mut self, syntax: &Syntax) -> Option<()> {
        let head = self.scanner.head(syntax.name_ends)?.unwrap_or_default();
        let needs_wrapper = syntax.flavour == Flavour::Dsml && !self.call.in_block;
        // Inside a `tool_calls` block even an unknown name is a call, so that the client can
        // correct the model.
        let meant =
            |name: &&str| !needs_wrapper || self.config.tools.iter().any(|tool| tool.name == *name);
        let Some(name) = syntax.name(&head).filter(meant) else {
            self.leave_calls();
            return Some(());
        };
        if needs_wrapper {
            self.events.push(ParseEvent::Recovery("missing_wrapper"));
        }
        // GLM's name is ended by the next tag, which is still to be read.
        self.scanner.skip(head.len() + usize::from(syntax.flavour == Flavour::Dsml));
        self.events.push(ParseEvent::Call(name.into()));
        self.call = Progress { any: true, name: name.into(), keys: HashSet::new(), ..self.call };
        self.held = String::new();
        self.state = State::InCall;
        Some(())
    }

    fn in_call(&mut self, syntax: &Syntax) -> Option<()> {
        let markers = [syntax.key_open, syntax.call_close, syntax.call_open, syntax.block_close];
        match self.scanner.next(&[&markers])? {
            Scanned::Text(text) => self.held += &text,
            Scanned::Marker(marker) if marker == syntax.key_open => self.state = State::Key,
            Scanned::Marker(marker) if marker == syntax.call_close => self.close_call(),
            Scanned::Marker(marker) => {
                self.scanner.unread(marker);
                self.events.push(ParseEvent::Recovery("unclosed_call"));
                self.close_call();
            }
        }
        Some(())
    }

    fn key(&mut self, syntax: &Syntax) -> Option<()> {
        let head = self.scanner.head(&[syntax.key_end])?;
        let Some((head, (key, is_string))) =
            head.as_ref().and_then(|head| Some((head, syntax.key(head)?)))
        else {
            self.held += syntax.key_open;
            self.state = State::InCall;
            return Some(());
        };
        self.scanner.skip(head.len() + syntax.key_end.len());
        let before = if self.call.keys.is_empty() { "{" } else { ", " };
        if !self.call.keys.insert(key.into()) {
            self.events.push(ParseEvent::Recovery("repeated_parameter"));
        }
        let tool = self.config.tools.iter().find(|tool| tool.name == self.call.name);
        let (argument, opening) =
            Argument::open(is_string, tool.map(|tool| tool.types(key)).unwrap_or_default());
        self.arguments(format!("{before}{}: {opening}", Value::from(key)));
        self.state = State::Value(argument);
        Some(())
    }

    fn close_value(&mut self) -> Option<()> {
        if let State::Value(argument) = std::mem::replace(&mut self.state, State::InCall) {
            let (json, was_not_json) = argument.close();
            self.events.extend(was_not_json.then_some(ParseEvent::Recovery("value_is_not_json")));
            self.arguments(json);
        }
        Some(())
    }

    /// Text that stood between the arguments follows the call as content.
    fn close_call(&mut self) {
        let mut stray = take(&mut self.held);
        if !self.call.keys.is_empty() {
            self.arguments("}".into());
        } else if serde_json::from_str::<Map<String, Value>>(&stray).is_ok() {
            self.events.push(ParseEvent::Recovery("json_arguments"));
            self.arguments(take(&mut stray).trim().into());
        } else {
            self.arguments("{}".into());
        }
        self.events.push(ParseEvent::CallEnd);
        if !stray.trim().is_empty() {
            self.leak(stray.trim().into());
        }
        self.state = State::BetweenCalls;
    }

    fn arguments(&mut self, json: String) {
        self.events.extend((!json.is_empty()).then_some(ParseEvent::Arguments(json)));
    }

    /// Whether the reply has ended within a tag or a call. What is unread is then markup.
    pub(super) fn ends_inside_markup(&mut self, cut_off: bool) -> bool {
        let Some(syntax) = self.config.syntax else { return false };
        let rest = self.scanner.rest();
        let is_unclosed_ending =
            syntax.unclosed_ending.starts_with(rest) && rest.contains(syntax.call_close);
        match self.state {
            State::Value(_) if !cut_off && is_unclosed_ending => {
                self.events.push(ParseEvent::Recovery("unclosed_value"));
                self.close_value();
                false
            }
            State::Value(_) | State::Key | State::InCall | State::Name | State::BetweenCalls => {
                cut_off
            }
            State::Content | State::Reasoning => cut_off && rest.contains(syntax.markup_hint),
            State::Start | State::EarlyCalls => false,
        }
    }

    /// Settles what is still held when all the text has been read.
    pub(super) fn end_calls(&mut self, cut_off: bool) {
        match &mut self.state {
            State::EarlyCalls => self.events.push(ParseEvent::Reasoning(take(&mut self.held))),
            State::InCall if !cut_off => {
                self.events.push(ParseEvent::Recovery("unclosed_call"));
                self.close_call();
            }
            State::BetweenCalls if self.held.trim().is_empty() => {
                self.events
                    .extend(self.call.in_block.then_some(ParseEvent::Recovery("unclosed_block")));
            }
            State::BetweenCalls => self.leave_calls(),
            // The value's closing tag never came, so it may be incomplete and the call is left
            // open.
            State::Value(argument) => {
                let unsent = argument.take_unsent();
                let stray = take(&mut self.held);
                self.arguments(unsent);
                if !stray.trim().is_empty() {
                    self.leak(stray.trim().into());
                }
            }
            _ => {}
        }
    }
}
