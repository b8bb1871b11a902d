//! JSON as Python's `json.dumps` writes it, which is what models saw in training.

use std::{fmt::Write, iter::repeat_n};

use serde_json::Value;

#[derive(Default)]
pub struct Style {
    pub indent: Option<usize>,
    /// Between items, and after a key.
    pub separators: Option<(String, String)>,
    pub sort_keys: bool,
    pub ensure_ascii: bool,
}

impl Style {
    pub fn dumps(&self, value: &Value) -> String {
        let mut out = String::new();
        self.write(value, 0, &mut out);
        out
    }

    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        match value {
            Value::Array(items) => {
                self.group(['[', ']'], items.iter().map(|item| (None, item)).collect(), depth, out);
            }
            Value::Object(fields) => {
                let mut fields: Vec<_> = fields.iter().map(|(key, v)| (Some(key), v)).collect();
                if self.sort_keys {
                    fields.sort_by_key(|(key, _)| *key);
                }
                self.group(['{', '}'], fields, depth, out);
            }
            Value::String(text) => self.string(text, out),
            Value::Number(number) if number.is_f64() => out.extend(number.as_f64().map(float)),
            other => out.push_str(&other.to_string()),
        }
    }

    fn group(
        &self,
        [open, close]: [char; 2],
        entries: Vec<(Option<&String>, &Value)>,
        depth: usize,
        out: &mut String,
    ) {
        let usual = (if self.indent.is_some() { "," } else { ", " }, ": ");
        let (comma, colon) = self.separators.as_ref().map_or(usual, |(a, b)| (a, b));
        let new_line = |depth: usize, out: &mut String| {
            if let Some(indent) = self.indent.filter(|_| !entries.is_empty()) {
                out.push('\n');
                out.extend(repeat_n(' ', indent * depth));
            }
        };
        out.push(open);
        for (position, (key, value)) in entries.iter().enumerate() {
            out.push_str(if position > 0 { comma } else { "" });
            new_line(depth + 1, out);
            if let Some(key) = key {
                self.string(key, out);
                out.push_str(colon);
            }
            self.write(value, depth + 1, out);
        }
        new_line(depth, out);
        out.push(close);
    }

    fn string(&self, text: &str, out: &mut String) {
        let quoted = Value::from(text).to_string();
        if !self.ensure_ascii {
            return out.push_str(&quoted);
        }
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(ascii @ ..0x7F) => out.push(ascii.into()),
                _ => drop(write!(out, "\\u{unit:04x}")),
            }
        }
    }
}

/// Rust's `{:?}` turns to exponents at the same sizes as Python, but writes them shorter.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_style_is_written_as_python_writes_it() {
        let value = json!({"b": [1.0, 1e-5, 1e16, 0.0001, -2], "a": {}, "<é🙂>": "\n\u{1}"});
        assert_eq!(
            Style::default().dumps(&value),
            r#"{"b": [1.0, 1e-05, 1e+16, 0.0001, -2], "a": {}, "<é🙂>": "\n\u0001"}"#
        );
        let style =
            Style { indent: Some(1), sort_keys: true, ensure_ascii: true, separators: None };
        assert_eq!(
            style.dumps(&json!({"b": [1], "a": {}, "🙂": null})),
            "{\n \"a\": {},\n \"b\": [\n  1\n ],\n \"\\ud83d\\ude42\": null\n}"
        );
    }
}
