//! Reads a run of calls, and repairs the slips that have only one reading.
//!
//! ```text
//! DSML, Qwen-Coder:  Between ──> InCall <──> Value
//! GLM:               Between ──> Named ──> InCall ──> AfterKey ──> Value ──> InCall
//! JSON:              Between ──> (Named) ──> Json
//! Each call ends in Between.
//! ```

mod arguments;
mod json;

use std::{
    mem::{replace, take},
    sync::Arc,
};

use arguments::{AfterKey, OpenValue};

use crate::{
    ParseEvent, Signatures, Spelling,
    call::{Call, members},
    format::Tag,
    is_tool_name,
    json_call::JsonCall,
    lexer::Token,
};

/// More text than this after a tool's name is not a key that lacks its opening tag.
const LONGEST_BARE_KEY: usize = 256;

pub struct CallReader {
    tools: Arc<Signatures>,
    spelling: Spelling,
    state: State,
    pub events: Vec<ParseEvent>,
    /// What has been read since the last call. It is text unless another call follows.
    pub unused: String,
    pub found: Found,
    in_block: bool,
    /// A call has begun outside a block, so the block's closing tag is no further slip.
    lacks_wrapper: bool,
    /// The last call was a JSON object, and no tag has come since.
    follows_json: bool,
}

/// What speaks for the run being calls, rather than prose that quotes their markup.
#[derive(Default)]
pub struct Found {
    pub calls: usize,
    /// A call has its tags, and names a declared tool or stands in a block.
    pub is_certain: bool,
    pub has_arguments: bool,
    /// The last thing that was read closed a call or a block.
    pub is_closed: bool,
    pub empty_block: bool,
}

enum State {
    Between,
    /// After a word that is a tool's name if markup follows, with the text since that word.
    Named(String, String),
    Json(JsonCall),
    /// Between arguments, with the text that belongs to none.
    InCall(Call, String),
    AfterKey(Call, AfterKey),
    Value(Call, OpenValue),
}

impl CallReader {
    /// With `is_bare`, the run begins with a JSON object and no tag.
    pub fn new(tools: Arc<Signatures>, spelling: Spelling, is_bare: bool) -> Self {
        Self {
            tools,
            spelling,
            state: if is_bare { State::Json(JsonCall::new(true)) } else { State::Between },
            events: Vec::new(),
            unused: String::new(),
            found: Found::default(),
            in_block: false,
            lacks_wrapper: false,
            follows_json: false,
        }
    }

    /// Gives back what is left of `token` if the run has ended.
    pub fn read(&mut self, token: Token) -> Result<(), Token> {
        self.found.is_closed &= token.is_blank();
        match replace(&mut self.state, State::Between) {
            State::Between => self.between(token),
            State::Named(name, text) => self.named(name, text, token),
            State::Json(call) => self.json(call, token),
            State::InCall(call, stray) => self.in_call(call, stray, token),
            State::AfterKey(call, after) => self.after_key(call, after, token),
            State::Value(call, value) => self.value(call, value, token),
        }
    }

    /// Ends the run with the reply. A call that `max_tokens` has `cut_off` is left open.
    pub fn finish(&mut self, cut_off: bool) {
        match replace(&mut self.state, State::Between) {
            State::Json(mut call) if cut_off => {
                call.abandon(&self.tools, &mut self.events);
                self.note_json(call.has_begun());
            }
            State::Json(mut call) => {
                if call.close(&self.tools, &mut self.events) {
                    self.recover("unclosed_call");
                    self.end_json();
                }
            }
            State::Value(call, value)
                if !cut_off && value.doubtful.iter().any(closes_something) =>
            {
                // What is left of the value is only closing tags, so the run goes on.
                let _ = self.end_value_early(call, value, None);
                return self.finish(cut_off);
            }
            State::Value(mut call, mut value) => {
                for token in value.doubtful.iter().filter(|_| !cut_off) {
                    value.argument.push(&token.text, &mut self.events);
                }
                call.abandon(value.argument, &mut self.events);
                return;
            }
            State::InCall(call, stray) if !cut_off => {
                self.recover("unclosed_call");
                self.end_call(call, &stray);
                self.found.is_closed = false;
                return;
            }
            State::AfterKey(call, after) if !cut_off => {
                self.recover("unclosed_call");
                self.end_call(call, &after.key);
                self.found.is_closed = false;
                return;
            }
            State::Between | State::Named(..) | State::InCall(..) | State::AfterKey(..) => {}
        }
        if !cut_off {
            self.leave();
        }
    }

