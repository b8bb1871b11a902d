//! Parses a request's JSON, within limits that keep its tree a small multiple of real ones.

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value, json, value::RawValue};

use crate::error::ApiError;

/// The values in a body, apart from token ids. A million tokens of an agent's work have 60,000.
pub const MOST_VALUES: usize = 500_000;
/// What one value of a tree may take, with the spare capacity of its list or its object.
pub const VALUE_BYTES: usize = 300;
/// The most fields in a body, and the most values in a field that is not among [`LARGE_FIELDS`].
const MOST_SMALL_VALUES: usize = 10_000;
/// The fields in which many values can be right.
const LARGE_FIELDS: [&str; 13] = [
    "messages",
    "input",
    "system",
    "tools",
    "tool_choice",
    "response_format",
    "text",
    "output_config",
    "output_format",
    "chat_template_kwargs",
    "logit_bias",
    "stop_token_ids",
    "stop",
];
/// The fields that may be lists of token ids or of prompts.
const ID_FIELDS: [&str; 4] = ["prompt", "tokens", "input_ids", "text"];

pub struct Body {
    /// An object. Where a list of token ids stood, it has `[[]]`.
    pub json: Value,
    /// Those lists, unparsed: an id takes 4 bytes, and a value of a tree 72.
    pub lists: IndexMap<String, Box<RawValue>>,
    /// How many of [`MOST_VALUES`] are left for JSON inside strings.
    pub values_left: usize,
}

/// An upper bound on the values in some JSON, found without parsing it.
#[derive(Default)]
pub struct ValueCount {
    pub all: usize,
    /// Those that the outermost list or object holds itself.
    pub outermost: usize,
}

impl ValueCount {
    pub fn of(json: &[u8]) -> Self {
        let mut count = Self::default();
        let mut depth = 0usize;
        let mut at = 0;
        while let Some(&byte) = json.get(at) {
            at += 1;
            match byte {
                b'"' => at = end_of_string(json, at),
                b'[' | b'{' | b',' => {
                    depth += usize::from(byte != b',');
                    count.all += 1;
                    count.outermost += usize::from(depth == 1);
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                _ => {}
            }
        }
        count
    }
}

fn end_of_string(json: &[u8], mut at: usize) -> usize {
    while let Some(skipped) = json.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        at += skipped + 1;
        if json[at - 1] == b'"' {
            return at;
        }
        at += 1;
    }
    json.len()
}

pub fn parse(mut bytes: Vec<u8>) -> Result<Body, ApiError> {
    replace_lone_surrogates(&mut bytes);
    let bytes = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes);
    let invalid = |error| ApiError::Body(format!("is not a valid JSON object: {error}"));
    if ValueCount::of(bytes).outermost > MOST_SMALL_VALUES {
        return Err(ApiError::Body(format!(
            "must be a JSON object of at most {MOST_SMALL_VALUES} fields"
        )));
    }
    let fields: IndexMap<String, &RawValue> = serde_json::from_slice(bytes).map_err(invalid)?;

    let mut object = Map::new();
    let mut lists = IndexMap::new();
    let mut values_left = MOST_VALUES;
    for (name, raw) in fields {
        let values = ValueCount::of(raw.get().as_bytes()).all;
        // A field that is read refuses `[[]]` as being of the wrong type, and others are ignored.
        let value = if ID_FIELDS.contains(&&*name) && raw.get().starts_with('[') {
            lists.insert(name.clone(), raw.to_owned());
            json!([[]])
        } else if values > MOST_SMALL_VALUES && !LARGE_FIELDS.contains(&&*name) {
            json!([[]])
        } else {
            values_left = values_left.checked_sub(values).ok_or_else(|| too_many_values(&name))?;
            serde_json::from_str(raw.get()).map_err(invalid)?
        };
        object.insert(name, value);
    }
    Ok(Body { json: object.into(), lists, values_left })
}

pub fn too_many_values(field: &str) -> ApiError {
    ApiError::field(
        field,
        format!("is too large: a request may have at most {MOST_VALUES} JSON values"),
    )
}

/// About the memory that a tree takes.
pub fn footprint(value: &Value) -> usize {
    let inside = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(footprint).sum(),
        Value::Object(members) => {
            members.iter().map(|(key, value)| key.len() + footprint(value)).sum()
        }
        _ => 0,
    };
    inside + if value.is_array() || value.is_object() { VALUE_BYTES } else { size_of::<Value>() }
}

/// A list that is written an item at a time, so that no tree ever holds all of it.
pub fn raw_list(items: impl IntoIterator<Item = Value>) -> Box<RawValue> {
    let mut text = String::from("[");
    for item in items {
        text += if text.len() > 1 { "," } else { "" };
        text += &item.to_string();
    }
    RawValue::from_string(text + "]").unwrap_or_default()
}

/// Reads the fields that `T` has and ignores the rest. An error names its field.
pub fn fields<'a, T: Deserialize<'a>>(body: &'a Value) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(body)
        .map_err(|error| ApiError::field(error.path(), format!("is wrong: {}", error.inner())))
}

/// The first of these fields that is not null, with its name. Dots in a name lead into objects.
pub fn first_given<'a>(
    body: &'a Value,
    names: &[&'static str],
) -> Option<(&'static str, &'a Value)> {
    let lookup =
        |&name: &&'static str| (name, name.split('.').fold(body, |value, key| &value[key]));
    names.iter().map(lookup).find(|(_, value)| !value.is_null())
}

/// JavaScript clients send half of a pair when they cut a string. It becomes U+FFFD.
fn replace_lone_surrogates(json: &mut [u8]) {
    let unit_at = |json: &[u8], at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(skipped) = json.get(at..).and_then(|rest| rest.iter().position(|&b| b == b'\\'))
    {
        at += skipped;
        at += match (unit_at(json, at), unit_at(json, at + 6)) {
            (Some(0xD800..0xDC00), Some(0xDC00..0xE000)) => 12,
            (Some(0xD800..0xE000), _) => {
                json[at..at + 6].copy_from_slice(b"\\ufffd");
                6
            }
            _ => 2,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lone_halves_of_surrogate_pairs_are_replaced() {
        let body = parse(br#"{"a": "\ud83d\ud83d\ude42\\ud83d\ude42\u00e9"}"#.into()).unwrap();
        assert_eq!(body.json["a"], "\u{FFFD}🙂\\ud83d\u{FFFD}é");
    }

    #[test]
    fn a_byte_order_mark_and_unknown_fields_of_any_size_are_ignored() {
        let many = format!("[{}0]", "[],".repeat(MOST_VALUES));
        let body = |field: &str| {
            parse(format!("\u{FEFF}{{\"{field}\": {many}, \"n\": \"\\\",[\"}}").into())
        };
        assert_eq!(body("other").unwrap().json["n"], "\",[");
        assert_eq!(body("prompt").unwrap().lists["prompt"].get(), many);
        assert_eq!(body("messages").err(), Some(too_many_values("messages")));
    }
}
