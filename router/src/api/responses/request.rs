//! From a responses request to a chat request.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    CARRIED_REASONING,
    tools::{self, INPUT, Routes, flat_name},
};
use crate::{
    Router,
    api::{
        body::{fields, shared_fields},
        conversation::text_of,
        options::is_set,
    },
    error::ApiError,
};

const STATEFUL: [&str; 4] = ["previous_response_id", "conversation", "prompt", "background"];

#[derive(Deserialize)]
struct Request {
    instructions: Option<String>,
    tools: Option<Vec<Value>>,
}

/// Chat messages. One of the assistant's is made of several items.
struct Turns<'a> {
    done: Vec<Value>,
    separator: &'a str,
}

pub fn to_chat(router: &Router, body: &Value) -> Result<(Value, Routes), ApiError> {
    if let Some(field) = STATEFUL.into_iter().find(|field| is_set(&body[field])) {
        return Err(ApiError::field(
            field,
            "is not supported: Baton stores nothing, so send the whole `input`",
        ));
    }
    let Request { instructions, tools } = fields(body)?;
    let done = Vec::from_iter(instructions.map(|text| json!({"role": "system", "content": text})));
    let mut turns = Turns { done, separator: router.model.format.part_separator() };
    match &body["input"] {
        Value::String(text) => turns.done.push(json!({"role": "user", "content": text})),
        Value::Array(items) => {
            items
                .iter()
                .enumerate()
                .try_for_each(|(at, item)| turns.add(item, &format!("input[{at}]")))?;
        }
        _ => return Err(ApiError::field("input", "must be a string or a list of items")),
    }

    let ((tools, routes), choice, format) =
        (tools::flatten(&tools.unwrap_or_default()), &body["tool_choice"], &body["text"]["format"]);
    let mut chat = shared_fields(body, &["parallel_tool_calls", "reasoning", "tool_choice"]);
    chat["messages"] = turns.done.into();
    chat["tools"] = tools.into();
    chat["max_tokens"] = body["max_output_tokens"].clone();
    if let Some(name) = choice["name"].as_str() {
        chat["tool_choice"] =
            json!({"function": {"name": flat_name(choice["namespace"].as_str(), name)}});
    }
    if !format.is_null() {
        chat["response_format"] = json!({"type": format["type"], "json_schema": format});
    }
    Ok((chat, routes))
}

impl Turns<'_> {
    fn add(&mut self, item: &Value, field: &str) -> Result<(), ApiError> {
        let separator = self.separator;
        let text = |name: &str| text_of(&item[name], &format!("{field}.{name}"), separator);
        match (item["type"].as_str().unwrap_or("message"), item["role"].as_str()) {
            ("message", Some("assistant")) => {
                self.assistant(&["content"])["content"] = text("content")?.into()
            }
            ("message", Some(role @ ("user" | "system" | "developer"))) => {
                self.done.push(json!({"role": role, "content": text("content")?}));
            }
            ("message", _) => {
                return Err(ApiError::field(
                    format!("{field}.role"),
                    "must be user, assistant, system or developer",
                ));
            }
            ("reasoning", _) => {
                self.assistant(&["reasoning", "content", "tool_calls"])["reasoning"] =
                    reasoning(item).into();
            }
            (kind @ ("function_call" | "custom_tool_call"), _) => {
                let name = flat_name(item["namespace"].as_str(), &text("name")?);
                let arguments = if kind == "function_call" {
                    item["arguments"].clone()
                } else {
                    json!({INPUT: item["input"]})
                };
                let call = json!({"id": item["call_id"].as_str(), "function": {"name": name, "arguments": arguments}});
                match &mut self.assistant(&[])["tool_calls"] {
                    Value::Array(calls) => calls.push(call),
                    none => *none = json!([call]),
                }
            }
            ("function_call_output" | "custom_tool_call_output", _) => {
                self.done.push(json!({"role": "tool", "tool_call_id": item["call_id"].as_str(), "content": text("output")?}));
            }
            ("web_search_call", _) => {}
            (other, _) => {
                return Err(ApiError::field(
                    field,
                    format!("has type {other:?}, which is not supported"),
                ));
            }
        }
        Ok(())
    }

    /// The assistant's present message, or a new one if that already has any of these fields.
    fn assistant(&mut self, unless_it_has: &[&str]) -> &mut Value {
        let fits = |last: &Value| {
            last["role"] == "assistant" && unless_it_has.iter().all(|name| last[name].is_null())
        };
        if !self.done.last().is_some_and(fits) {
            self.done.push(json!({"role": "assistant"}));
        }
        let last = self.done.len() - 1;
        &mut self.done[last]
    }
}

/// From the fullest form that the client has kept.
fn reasoning(item: &Value) -> String {
    let joined = |name| {
        item[name]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|part| part["text"].as_str())
            .collect()
    };
    let carried =
        item["encrypted_content"].as_str().and_then(|text| text.strip_prefix(CARRIED_REASONING));
    let forms: [String; 3] =
        [joined("content"), carried.unwrap_or_default().into(), joined("summary")];
    forms.into_iter().find(|text| !text.is_empty()).unwrap_or_default()
}