    /// Ends the run before text that is no call.
    pub fn leave(&mut self) {
        if take(&mut self.in_block) && self.found.calls > 0 {
            self.recover("unclosed_block");
        }
    }

    /// Whether nothing but tags and spaces has been read since the last call.
    pub fn is_between_calls(&self) -> bool {
        matches!(self.state, State::Between)
    }

    fn between(&mut self, token: Token) -> Result<(), Token> {
        let Some(tag) = &token.tag else { return self.text_between(token) };
        match tag {
            Tag::Invoke { name, closes } if is_tool_name(name) => {
                if !self.in_block {
                    self.lacks_wrapper = true;
                    self.recover("missing_wrapper");
                }
                let call = self.begin(name);
                if *closes {
                    self.end_call(call, "");
                } else {
                    self.state = State::InCall(call, String::new());
                }
            }
            Tag::CallOpen(name) => {
                self.unused += &token.text;
                self.state = State::Named(name.clone(), String::new());
            }
            Tag::BlockOpen => {
                let is_exact = format!("{}{}", self.spelling.opening, self.spelling.block_open);
                if self.in_block || !is_exact.starts_with(token.text.trim_start()) {
                    self.recover("misspelt_tag");
                }
                self.in_block = true;
                self.unused += &token.text;
            }
            _ if closes_something(&token) => {
                let closes_block =
                    self.in_block && *tag != Tag::CallClose && *tag != Tag::ValueClose;
                let is_due = *tag == Tag::BlockClose && take(&mut self.lacks_wrapper);
                if !(closes_block || is_due || self.follows_json) {
                    self.recover("stray_tag");
                }
                self.in_block &= !closes_block;
                self.found.empty_block = closes_block && self.found.calls == 0;
                self.found.is_closed = true;
                self.unused.clear();
            }
            _ => return Err(token),
        }
        self.follows_json = false;
        Ok(())
    }

    /// JSON calls may follow each other without tags, and have punctuation between them.
    fn text_between(&mut self, token: Token) -> Result<(), Token> {
        let is_filler = |c: char| c.is_whitespace() || self.follows_json && ";,}".contains(c);
        let rest = token.text.trim_start_matches(is_filler);
        let filler = &token.text[..token.text.len() - rest.len()];
        self.unused.extend(filler.chars().filter(|c| c.is_whitespace()));
        self.found.is_closed |= self.follows_json && rest.is_empty();
        if rest.starts_with('{') && self.follows_json {
            return self.json(JsonCall::new(true), Token::of_text(rest));
        }
        if rest.is_empty() { Ok(()) } else { Err(Token::of_text(rest)) }
    }

    fn named(&mut self, name: String, mut text: String, token: Token) -> Result<(), Token> {
        let is_declared = self.tools.contains_key(&name);
        let Some(tag) = &token.tag else {
            let begins_object = text.trim().is_empty() && token.text.trim_start().starts_with('{');
            if begins_object && name.is_empty() {
                let (spaces, object) =
                    token.text.split_at(token.text.len() - token.text.trim_start().len());
                self.unused += spaces;
                return self.json(JsonCall::new(false), Token::of_text(object));
            } else if begins_object && is_declared {
                let call = self.begin(&name);
                return self.in_call(call, String::new(), Token::of_text(token.text.trim_start()));
            }
            text += &token.text;
            let may_be_key = is_declared && text.trim().len() <= LONGEST_BARE_KEY;
            if !(may_be_key || text.trim().is_empty()) {
                return Err(token);
            }
            self.unused += &token.text;
            self.state = State::Named(name, text);
            return Ok(());
        };
        let (name, key) = match (tag, text.trim()) {
            (Tag::CallOpen(again), "") if name.is_empty() || name == *again => {
                self.recover("stray_tag");
                return self.between(token);
            }
            (Tag::KeyClose | Tag::ValueOpen, "") if !is_declared => match self.split_name(&name) {
                Some(split) => split,
                None => return Err(token),
            },
            (Tag::KeyClose | Tag::ValueOpen, key) if is_declared => (name.as_str(), key),
            (Tag::CallOpen(_) | Tag::ThinkOpen | Tag::ThinkClose, _) => return Err(token),
            (_, "") if is_declared || is_identifier(&name) => (name.as_str(), ""),
            _ => return Err(token),
        };
        let call = self.begin(name);
        self.in_call(call, key.into(), token)
    }

