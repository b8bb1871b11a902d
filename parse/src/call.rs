//! Writes one call's arguments as a JSON object, whatever markup they came in.

use std::{collections::HashSet, sync::Arc};

use indexmap::IndexMap;
use serde_json::{Value, value::RawValue};

use crate::{ParseEvent, Signature, argument::Argument, respell::Respeller};

/// Keys under which models put a whole call's arguments, as the APIs do.
const WRAPPER_KEYS: [&str; 6] = ["arguments", "input", "parameters", "args", "params", "kwargs"];
const MOST_WRAPPERS: usize = 4;

/// An object's members, each as the model wrote it.
pub type Members = IndexMap<String, Box<RawValue>>;

pub struct Call {
    name: String,
    signature: Arc<Signature>,
    given: HashSet<String>,
    /// The branches of the signature that an argument has contradicted.
    ruled_out: HashSet<usize>,
}

/// An argument whose value has not ended.
pub enum OpenArgument {
    Flowing(String, Argument),
    /// The key and the text of what may be the call's arguments, wrapped once too often.
    Wrapper(String, Option<bool>, String),
}

/// Reads an object in JSON or in Python's spelling, or a JSON string that holds one.
pub fn members(text: &str) -> Option<Members> {
    let json = Respeller::respell(text);
    let unquoted = serde_json::from_str::<String>(&json).map(|inner| Respeller::respell(&inner));
    serde_json::from_str(&unquoted.unwrap_or(json)).ok()
}

impl Call {
    pub fn begin(name: &str, signature: Arc<Signature>, events: &mut Vec<ParseEvent>) -> Self {
        events.push(ParseEvent::Call(name.into()));
        Self { name: name.into(), signature, given: HashSet::new(), ruled_out: HashSet::new() }
    }

    pub fn has_arguments(&self) -> bool {
        !self.given.is_empty()
    }

    /// Whether `key` is one of the tool's parameters, and has not been given.
    pub fn awaits(&self, key: &str) -> bool {
        self.signature.declares(key) && !self.given.contains(key)
    }

    pub fn open(
        &mut self,
        key: String,
        is_string: Option<bool>,
        events: &mut Vec<ParseEvent>,
    ) -> OpenArgument {
        if is_wrapper_key(&self.name, &self.signature, &key) {
            return OpenArgument::Wrapper(key, is_string, String::new());
        }
        let argument = self.open_as_written(&key, is_string, events);
        OpenArgument::Flowing(key, argument)
    }

    pub fn close(&mut self, argument: OpenArgument, events: &mut Vec<ParseEvent>) {
        let (key, argument) = match argument {
            OpenArgument::Flowing(key, argument) => (key, argument),
            OpenArgument::Wrapper(key, is_string, text) => {
                if let Some(inner) = self.unwrapped(&text, MOST_WRAPPERS) {
                    events.push(ParseEvent::Recovery("wrapped_arguments"));
                    return self.add_as_written(inner, events);
                }
                let mut argument = self.open_as_written(&key, is_string, events);
                arguments(argument.push(&text), events);
                (key, argument)
            }
        };
        self.ruled_out.extend(self.signature.branches_against(&key, argument.beginning()));
        let (json, slip) = argument.close();
        events.extend(slip.map(ParseEvent::Recovery));
        arguments(json, events);
    }

    /// Sends what there is of a value that will never end. The call stays open.
    pub fn abandon(&mut self, argument: OpenArgument, events: &mut Vec<ParseEvent>) {
        let argument = match argument {
            OpenArgument::Flowing(_, argument) => argument,
            OpenArgument::Wrapper(key, is_string, text) => {
                let mut argument = self.open_as_written(&key, is_string, events);
                arguments(argument.push(&text), events);
                argument
            }
        };
        arguments(argument.unsent().into(), events);
    }

    /// Adds the arguments of a JSON object.
    pub fn add(&mut self, members: Members, events: &mut Vec<ParseEvent>) {
        for (key, value) in members {
            let is_wrapper = is_wrapper_key(&self.name, &self.signature, &key);
            let inner = is_wrapper.then(|| self.unwrapped(value.get(), MOST_WRAPPERS)).flatten();
            events.extend(inner.as_ref().map(|_| ParseEvent::Recovery("wrapped_arguments")));
            self.add_as_written(inner.unwrap_or_else(|| [(key, value)].into()), events);
        }
    }

    pub fn end(self, events: &mut Vec<ParseEvent>) {
        arguments(if self.has_arguments() { "}" } else { "{}" }.into(), events);
        events.push(ParseEvent::CallEnd);
    }

    /// The arguments inside `text`, if it is an object of the tool's own parameters.
    fn unwrapped(&self, text: &str, wrappers_left: usize) -> Option<Members> {
        let inner = members(text)?;
        match inner.first() {
            Some((key, value))
                if inner.len() == 1 && is_wrapper_key(&self.name, &self.signature, key) =>
            {
                self.unwrapped(value.get(), wrappers_left.checked_sub(1)?)
            }
            _ => {
                let is_new = inner.keys().all(|key| !self.given.contains(key));
                let is_own =
                    inner.is_empty() || inner.keys().any(|key| self.signature.declares(key));
                (is_new && is_own).then_some(inner)
            }
        }
    }

    fn add_as_written(&mut self, members: Members, events: &mut Vec<ParseEvent>) {
        for (key, value) in members {
            self.write_key(&key, events);
            arguments(value.get().into(), events);
        }
    }

    fn open_as_written(
        &mut self,
        key: &str,
        is_string: Option<bool>,
        events: &mut Vec<ParseEvent>,
    ) -> Argument {
        self.write_key(key, events);
        let (argument, opening) =
            Argument::open(is_string, self.signature.types(key, &self.ruled_out));
        arguments(opening.into(), events);
        argument
    }

    fn write_key(&mut self, key: &str, events: &mut Vec<ParseEvent>) {
        let before = if self.has_arguments() { ", " } else { "{" };
        if !self.given.insert(key.into()) {
            events.push(ParseEvent::Recovery("repeated_parameter"));
        }
        arguments(format!("{before}{}: ", Value::from(key)), events);
    }
}

impl OpenArgument {
    pub fn push(&mut self, more: &str, events: &mut Vec<ParseEvent>) {
        match self {
            Self::Flowing(_, argument) => arguments(argument.push(more), events),
            Self::Wrapper(_, _, text) => *text += more,
        }
    }
}

pub fn is_wrapper_key(tool: &str, signature: &Signature, key: &str) -> bool {
    (WRAPPER_KEYS.contains(&key) || key == tool) && !signature.declares(key)
}

pub fn arguments(json: String, events: &mut Vec<ParseEvent>) {
    events.extend((!json.is_empty()).then_some(ParseEvent::Arguments(json)));
}
