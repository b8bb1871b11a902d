//! Follows the references in a JSON schema, and finds the types that its parts allow.

use std::{
    cell::{OnceCell, RefCell},
    collections::HashMap,
    ops::{BitAnd, BitOr},
};

use percent_encoding::percent_decode_str;
use serde_json::Value;

/// References may form a cycle. Beyond this depth, a schema allows every type.
const DEEPEST: usize = 64;
const TYPE_NAMES: [&str; 7] = ["string", "integer", "number", "boolean", "null", "array", "object"];

/// A set of JSON types, with a bit for each of [`TYPE_NAMES`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct JsonTypes(u8);

/// A whole schema. Each of its parts is looked at once, however often it is referred to.
pub struct Schema<'a> {
    pub root: &'a Value,
    types: RefCell<HashMap<*const Value, JsonTypes>>,
    /// The parts that have an `$anchor` or an `$id`, by the reference that names them.
    anchors: OnceCell<HashMap<String, &'a Value>>,
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, types: RefCell::default(), anchors: OnceCell::new() }
    }

    /// What `part` refers to, if it has a `$ref` that leads into this schema.
    pub fn target(&self, part: &Value) -> Option<&'a Value> {
        let reference = percent_decode_str(part["$ref"].as_str()?).decode_utf8().ok()?;
        let own_id = self.root["$id"].as_str().unwrap_or_default();
        let reference = reference.strip_prefix(own_id).unwrap_or(&reference);
        let pointed = reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer));
        pointed.or_else(|| self.anchors.get_or_init(|| anchors(self.root)).get(reference).copied())
    }

    pub fn types(&self, part: &'a Value) -> JsonTypes {
        self.types_within(part, DEEPEST)
    }

    fn types_within(&self, part: &'a Value, depth: usize) -> JsonTypes {
        let Some(depth) = depth.checked_sub(1) else { return JsonTypes::ANY };
        if let Some(&known) = self.types.borrow().get(&(part as *const _)) {
            return known;
        }
        self.types.borrow_mut().insert(part, JsonTypes::ANY);
        let of = |inner: &'a Value| self.types_within(inner, depth);
        let list = |keyword| part[keyword].as_array().into_iter().flatten();
        let alternatives =
            ["anyOf", "oneOf"].map(|keyword| list(keyword).map(of).reduce(BitOr::bitor));
        let conditions = list("allOf").chain(self.target(part)).map(of);
        let types = conditions
            .chain(alternatives.into_iter().flatten())
            .fold(JsonTypes::stated_in(part), BitAnd::bitand);
        self.types.borrow_mut().insert(part, types);
        types
    }
}

fn anchors(root: &Value) -> HashMap<String, &Value> {
    let mut anchors = HashMap::new();
    let mut pending = vec![root];
    while let Some(part) = pending.pop() {
        anchors.extend(part["$anchor"].as_str().map(|name| (format!("#{name}"), part)));
        anchors.extend(part["$id"].as_str().map(|id| (id.into(), part)));
        pending.extend(part.as_array().into_iter().flatten());
        pending.extend(part.as_object().into_iter().flat_map(|members| members.values()));
    }
    anchors
}

/// The values of `enum` or `const`.
pub fn listed_values(schema: &Value) -> impl Iterator<Item = &Value> {
    schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"))
}

impl JsonTypes {
    pub const ANY: Self = Self((1 << TYPE_NAMES.len()) - 1);
    pub const STRING: Self = Self(1);
    const INTEGER: Self = Self(2);

    /// What a part says itself, apart from its references and its alternatives.
    fn stated_in(part: &Value) -> Self {
        let named =
            part["type"].as_array().map_or(std::slice::from_ref(&part["type"]), Vec::as_slice);
        let named = named.iter().filter_map(|name| Self::named(name.as_str()?));
        let listed = listed_values(part).map(Self::of);
        let nullable = Self::named("null").filter(|_| part["nullable"] == true);
        let stated = named.reduce(BitOr::bitor).or_else(|| listed.reduce(BitOr::bitor));
        nullable.into_iter().fold(stated.unwrap_or(Self::ANY), BitOr::bitor)
    }

    fn named(name: &str) -> Option<Self> {
        let own = Self(1 << TYPE_NAMES.iter().position(|known| known.eq_ignore_ascii_case(name))?);
        Some(if name == "number" { own | Self::INTEGER } else { own })
    }

    fn of(value: &Value) -> Self {
        let name = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        Self::named(name).unwrap_or(Self::ANY)
    }

    /// Any number passes for an integer.
    pub fn allows(self, value: &Value) -> bool {
        (self & Self::of(value)).0 != 0
    }

    pub fn has_string(self) -> bool {
        self & Self::STRING == Self::STRING
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        (0..).zip(TYPE_NAMES).filter(move |(bit, _)| self.0 >> bit & 1 == 1).map(|(_, name)| name)
    }
}

impl BitAnd for JsonTypes {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for JsonTypes {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
