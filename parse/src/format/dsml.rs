//! DeepSeek's markup. V4.1 has a space before each tag's name, and `calls` for `tool_calls`.
//!
//! ```text
//! <｜DSML｜tool_calls>
//! <｜DSML｜invoke name="NAME">
//! <｜DSML｜parameter name="KEY" string="true">VALUE</｜DSML｜parameter>
//! </｜DSML｜invoke>
//! </｜DSML｜tool_calls>
//! ```

use super::{CallFormat, NoTag, Spelling, Tag, after, first_of, fixed};

/// What may stand around `DSML`. Models double the bars, type them in ASCII and move the slash.
const AROUND_MARK: [char; 4] = ['｜', '|', '/', ' '];

pub struct Dsml;
pub struct SpacedDsml;

impl CallFormat for Dsml {
    fn tag(&self, text: &str) -> Result<(Tag, usize), NoTag> {
        tag(text, self.spelling().value_close, "</tool_calls>")
    }

    fn spelling(&self) -> Spelling {
        Spelling {
            gap: "\n\n",
            opening: "<｜DSML｜",
            block_open: "tool_calls>\n<｜DSML｜",
            next_call: "<｜DSML｜",
            block_close: "</｜DSML｜tool_calls>",
            separator: "",
            blank_line: "\n",
            call_close: "</｜DSML｜invoke>\n",
            value_close: "</｜DSML｜parameter>",
            after_value: "\n",
        }
    }

    fn call_head(&self, tool: &str) -> String {
        format!("invoke name=\"{tool}\">\n")
    }

    fn argument_head(&self, key: &str, is_string: bool) -> String {
        format!("<｜DSML｜parameter name=\"{key}\" string=\"{is_string}\">")
    }
}

impl CallFormat for SpacedDsml {
    fn tag(&self, text: &str) -> Result<(Tag, usize), NoTag> {
        tag(text, self.spelling().value_close, "</calls>")
    }

    fn spelling(&self) -> Spelling {
        Spelling {
            block_open: " calls>\n<｜DSML｜",
            block_close: "</｜DSML｜ calls>",
            call_close: "</｜DSML｜ invoke>\n",
            value_close: "</｜DSML｜ parameter>",
            ..Dsml.spelling()
        }
    }

    fn call_head(&self, tool: &str) -> String {
        format!(" {}", Dsml.call_head(tool))
    }

    fn argument_head(&self, key: &str, is_string: bool) -> String {
        format!("<｜DSML｜ parameter name=\"{key}\" string=\"{is_string}\">")
    }
}

fn tag(text: &str, value_close: &str, unmarked_block_close: &str) -> Result<(Tag, usize), NoTag> {
    let unmarked =
        ["</parameter>", "</invoke>", unmarked_block_close].map(|tag| (tag, Tag::UnmarkedClose));
    first_of([marked(text, value_close), fixed(text, &unmarked)])
}

fn marked(text: &str, value_close: &str) -> Result<(Tag, usize), NoTag> {
    let from_mark = after(text, "<")?.trim_start_matches(AROUND_MARK);
    let from_word = after(from_mark, "DSML")?.trim_start_matches(AROUND_MARK);
    let word_start = text.len() - from_word.len();
    // A tag whose `>` is missing ends where the next one begins.
    let end = from_word.find(['>', '<']).ok_or(NoTag::NotYet)?;
    let head = &from_word[..end];
    let has_end = from_word[end..].starts_with('>');
    if !has_end && head.trim_end().contains(['\n', '`']) {
        return Err(NoTag::Never);
    }
    let length = word_start + end + usize::from(has_end);
    let tag = if text.starts_with(value_close) {
        Tag::ValueClose
    } else {
        classify(head, text[..word_start].contains('/'))
    };
    let is_prose = !has_end && head.trim().contains(' ') && !matches!(tag, Tag::Invoke { .. });
    if is_prose { Err(NoTag::Never) } else { Ok((tag, length)) }
}

/// Goes by a tag's attributes first, since its name is what models misspell.
fn classify(head: &str, is_closing: bool) -> Tag {
    let (word, attributes) = head.split_once(char::is_whitespace).unwrap_or((head, ""));
    let closes = attributes.trim_end().ends_with('/');
    let attributes = attributes.trim_end().trim_end_matches('/');
    let is_string =
        attribute(attributes, "string").and_then(|flag| flag.to_lowercase().parse().ok());
    match attribute(attributes, "name") {
        Some(key) if word.starts_with("par") || is_string.is_some() => {
            Tag::Parameter { key: key.into(), is_string }
        }
        Some(name) => Tag::Invoke { name: name.trim().into(), closes },
        None if word.starts_with("inv") => Tag::CallClose,
        None if word.starts_with("par") => Tag::MisspeltClose,
        None if !is_closing => Tag::BlockOpen,
        None if word.contains("call") || word.contains("tool") => Tag::BlockClose,
        None => Tag::MisspeltClose,
    }
}

/// Reads `name="value"`, with either kind of quote, with none, or without the closing one.
fn attribute<'a>(mut attributes: &'a str, wanted: &str) -> Option<&'a str> {
    loop {
        let (name, rest) = attributes.split_once('=')?;
        let rest = rest.trim_start();
        let (value, rest) = match rest.chars().next()? {
            quote @ ('"' | '\'') => rest[1..].split_once(quote).unwrap_or((&rest[1..], "")),
            _ => rest.split_once(char::is_whitespace).unwrap_or((rest, "")),
        };
        if name.trim() == wanted {
            return Some(value.trim_end_matches('"'));
        }
        attributes = rest;
    }
}
