//! GLM's markup.
//!
//! ```text
//! <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
//! ```

use super::{CallFormat, NoTag, Spelling, Tag, after, first_of, fixed};

pub struct Glm;

impl CallFormat for Glm {
    fn tag(&self, text: &str) -> Result<(Tag, usize), NoTag> {
        let others = [
            ("</tool_call>", Tag::CallClose),
            ("</arg_key>", Tag::KeyClose),
            ("<arg_value>", Tag::ValueOpen),
            ("</arg_value>", Tag::ValueClose),
        ];
        fixed(text, &others).or_else(|missing| {
            first_of([Err(missing), call_open(text), key_open(text), misspelt_close(text)])
        })
    }

    fn spelling(&self) -> Spelling {
        Spelling {
            opening: "<tool_call>",
            next_call: "<tool_call>",
            call_close: "</tool_call>",
            value_close: "</arg_value>",
            ..Spelling::default()
        }
    }

    fn call_head(&self, tool: &str) -> String {
        tool.into()
    }

    fn argument_head(&self, key: &str, _: bool) -> String {
        format!("<arg_key>{key}</arg_key><arg_value>")
    }
}

fn call_open(text: &str) -> Result<(Tag, usize), NoTag> {
    let from_name = after(text, "<tool_call>")?.trim_start();
    let end = from_name.find(|c: char| c.is_whitespace() || c == '<' || c == '{');
    let (name, rest) = from_name.split_at(end.ok_or(NoTag::NotYet)?);
    Ok((Tag::CallOpen(name.into()), text.len() - rest.len()))
}

fn key_open(text: &str) -> Result<(Tag, usize), NoTag> {
    let from_key = after(text, "<arg_key>")?;
    let (key, rest) = from_key.split_at(from_key.find('<').ok_or(NoTag::NotYet)?);
    Ok((Tag::KeyOpen(key.trim().into()), text.len() - rest.len()))
}

/// Such as `</arg_val>` or `</tool_calls>`.
fn misspelt_close(text: &str) -> Result<(Tag, usize), NoTag> {
    let close = |start, tag: Tag| {
        let rest = after(text, start)?.trim_start_matches(|c: char| c.is_ascii_lowercase());
        Ok((tag, text.len() - after(rest, ">")?.len()))
    };
    first_of([close("</arg_", Tag::MisspeltClose), close("</tool_c", Tag::CallClose)])
}
