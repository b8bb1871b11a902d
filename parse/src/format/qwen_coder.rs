//! Qwen3-Coder's markup. The newline at each end of a value belongs to the tags.
//!
//! ```text
//! <tool_call>
//! <function=NAME>
//! <parameter=KEY>
//! VALUE
//! </parameter>
//! </function>
//! </tool_call>
//! ```

use super::{CallFormat, NoTag, Spelling, Tag, after, first_of, fixed};

pub struct QwenCoder;

impl CallFormat for QwenCoder {
    fn tag(&self, text: &str) -> Result<(Tag, usize), NoTag> {
        let others = [
            ("<tool_call>", Tag::BlockOpen),
            ("</tool_call>", Tag::BlockClose),
            ("</function>", Tag::CallClose),
            ("</parameter>", Tag::ValueClose),
        ];
        let invoke = named(text, "<function=")
            .map(|(name, length)| (Tag::Invoke { name, closes: false }, length));
        let parameter = named(text, "<parameter=")
            .map(|(key, length)| (Tag::Parameter { key, is_string: None }, length));
        first_of([fixed(text, &others), invoke, parameter])
    }

    fn spelling(&self) -> Spelling {
        Spelling {
            opening: "<tool_call>",
            next_call: "\n<tool_call>",
            call_close: "</function>\n</tool_call>",
            value_close: "\n</parameter>",
            after_value: "\n",
            ..Spelling::default()
        }
    }

    fn call_head(&self, tool: &str) -> String {
        format!("\n<function={tool}>\n")
    }

    fn argument_head(&self, key: &str, _: bool) -> String {
        format!("<parameter={key}>\n")
    }
}

/// The name in a tag that begins with `start`, and the tag's length with its newline.
fn named(text: &str, start: &str) -> Result<(String, usize), NoTag> {
    let from_name = after(text, start)?;
    let (name, rest) = from_name.split_at(from_name.find(['>', '<', '\n']).ok_or(NoTag::NotYet)?);
    let rest = after(rest, ">")?;
    if rest.is_empty() {
        return Err(NoTag::NotYet);
    }
    let rest = rest.strip_prefix('\n').unwrap_or(rest);
    Ok((name.trim().trim_matches('"').into(), text.len() - rest.len()))
}
