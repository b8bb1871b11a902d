//! From a messages request to a chat request.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Router,
    api::{
        body::{fields, shared_fields},
        conversation::{text_of, text_of_part},
    },
    error::ApiError,
};

/// Starts a system block that changes with every request, and would make each prompt a new one.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Deserialize)]
struct Request {
    messages: Option<Vec<Message>>,
    tools: Option<Vec<Value>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a message with `role` and `content`")]
struct Message {
    role: Role,
    #[serde(default)]
    content: Value,
}

#[derive(Clone, Copy, PartialEq, Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    System,
    User,
    Assistant,
}

pub fn to_chat(router: &Router, body: &Value) -> Result<Value, ApiError> {
    let (Request { messages, tools }, separator) =
        (fields(body)?, router.model.format.part_separator());
    let messages = messages.filter(|messages| !messages.is_empty());
    let messages =
        messages.ok_or_else(|| ApiError::field("messages", "must have at least 1 entry"))?;
    let mut turns = Vec::from_iter(system(&body["system"], separator)?);
    for (at, message) in messages.iter().enumerate() {
        message.translate(&format!("messages[{at}].content"), separator, &mut turns)?;
    }

    let (choice, config) = (&body["tool_choice"], &body["output_config"]);
    let format =
        [&config["format"], &body["output_format"]].into_iter().find(|format| !format.is_null());
    let mut chat = shared_fields(body, &["max_tokens", "thinking"]);
    chat["continue_final_message"] =
        turns.last().is_some_and(|last| last["role"] == "assistant").into();
    chat["messages"] = turns.into();
    chat["tools"] = tools.iter().flatten().filter_map(tool).collect();
    chat["tool_choice"] = tool_choice(choice)?;
    chat["parallel_tool_calls"] = (choice["disable_parallel_tool_use"] != true).into();
    chat["stop"] = body["stop_sequences"].clone();
    chat["reasoning_effort"] = config["effort"].clone();
    chat["response_format"] =
        json!(format.map(|format| json!({"type": format["type"], "json_schema": format})));
    Ok(chat)
}

fn system(blocks: &Value, separator: &str) -> Result<Option<Value>, ApiError> {
    let is_billing =
        |text: &Value| text.as_str().is_some_and(|text| text.starts_with(BILLING_HEADER));
    let text = match blocks {
        Value::Array(blocks) => {
            let kept = blocks.iter().filter(|block| !is_billing(&block["text"])).cloned().collect();
            text_of(&kept, "system", separator)?
        }
        Value::String(text) if is_billing(blocks) => {
            text.split_once('\n').unwrap_or_default().1.into()
        }
        other => text_of(other, "system", separator)?,
    };
    Ok((!text.is_empty()).then(|| json!({"role": "system", "content": text})))
}

impl Message {
    /// Each result is a message of its own in a chat request, and comes before the turn's text.
    fn translate(
        &self,
        field: &str,
        separator: &str,
        turns: &mut Vec<Value>,
    ) -> Result<(), ApiError> {
        let Some(blocks) = self.content.as_array() else {
            turns.push(
                json!({"role": self.role, "content": text_of(&self.content, field, separator)?}),
            );
            return Ok(());
        };
        let (mut texts, mut reasoning, mut calls, before) =
            (Vec::new(), String::new(), Vec::new(), turns.len());
        for (at, block) in blocks.iter().enumerate() {
            let field = format!("{field}[{at}]");
            match (self.role, block["type"].as_str().unwrap_or_default()) {
                (Role::Assistant, "thinking") => {
                    reasoning += block["thinking"].as_str().unwrap_or_default()
                }
                (Role::Assistant, "redacted_thinking") => {}
                (Role::Assistant, "tool_use") if block["name"].is_string() => {
                    let function = json!({"name": block["name"], "arguments": block["input"]});
                    calls.push(json!({"id": block["id"].as_str(), "function": function}));
                }
                (Role::User, "tool_result") => {
                    let content =
                        text_of(&block["content"], &format!("{field}.content"), separator)?;
                    turns.push(json!({"role": "tool", "tool_call_id": block["tool_use_id"].as_str(), "content": content}));
                }
                _ => texts.push(text_of_part(block, &field)?),
            }
        }
        if !texts.is_empty() || turns.len() == before {
            let content = texts.join(separator);
            turns.push(json!({"role": self.role, "content": content, "reasoning_content": reasoning, "tool_calls": calls}));
        }
        Ok(())
    }
}

/// A tool with a `type` and no schema is one that Anthropic hosts or defines, and is left out.
fn tool(tool: &Value) -> Option<Value> {
    let is_hosted = tool["type"].as_str().is_some_and(|kind| kind != "custom")
        && tool["input_schema"].is_null();
    (!is_hosted)
        .then(|| crate::api::body::function_tool(&tool["name"], tool, &tool["input_schema"]))
}

fn tool_choice(choice: &Value) -> Result<Value, ApiError> {
    Ok(match choice["type"].as_str() {
        _ if choice.is_null() => Value::Null,
        Some(kind @ ("auto" | "none")) => kind.into(),
        Some("any") => "required".into(),
        Some("tool") => json!({"function": {"name": choice["name"]}}),
        _ => {
            return Err(ApiError::field(
                "tool_choice",
                "must have type \"auto\", \"any\", \"tool\" or \"none\"",
            ));
        }
    })
}
