//! The parts of a conversation that every API reads alike, and their limits.
//!
//! Each function that can fail takes the client's name for the field that it reads.

use std::collections::HashSet;

use baton_parse::is_tool_name;
use serde_json::{Map, Value, json};

use super::json::first_given;
use crate::{
    chat::{AnswerFormat, ChatFormat, Message, NAMESPACE_END, PromptEnding, Tool, ToolChoice},
    error::ApiError,
};

/// The one parameter of a custom tool, whose input is free text.
pub const CUSTOM_INPUT: &str = "input";
pub const MOST_TOOLS: usize = 1024;
const LARGEST_SCHEMA_BYTES: usize = 256 << 10;
const DEEPEST_SCHEMA: usize = 64;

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
    const FIELD: &str = "chat_template_kwargs";
    check_size(FIELD, &body[FIELD])?;
    let mut variables = match &body[FIELD] {
        Value::Object(variables) => variables.clone(),
        Value::Null => Map::new(),
        _ => return Err(ApiError::field(FIELD, "must be an object")),
    };
    let clears = first_given(body, &["thinking.clear_thinking", "clear_thinking"]);
    if let Some(clears) = clears.and_then(|(_, clears)| clears.as_bool()) {
        variables.entry("clear_thinking").or_insert(clears.into());
    }
    Ok(variables)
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
    Ok(Tool {
        name,
        strict: function["strict"] == true,
        is_custom: false,
        is_in_namespace: false,
        function,
    })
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

/// A tool that takes free text, as a function with one string. Its grammar is shown to the model,
/// and is not enforced.
pub fn custom_tool(field: &str, name: &Value, definition: &Value) -> Result<Tool, ApiError> {
    let format = &definition["format"];
    let mut input = json!({"type": "string"});
    if let Some(grammar) =
        format["definition"].as_str().or(format["grammar"]["definition"].as_str())
    {
        input["description"] = format!("Text that follows this grammar:\n{grammar}").into();
    }
    let parameters =
        json!({"type": "object", "properties": {CUSTOM_INPUT: input}, "required": [CUSTOM_INPUT]});
    Ok(Tool { is_custom: true, ..flat_tool(field, name, &parameters, definition)? })
}

/// A custom tool's free text, out of the arguments that the model wrote.
pub fn custom_input(arguments: &str) -> String {
    let parsed: Value = arguments.parse().unwrap_or_default();
    parsed[CUSTOM_INPUT].as_str().unwrap_or(arguments).into()
}

/// Puts a tool into a `namespace`, which is a name or an object with `name` and `description`.
pub fn in_namespace(
    field: &str,
    format: &ChatFormat,
    namespace: &Value,
    Tool { name, mut function, is_custom, .. }: Tool,
) -> Result<Tool, ApiError> {
    let rule = "must have a name or an object with a `name` as its `namespace`";
    let own = namespace_name(namespace).ok_or_else(|| ApiError::field(field, rule))?;
    let flat = format.flat_name(Some(own), &name);
    if format.knows_namespaces() {
        if flat.matches(NAMESPACE_END).count() > 1 {
            return Err(ApiError::field(
                field,
                "may be in only one namespace, whose name has no `::`",
            ));
        }
        if let Some(shared) = namespace["description"].as_str().filter(|text| !text.is_empty()) {
            let own = function["description"].as_str().unwrap_or_default();
            function["description"] = format!("{shared}\n{own}").into();
        }
    }
    function["name"] = flat.into();
    Ok(Tool { is_custom, is_in_namespace: true, ..tool(field, function)? })
}

pub fn namespace_name(namespace: &Value) -> Option<&str> {
    namespace.as_str().or(namespace["name"].as_str())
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

/// `tool_choice` as either of OpenAI's APIs spells it.
pub fn tool_choice(
    choice: &Value,
    tools: &[Tool],
    format: &ChatFormat,
) -> Result<ToolChoice, ApiError> {
    let name_in = |entry: &Value| {
        let (_, name) = first_given(entry, &["function.name", "custom.name", "name"])?;
        Some(format.flat_name(namespace_name(&entry["namespace"]), name.as_str()?))
    };
    match (choice.as_str(), name_in(choice)) {
        _ if choice.is_null() => Ok(ToolChoice::Auto),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => any_tool(tools),
        (_, Some(name)) => named_tool(&name, tools),
        _ if choice["type"] == "allowed_tools" => {
            let allowed = choice.get("allowed_tools").unwrap_or(choice);
            let names = HashSet::from_iter(
                allowed["tools"].as_array().into_iter().flatten().filter_map(name_in),
            );
            let known = HashSet::<&String>::from_iter(tools.iter().map(|tool| &tool.name));
            match (names.iter().find(|name| !known.contains(name)), allowed["mode"] == "required") {
                (Some(unknown), _) => named_tool(unknown, tools),
                (None, true) if names.is_empty() => any_tool(&[]),
                (None, false) if names.is_empty() => Ok(ToolChoice::None),
                (None, is_required) => Ok(ToolChoice::Among { names, is_required }),
            }
        }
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
