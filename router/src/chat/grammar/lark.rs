//! Gathers a grammar's rules, and bounds its size and the work of making it.

use serde_json::{Value, json};

/// Each parameter repeats the definitions that it uses, so a grammar can outgrow its request.
const LARGEST_BYTES: usize = 2 << 20;
/// References and alternatives multiply. This many steps take a few tens of milliseconds.
const MOST_STEPS: usize = 500_000;

#[derive(Default)]
pub struct Lark {
    rules: Vec<String>,
    bytes: usize,
    steps: usize,
}

impl Lark {
    /// Counts steps of the work, and fails once they are too many.
    pub fn spend(&mut self, steps: usize) -> Result<(), String> {
        self.steps += steps;
        if self.steps > MOST_STEPS {
            return Err(format!("its references and alternatives come to over {MOST_STEPS} parts"));
        }
        Ok(())
    }

    /// Adds a rule, and gives its name.
    pub fn rule(&mut self, body: &str) -> Result<String, String> {
        self.define("rule", |name| format!("{name}: {body}"))
    }

    /// Adds what `definition` makes of a new name that begins with `stem`, and gives that name.
    pub fn define(
        &mut self,
        stem: &str,
        definition: impl FnOnce(&str) -> String,
    ) -> Result<String, String> {
        let name = format!("{stem}{}", self.rules.len());
        let rule = definition(&name);
        self.bytes += rule.len();
        if self.bytes > LARGEST_BYTES {
            return Err(format!("the grammar is over {LARGEST_BYTES} bytes"));
        }
        self.rules.push(rule);
        Ok(name)
    }

    /// A rule for any text up to the first `end`, and that.
    pub fn text_until(&mut self, end: &str) -> Result<String, String> {
        self.define("rule", |name| format!("{name}[lazy]: TEXT {}", literal(end)))
    }

    /// A rule for JSON that fits `schema`. It allows no free whitespace, which a model that is lost
    /// can write for ever. Unless it `is_strict`, keywords that cannot be enforced are ignored.
    pub fn json(&mut self, mut schema: Value, is_strict: bool) -> Result<String, String> {
        schema["x-guidance"] = json!({
            "whitespace_flexible": false,
            "item_separator": ", ?",
            "key_separator": ": ?",
            "coerce_one_of": !is_strict,
            "lenient": !is_strict,
        });
        self.rule(&format!("%json {schema}"))
    }

    pub fn starting_with(self, start: &str) -> String {
        format!("start: {start}\nTEXT: /(.|\\n)*/\n{}", self.rules.join("\n"))
    }
}

/// Nothing, for no text.
pub fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}

pub fn optional(text: &str) -> String {
    if text.is_empty() { String::new() } else { literal(text) + "?" }
}

/// The texts in which a JSON schema's `pattern` is found.
pub fn matching(pattern: &str) -> String {
    let (before, pattern) = pattern.strip_prefix('^').map_or(("TEXT", pattern), |rest| ("", rest));
    let inner = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
    let (after, pattern) = inner.map_or(("TEXT", pattern), |rest| ("", rest));
    format!("({before} /(?:{})/ {after})", between_slashes(pattern))
}

/// `pattern` as it can stand between two slashes on one line.
fn between_slashes(pattern: &str) -> String {
    let mut escaped = String::new();
    let mut characters = pattern.chars();
    while let Some(first) = characters.next() {
        let is_escape = first == '\\';
        let character = if is_escape { characters.next().unwrap_or('\\') } else { first };
        match character {
            '/' | '\n' | '\r' => escaped += &format!(r"\x{:02X}", character as u8),
            // In a JSON schema, `\d` and `\w` match only ASCII.
            'd' if is_escape => escaped += "[0-9]",
            'w' if is_escape => escaped += "[0-9A-Za-z_]",
            _ => escaped.extend(is_escape.then_some('\\').into_iter().chain([character])),
        }
    }
    escaped
}
