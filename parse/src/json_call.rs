//! Reads a call that is one JSON object. A short one is read whole, and a long one flows.

use std::mem::take;

use crate::{
    ParseEvent, Signatures,
    argument::CHECKED_BYTES,
    call::{self, Call, Members, is_wrapper_key, members},
    is_tool_name,
    respell::Respeller,
};

const ARGUMENT_KEYS: [&str; 4] = ["arguments", "parameters", "args", "input"];

pub struct JsonCall {
    /// Without a tag before it, only a declared tool's name tells a call from other JSON.
    is_bare: bool,
    respeller: Respeller,
    /// The object so far, or of one that flows what has not been sent.
    json: String,
    stage: Stage,
    is_respelt: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    MayFlow,
    Held,
    Flowing,
    AfterArguments,
}

pub enum Outcome {
    Unfinished,
    /// The call has ended, after so many bytes of the text.
    Call(usize),
    NotACall,
}

impl JsonCall {
    pub fn new(is_bare: bool) -> Self {
        let respeller = Respeller::default();
        Self { is_bare, respeller, json: String::new(), stage: Stage::MayFlow, is_respelt: false }
    }

    pub fn is_in_string(&self) -> bool {
        self.respeller.is_in_string()
    }

    pub fn has_begun(&self) -> bool {
        matches!(self.stage, Stage::Flowing | Stage::AfterArguments)
    }

    /// The first text must begin with `{`.
    pub fn push(
        &mut self,
        text: &str,
        tools: &Signatures,
        events: &mut Vec<ParseEvent>,
    ) -> Outcome {
        for (at, character) in text.char_indices() {
            let depth_before = self.respeller.depth();
            self.is_respelt |= !self.is_in_string() && "'TFN".contains(character);
            self.respeller.push(character, &mut self.json);
            let depth = self.respeller.depth();
            let end = at + character.len_utf8();
            match self.stage {
                Stage::AfterArguments if depth == 0 => return Outcome::Call(end),
                Stage::Flowing if depth == 1 => {
                    call::arguments(take(&mut self.json), events);
                    events.push(ParseEvent::CallEnd);
                    self.stage = Stage::AfterArguments;
                }
                Stage::Flowing | Stage::AfterArguments => {}
                _ if depth == 0 => {
                    return self
                        .read_whole(tools, events)
                        .map_or(Outcome::NotACall, |()| Outcome::Call(end));
                }
                Stage::MayFlow if depth_before == 2 && depth == 1 => self.stage = Stage::Held,
                Stage::MayFlow if self.json.len() >= CHECKED_BYTES => {
                    self.stage = Stage::Held;
                    let has_name = self.json.contains("\"name\"");
                    if self.start_to_flow(tools, events).is_none() && self.is_bare && !has_name {
                        return Outcome::NotACall;
                    }
                }
                Stage::MayFlow | Stage::Held => {}
            }
        }
        if self.stage == Stage::Flowing {
            call::arguments(take(&mut self.json), events);
        }
        Outcome::Unfinished
    }

    /// Ends an object that lacks only its last brace, and says whether that made it a call.
    pub fn close(&mut self, tools: &Signatures, events: &mut Vec<ParseEvent>) -> bool {
        let can_close = self.respeller.depth() == 1 && !self.is_in_string();
        can_close && matches!(self.push("}", tools, events), Outcome::Call(_))
    }

    /// Sends what there is of a call that `max_tokens` cut off.
    pub fn abandon(&mut self, tools: &Signatures, events: &mut Vec<ParseEvent>) {
        if self.stage == Stage::MayFlow && self.start_to_flow(tools, events).is_some() {
            call::arguments(take(&mut self.json), events);
        }
    }

    fn accepts(&self, name: &str, tools: &Signatures) -> bool {
        tools.contains_key(name) || !self.is_bare && is_tool_name(name)
    }

    fn read_whole(&self, tools: &Signatures, events: &mut Vec<ParseEvent>) -> Option<()> {
        let mut object = members(&self.json)?;
        if let Some(function) = object.get("function").and_then(|inner| members(inner.get())) {
            object = function;
        }
        let name: String = serde_json::from_str(object.shift_remove("name")?.get()).ok()?;
        let given = ARGUMENT_KEYS.into_iter().find_map(|key| object.shift_remove(key));
        let arguments = match given {
            Some(given) if given.get() != "null" => members(given.get())?,
            _ => Members::new(),
        };
        let is_only_a_call = object.keys().all(|key| key == "type" || key == "id");
        if !is_only_a_call || !self.accepts(&name, tools) {
            return None;
        }
        events.extend(self.is_respelt.then_some(ParseEvent::Recovery("python_value")));
        let mut call = Call::begin(&name, tools.get(&name).cloned().unwrap_or_default(), events);
        call.add(arguments, events);
        call.end(events);
        Some(())
    }

    /// Begins the call, if the object so far is its name and the start of its arguments.
    fn start_to_flow(&mut self, tools: &Signatures, events: &mut Vec<ParseEvent>) -> Option<()> {
        let (first_key, rest) = string_after('{', &self.json)?;
        let (name, rest) = string_after(':', rest)?;
        let (second_key, rest) = string_after(',', rest)?;
        let arguments = rest.trim_start().strip_prefix(':')?.trim_start();
        let is_wrapped = string_after('{', arguments).zip(tools.get(&name));
        let is_wrapped =
            is_wrapped.is_some_and(|((key, _), tool)| is_wrapper_key(&name, tool, &key));
        let is_call = first_key == "name" && ARGUMENT_KEYS.contains(&second_key.as_str());
        if !is_call || !arguments.starts_with('{') || is_wrapped || !self.accepts(&name, tools) {
            return None;
        }
        self.json = arguments.into();
        self.stage = Stage::Flowing;
        events.push(ParseEvent::Call(name));
        Some(())
    }
}

/// The JSON string that follows `punctuation` at the start of `json`, and the rest.
fn string_after(punctuation: char, json: &str) -> Option<(String, &str)> {
    let json = json.trim_start().strip_prefix(punctuation)?;
    let mut strings = serde_json::Deserializer::from_str(json).into_iter();
    let string = strings.next()?.ok()?;
    Some((string, &json[strings.byte_offset()..]))
}
