//! The parts of a conversation that every API reads alike, and their limits.
//!
//! Each function that can fail takes the client's name for the field that it reads.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{body::fields, options::at_most};
use crate::{
    chat::{AnswerFormat, Message, PromptEnding, Tool, ToolCall, ToolChoice},
    error::ApiError,
    parse::is_tool_name,
};

pub const MOST_MESSAGES: usize = 100_000;
pub const MOST_TOOLS: usize = 1024;
const LARGEST_SCHEMA_BYTES: usize = 256 << 10;
const DEEPEST_SCHEMA: usize = 64;

pub fn check_message_count(field: &str, count: usize) -> Result<(), ApiError> {
    if count == 0 {
        return Err(ApiError::field(field, "must have at least 1 entry"));
    }
    at_most(field, count, MOST_MESSAGES)
}

/// The ending of a prompt whose last message the model is to go on with.
pub fn continuation(field: &str, messages: &[Message]) -> Result<PromptEnding, ApiError> {
    match messages.last() {
        Some(Message::Assistant { calls, .. }) if calls.is_empty() => {
            Ok(PromptEnding::InLastMessage)
        }
        _ => {
            Err(ApiError::field(field, "can be continued only if it ends in the assistant's text"))
        }
    }
}

pub fn template_variables(body: &Value) -> Result<Map<String, Value>, ApiError> {
    #[derive(Deserialize)]
    struct Fields {
        chat_template_kwargs: Option<Map<String, Value>>,
    }

    Ok(fields::<Fields>(body)?.chat_template_kwargs.unwrap_or_default())
}

/// The text of a string, of nothing, or of a list of parts in the spelling of any of the APIs.
pub fn text_of(content: &Value, field: &str, separator: &str) -> Result<String, ApiError> {
    let Value::Array(parts) = content else {
        let text = content.as_str().or(content.is_null().then_some("")).map(String::from);
        return text.ok_or_else(|| ApiError::field(field, "must be a string or a list of parts"));
    };
    let texts =
        parts.iter().enumerate().map(|(at, part)| text_of_part(part, &format!("{field}[{at}]")));
    Ok(texts.collect::<Result<Vec<_>, _>>()?.join(separator))
}

pub fn text_of_part<'a>(part: &'a Value, field: &str) -> Result<&'a str, ApiError> {
    let text = match part["type"].as_str() {
        Some("text" | "input_text" | "output_text") => part["text"].as_str(),
        Some("refusal") => part["refusal"].as_str(),
        Some(other) => {
            let problem = format!(
                "has type {other:?}, but the model reads only text: no images, audio or files"
            );
            return Err(ApiError::field(field, problem));
        }
        None => part.as_str(),
    };
    text.ok_or_else(|| ApiError::field(field, "must have type \"text\" and a `text` string"))
}

/// A call from an earlier turn. Arguments that are not a JSON object become one parameter, as
/// DeepSeek's encoder has it.
pub fn call(id: Option<&str>, name: String, arguments: Value) -> ToolCall {
    let arguments = match arguments {
        Value::Object(arguments) => arguments,
        Value::Null => Map::new(),
        Value::String(text) if text.is_empty() => Map::new(),
        other => {
            let parsed = other.as_str().and_then(|text| serde_json::from_str(text).ok());
            parsed.unwrap_or_else(|| Map::from_iter([("arguments".into(), other)]))
        }
    };
    ToolCall { id: id.unwrap_or_default().into(), name, arguments }
}

/// `function` is the object that the model is shown, with `name` and `parameters`.
pub fn tool(field: &str, function: Value) -> Result<Tool, ApiError> {
    let rule = "must have a name of 1 to 256 bytes, without spaces, quotes, `$`, `<` or `>`";
    let name = function["name"].as_str().filter(|name| is_tool_name(name));
    let name = name.ok_or_else(|| ApiError::field(field, rule))?.into();
    if !(function["parameters"].is_object() || function["parameters"].is_null()) {
        let rule = "must have a JSON schema, as an object, for its parameters";
        return Err(ApiError::field(field, rule));
    }
    check_size(field, &function)?;
    Ok(Tool { name, strict: function["strict"] == true, function })
}

/// A tool of an API that has no `function` object. Models were trained on that object, so one is
/// made, with the description and the strictness of the client's `definition`.
pub fn flat_tool(
    field: &str,
    name: &Value,
    parameters: &Value,
    definition: &Value,
) -> Result<Tool, ApiError> {
    let entries = [
        ("name", name),
        ("description", &definition["description"]),
        ("parameters", parameters),
        ("strict", &definition["strict"]),
    ];
    let given = entries.into_iter().filter(|(_, value)| !value.is_null());
    tool(field, given.map(|(key, value)| (key, value.clone())).collect())
}

fn check_size(field: &str, schema: &Value) -> Result<(), ApiError> {
    fn depth(value: &Value) -> usize {
        let items = value.as_array().into_iter().flatten();
        let inner = items.chain(value.as_object().into_iter().flat_map(Map::values));
        inner.map(|inner| 1 + depth(inner)).max().unwrap_or(0)
    }
    if depth(schema) <= DEEPEST_SCHEMA && schema.to_string().len() <= LARGEST_SCHEMA_BYTES {
        return Ok(());
    }
    let rule = format!(
        "may have at most {LARGEST_SCHEMA_BYTES} bytes and {DEEPEST_SCHEMA} levels of nesting"
    );
    Err(ApiError::field(field, rule))
}

/// `tool_choice` as OpenAI spells it.
pub fn tool_choice(choice: &Value, tools: &[Tool]) -> Result<ToolChoice, ApiError> {
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        _ if choice.is_null() => Ok(ToolChoice::Auto),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => any_tool(tools),
        (_, Some(name)) => named_tool(name, tools),
        _ => Err(ApiError::field(
            "tool_choice",
            "must be \"auto\", \"none\", \"required\" or a function's name in an object",
        )),
    }
}

pub fn any_tool(tools: &[Tool]) -> Result<ToolChoice, ApiError> {
    if tools.is_empty() {
        return Err(ApiError::field("tool_choice", "requires a call, but there are no `tools`"));
    }
    Ok(ToolChoice::Required)
}

pub fn named_tool(name: &str, tools: &[Tool]) -> Result<ToolChoice, ApiError> {
    if tools.iter().any(|tool| tool.name == name) {
        return Ok(ToolChoice::Named(name.into()));
    }
    Err(ApiError::field("tool_choice", format!("names {name:?}, which is not among the `tools`")))
}

/// `response_format`, which chat completions and plain completions share.
pub fn response_format(body: &Value) -> Result<Option<AnswerFormat>, ApiError> {
    let format = &body["response_format"];
    answer_format("response_format", format, &format["json_schema"])
}

/// `format` has the `type`. `details` has `schema` and `strict`, and may be the same object.
pub fn answer_format(
    field: &'static str,
    format: &Value,
    details: &Value,
) -> Result<Option<AnswerFormat>, ApiError> {
    match (format["type"].as_str(), &details["schema"]) {
        _ if format.is_null() => Ok(None),
        (Some("text"), _) => Ok(None),
        (Some("json_object"), _) => Ok(Some(AnswerFormat { field, schema: None, strict: true })),
        (Some("json_schema"), schema @ Value::Object(_)) => {
            check_size(field, schema)?;
            let strict = details["strict"] != false;
            Ok(Some(AnswerFormat { field, schema: Some(schema.clone()), strict }))
        }
        _ => Err(ApiError::field(
            field,
            "must have type \"text\", \"json_object\", or \"json_schema\" with a schema",
        )),
    }
}
