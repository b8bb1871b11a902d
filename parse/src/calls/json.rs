//! Calls that are JSON objects, in a format that has them or in place of another's markup.

use super::{CallReader, Found, State, closes_something};
use crate::{
    ParseEvent,
    json_call::{JsonCall, Outcome},
    lexer::Token,
};

impl CallReader {
    pub(super) fn json(&mut self, mut call: JsonCall, token: Token) -> Result<(), Token> {
        if token.tag.is_some() && !call.is_in_string() {
            if !closes_something(&token) || !call.close(&self.tools, &mut self.events) {
                return Err(token);
            }
            self.recover("unclosed_call");
            self.end_json();
            return self.between(token);
        }
        let had_begun = call.has_begun();
        let outcome = call.push(&token.text, &self.tools, &mut self.events);
        self.note_json(call.has_begun() && !had_begun);
        match outcome {
            Outcome::Unfinished => {
                self.found.is_closed = false;
                if !call.has_begun() {
                    self.unused += &token.text;
                }
                self.state = State::Json(call);
                Ok(())
            }
            Outcome::Call(end) => {
                self.end_json();
                self.text_between(Token::of_text(&token.text[end..]))
            }
            Outcome::NotACall => Err(token),
        }
    }

    /// A JSON call that flows cannot be taken back.
    pub(super) fn note_json(&mut self, has_just_begun: bool) {
        if has_just_begun {
            self.found.calls += 1;
            self.found.is_certain = true;
            self.unused.clear();
        }
    }

    pub(super) fn end_json(&mut self) {
        let is_tagged = self.unused.trim_start().starts_with('<');
        let is_declared = |event: &ParseEvent| matches!(event, ParseEvent::Call(name) if self.tools.contains_key(name));
        let latest = self.events.iter().rfind(|event| matches!(event, ParseEvent::Call(_)));
        self.found.is_certain |= is_tagged && latest.is_some_and(is_declared);
        if !self.spelling.is_json() {
            self.recover("json_arguments");
        }
        self.found = Found {
            calls: self.found.calls + 1,
            has_arguments: true,
            is_closed: true,
            ..self.found
        };
        self.follows_json = true;
        self.unused.clear();
    }
}