    /// Splits a word that is a tool's name and then one of its keys, if only one split fits.
    fn split_name<'a>(&self, word: &'a str) -> Option<(&'a str, &'a str)> {
        let splits = word.char_indices().map(|(at, _)| word.split_at(at));
        let mut fitting = splits
            .filter(|(name, key)| self.tools.get(*name).is_some_and(|tool| tool.declares(key)));
        fitting.next().filter(|_| fitting.next().is_none())
    }

    fn in_call(&mut self, call: Call, mut stray: String, token: Token) -> Result<(), Token> {
        match token.tag.clone() {
            Some(Tag::Parameter { key, is_string }) => {
                self.unused += &take(&mut stray);
                self.open_value(call, key, is_string);
                return Ok(());
            }
            Some(Tag::KeyOpen(key)) if !key.is_empty() => {
                self.unused += &stray;
                self.state = State::AfterKey(call, AfterKey::new(key));
                return Ok(());
            }
            Some(Tag::KeyClose | Tag::ValueOpen) if call.awaits(stray.trim()) => {
                self.recover("missing_tag");
                return self.after_key(call, AfterKey::new(stray.trim().into()), token);
            }
            Some(Tag::CallClose) => {
                self.end_call(call, &stray);
                return Ok(());
            }
            Some(Tag::Invoke { .. } | Tag::CallOpen(_) | Tag::BlockOpen | Tag::BlockClose) => {
                self.recover("unclosed_call");
                self.end_call(call, &stray);
                return self.between(token);
            }
            None | Some(Tag::ThinkOpen | Tag::ThinkClose) => stray += &token.text,
            Some(_) => self.recover("stray_tag"),
        }
        // A misspelt tag may have been meant to close the call.
        self.found.is_closed |= closes_something(&token);
        self.state = State::InCall(call, stray);
        Ok(())
    }

    fn begin(&mut self, name: &str) -> Call {
        let signature = self.tools.get(name).cloned();
        self.found.is_certain |= signature.is_some() || self.in_block;
        self.found.calls += 1;
        self.unused.clear();
        Call::begin(name, signature.unwrap_or_default(), &mut self.events)
    }

    /// Text that stood between the arguments follows the call as content.
    fn end_call(&mut self, mut call: Call, stray: &str) {
        let stray = take(&mut self.unused) + stray;
        let object = members(&stray).filter(|_| !call.has_arguments());
        let text = if object.is_some() { "" } else { stray.trim() };
        if let Some(object) = object {
            self.recover("json_arguments");
            call.add(object, &mut self.events);
        }
        call.end(&mut self.events);
        if !text.is_empty() {
            self.events.extend([ParseEvent::Leak, ParseEvent::Content(text.into())]);
        }
        self.found.is_closed = true;
    }

    fn recover(&mut self, slip: &'static str) {
        self.events.push(ParseEvent::Recovery(slip));
    }
}

pub fn closes_something(token: &Token) -> bool {
    use Tag::*;
    matches!(
        token.tag,
        Some(BlockClose | CallClose | KeyClose | ValueClose | MisspeltClose | UnmarkedClose)
    )
}

/// Whether a word that is no declared tool's name could be one that the model made up.
fn is_identifier(word: &str) -> bool {
    word.starts_with(|c: char| c.is_alphanumeric() || c == '_')
        && word.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
}
