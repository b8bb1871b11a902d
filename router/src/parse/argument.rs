//! Turns one argument's raw text into JSON as it comes.

use serde_json::Value;

use crate::chat::JsonTypes;

/// A value that is not a string is kept back and checked, so that it can be sent as a string if
/// it is not JSON. One that has been sound for this many bytes is trusted, and flows.
const CHECKED_BYTES: usize = 2048;

pub enum Argument {
    String,
    /// A value that is held back: the types that its schema allows, if the markup does not say
    /// whether it is a string, and its text so far.
    Held(Option<JsonTypes>, String),
    Trusted,
}

impl Argument {
    /// Begins an argument, and gives the JSON that can be sent at once.
    pub fn open(is_string: Option<bool>, types: JsonTypes) -> (Self, &'static str) {
        match is_string {
            Some(true) => (Self::String, "\""),
            None if types.is_only_string() => (Self::String, "\""),
            Some(false) => (Self::Held(None, String::new()), ""),
            None => (Self::Held(Some(types), String::new()), ""),
        }
    }

    pub fn push(&mut self, text: &str) -> String {
        let (types, held) = match self {
            Self::String => return escaped(text),
            Self::Trusted => return text.into(),
            Self::Held(types, held) => (types, held),
        };
        let was_short = held.len() < CHECKED_BYTES;
        held.push_str(text);
        if !was_short || held.len() < CHECKED_BYTES {
            return String::new();
        }
        let start = &held.as_bytes()[..CHECKED_BYTES];
        let may_be_text = types.as_ref().is_some_and(JsonTypes::has_string);
        let sound = serde_json::from_slice::<serde::de::IgnoredAny>(start)
            .is_err_and(|error| error.is_eof());
        let (next, json) = match (sound, may_be_text) {
            (true, false) => (Self::Trusted, std::mem::take(held)),
            (false, true) => (Self::String, format!("\"{}", escaped(held))),
            _ => return String::new(),
        };
        *self = next;
        json
    }

    pub fn take_unsent(&mut self) -> String {
        if let Self::Held(_, text) = self { std::mem::take(text) } else { String::new() }
    }

    /// The rest of the JSON, and whether a value that should have been JSON was not.
    pub fn close(self) -> (String, bool) {
        let Self::Held(types, text) = self else {
            return (if matches!(self, Self::String) { "\"" } else { "" }.into(), false);
        };
        match serde_json::from_str::<Value>(&text) {
            Ok(value) if types.as_ref().is_none_or(|types| types.reads_as_json(&value)) => {
                (text, false)
            }
            _ => (Value::from(text).to_string(), !types.is_some_and(|types| types.has_string())),
        }
    }
}

fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
