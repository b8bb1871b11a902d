//! Calls that are one JSON object each.

use serde_json::Value;

use super::{CallFormat, NoTag, Spelling, Tag, fixed};

/// The format of Qwen2.5, Qwen3 and Hermes.
///
/// ```text
/// <tool_call>
/// {"name": "NAME", "arguments": {"KEY": VALUE}}
/// </tool_call>
/// ```
pub struct TaggedJson;

/// Llama 3.1's format, in which `{"name": "NAME", "parameters": {"KEY": VALUE}}` is the whole
/// reply.
pub struct BareJson;

impl CallFormat for TaggedJson {
    fn tag(&self, text: &str) -> Result<(Tag, usize), NoTag> {
        fixed(
            text,
            &[("<tool_call>", Tag::CallOpen(String::new())), ("</tool_call>", Tag::CallClose)],
        )
    }

    fn spelling(&self) -> Spelling {
        Spelling {
            opening: "<tool_call>",
            next_call: "\n<tool_call>",
            separator: ", ",
            call_close: "}}\n</tool_call>",
            ..Spelling::default()
        }
    }

    fn call_head(&self, tool: &str) -> String {
        format!("\n{{\"name\": {}, \"arguments\": {{", Value::from(tool))
    }

    fn argument_head(&self, key: &str, _: bool) -> String {
        format!("{}: ", Value::from(key))
    }
}

impl CallFormat for BareJson {
    fn tag(&self, text: &str) -> Result<(Tag, usize), NoTag> {
        fixed(text, &[("<|python_tag|>", Tag::CallOpen(String::new()))])
    }

    fn spelling(&self) -> Spelling {
        Spelling { opening: "{\"name\":", separator: ", ", call_close: "}}", ..Spelling::default() }
    }

    fn call_head(&self, tool: &str) -> String {
        format!(" {}, \"parameters\": {{", Value::from(tool))
    }

    fn argument_head(&self, key: &str, is_string: bool) -> String {
        TaggedJson.argument_head(key, is_string)
    }
}
