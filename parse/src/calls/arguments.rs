//! One argument of a call, from its key to the end of its value.

use std::mem::replace;

use super::{CallReader, State, closes_something};
use crate::{
    ParseEvent,
    call::{Call, OpenArgument},
    format::Tag,
    lexer::Token,
};

pub struct AfterKey {
    pub key: String,
    is_closed: bool,
    /// A value's closing tag has come in place of its opening one.
    has_value_close: bool,
    spaces: String,
}

pub struct OpenValue {
    pub argument: OpenArgument,
    is_empty: bool,
    /// Tags, and the spaces between them, that are part of the value unless they have ended it.
    pub doubtful: Vec<Token>,
}

impl CallReader {
    pub(super) fn after_key(
        &mut self,
        call: Call,
        mut after: AfterKey,
        token: Token,
    ) -> Result<(), Token> {
        match token.tag {
            None if token.is_blank() => after.spaces += &token.text,
            Some(Tag::KeyClose | Tag::MisspeltClose) => {
                if replace(&mut after.is_closed, true) {
                    self.recover("stray_tag");
                }
                after.spaces.clear();
            }
            Some(Tag::ValueClose) if !after.has_value_close => after.has_value_close = true,
            Some(Tag::ValueOpen) => {
                if !after.is_closed || after.has_value_close {
                    self.recover("missing_tag");
                }
                self.open_value(call, after.key, None);
                return Ok(());
            }
            _ => {
                self.recover("missing_tag");
                self.open_value(call, after.key, None);
                if token.tag.is_some() {
                    self.read(Token { text: String::new(), tag: Some(Tag::ValueClose) })?;
                } else {
                    self.read(Token::of_text(&after.spaces))?;
                }
                return self.read(token);
            }
        }
        self.state = State::AfterKey(call, after);
        Ok(())
    }

    pub(super) fn open_value(&mut self, mut call: Call, key: String, is_string: Option<bool>) {
        self.found.has_arguments = true;
        let argument = call.open(key, is_string, &mut self.events);
        self.state =
            State::Value(call, OpenValue { argument, is_empty: true, doubtful: Vec::new() });
    }

    pub(super) fn value(
        &mut self,
        mut call: Call,
        mut value: OpenValue,
        token: Token,
    ) -> Result<(), Token> {
        let was_closed = value.doubtful.first().is_some_and(closes_something);
        let has_ended = match &token.tag {
            Some(Tag::Parameter { key, .. } | Tag::KeyOpen(key)) => was_closed || call.awaits(key),
            Some(Tag::Invoke { name, .. } | Tag::CallOpen(name)) => {
                was_closed && self.tools.contains_key(name)
            }
            _ => false,
        };
        if has_ended {
            return self.end_value_early(call, value, Some(token));
        }
        match token.tag {
            Some(Tag::ValueClose) => {
                value.take_literally(&mut self.events);
                let newlines = token.newlines();
                let padding = usize::from(self.spelling.value_close.starts_with('\n'));
                value.argument.push(&newlines[padding.min(newlines.len())..], &mut self.events);
                call.close(value.argument, &mut self.events);
                self.state = State::InCall(call, String::new());
                return Ok(());
            }
            Some(Tag::ValueOpen) if value.is_empty && value.doubtful.is_empty() => {
                self.recover("stray_tag")
            }
            _ if closes_something(&token) => value.doubtful.push(token),
            Some(Tag::BlockOpen) if was_closed => value.doubtful.push(token),
            None if was_closed && token.is_blank() => value.doubtful.push(token),
            _ => {
                value.is_empty &= token.text.is_empty();
                value.doubtful.push(token);
                value.take_literally(&mut self.events);
            }
        }
        self.state = State::Value(call, value);
        Ok(())
    }

    /// Ends a value whose closing tag is missing or misspelt, and reads what followed it.
    pub(super) fn end_value_early(
        &mut self,
        mut call: Call,
        value: OpenValue,
        next: Option<Token>,
    ) -> Result<(), Token> {
        let OpenValue { mut argument, doubtful, .. } = value;
        let mut after = doubtful.into_iter().chain(next).peekable();
        let stands_for_close = |token: &Token| {
            let is_unmarked = token.tag == Some(Tag::UnmarkedClose) && token.text.contains("param");
            is_unmarked || matches!(token.tag, Some(Tag::MisspeltClose | Tag::KeyClose))
        };
        if let Some(close) = after.next_if(stands_for_close) {
            argument.push(close.newlines(), &mut self.events);
        } else if let Some(tag) = after.peek() {
            // The format puts one newline before the tag.
            argument.push(tag.newlines().get(1..).unwrap_or_default(), &mut self.events);
        }
        self.recover("unclosed_value");
        call.close(argument, &mut self.events);
        self.state = State::InCall(call, String::new());
        after.try_for_each(|token| self.read(token))
    }
}

impl AfterKey {
    pub fn new(key: String) -> Self {
        Self { key, is_closed: false, has_value_close: false, spaces: String::new() }
    }
}

impl OpenValue {
    fn take_literally(&mut self, events: &mut Vec<ParseEvent>) {
        for token in self.doubtful.drain(..) {
            self.is_empty &= token.text.is_empty();
            self.argument.push(&token.text, events);
        }
    }
}
