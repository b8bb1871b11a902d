//! Turns one argument's raw text into JSON as it comes.

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::{JsonTypes, respell::Respeller};

/// A value that is not a string is kept back and checked, so that it can be sent as a string if
/// it is not JSON. One that has been sound for this many bytes is trusted, and flows.
pub const CHECKED_BYTES: usize = 2048;

pub struct Argument {
    /// What the markup says, if it says anything.
    is_string: Option<bool>,
    types: JsonTypes,
    /// The value so far, or of one that flows its beginning.
    text: String,
    flow: Flow,
}

enum Flow {
    Held,
    AsString,
    AsJson(Respeller),
}

impl Argument {
    /// Begins an argument, and gives the JSON that can be sent at once.
    pub fn open(is_string: Option<bool>, types: JsonTypes) -> (Self, &'static str) {
        let flows = is_string.map_or(types == JsonTypes::STRING, |said| said && types.has_string());
        let (flow, opening) = if flows { (Flow::AsString, "\"") } else { (Flow::Held, "") };
        (Self { is_string, types, text: String::new(), flow }, opening)
    }

    /// The value's first bytes, and all of a short one.
    pub fn beginning(&self) -> &str {
        &self.text
    }

    pub fn push(&mut self, text: &str) -> String {
        let was_short = self.text.len() < CHECKED_BYTES;
        if was_short || matches!(self.flow, Flow::Held) {
            self.text.push_str(text);
        }
        let mut json = String::new();
        match &mut self.flow {
            Flow::AsString => json = escaped(text),
            Flow::AsJson(respeller) => respeller.push_str(text, &mut json),
            Flow::Held if was_short && self.text.len() >= CHECKED_BYTES => {
                json = self.start_to_flow()
            }
            Flow::Held => {}
        }
        json
    }

    /// The text of a value that is held back, for a call that will never be complete.
    pub fn unsent(&self) -> &str {
        if matches!(self.flow, Flow::Held) { &self.text } else { "" }
    }

    /// The rest of the JSON, and the kind of slip that was repaired, if any.
    pub fn close(self) -> (String, Option<&'static str>) {
        match self.flow {
            Flow::Held => self.read_whole(),
            Flow::AsString => ("\"".into(), None),
            Flow::AsJson(mut respeller) => {
                let mut json = String::new();
                respeller.finish(&mut json);
                (json, None)
            }
        }
    }

    fn may_be_text(&self) -> bool {
        self.types.has_string()
            && (self.is_string != Some(false) || self.types == JsonTypes::STRING)
    }

    fn start_to_flow(&mut self) -> String {
        let (start, rest) = self.text.split_at(self.text.ceil_char_boundary(CHECKED_BYTES));
        let mut respeller = Respeller::default();
        let mut json = String::new();
        respeller.push_str(start, &mut json);
        let error = serde_json::from_str::<IgnoredAny>(&json).err();
        // A number that is cut after its sign or its point is no error of the model's.
        let is_sound = error.is_some_and(|error| error.is_eof() || json.ends_with(['-', '+', '.']));
        match (is_sound, self.may_be_text()) {
            (true, false) if respeller.depth() > 0 => {
                respeller.push_str(rest, &mut json);
                self.flow = Flow::AsJson(respeller);
                json
            }
            (false, true) => {
                self.flow = Flow::AsString;
                format!("\"{}", escaped(&self.text))
            }
            _ => String::new(),
        }
    }

    fn read_whole(&self) -> (String, Option<&'static str>) {
        let Self { is_string, types, text, .. } = self;
        let as_string = || Value::from(text.as_str()).to_string();
        let fits = |json: &str| json.parse().is_ok_and(|value: Value| types.allows(&value));
        let mislabelled = (*is_string == Some(true)).then_some("wrong_type");
        match text.parse::<Value>() {
            Ok(Value::String(inner)) if !types.has_string() && fits(&inner) => {
                (inner, Some("wrong_type"))
            }
            Ok(Value::String(_)) if *is_string != Some(false) && types.has_string() => {
                (as_string(), None)
            }
            Ok(value) if types.allows(&value) => (text.clone(), mislabelled),
            Ok(Value::Null) if *is_string == Some(false) => (text.clone(), None),
            Ok(_) if types.has_string() => (as_string(), is_string.map(|_| "wrong_type")),
            _ if *is_string == Some(true) && !fits(&Respeller::respell(text)) => {
                (as_string(), None)
            }
            Ok(_) => (text.clone(), None),
            Err(_) if self.may_be_text() => (as_string(), is_string.map(|_| "value_is_not_json")),
            Err(_) => match Respeller::respell(text) {
                json if fits(&json) || json == "null" => (json, Some("python_value")),
                _ => (as_string(), Some("value_is_not_json")),
            },
        }
    }
}

fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
