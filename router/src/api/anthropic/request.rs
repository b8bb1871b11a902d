//! Reads a messages request.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    Router,
    api::{
        body::{fields, first_given},
        conversation::{self, MOST_TOOLS, text_of, text_of_part},
        options::at_most,
        thinking::{TEMPLATE_EFFORT, ThinkingFields},
    },
    chat::{Conversation, Message, PromptEnding, Tool, ToolCall, ToolChoice},
    error::ApiError,
};

/// Starts a system block that changes with every request, and would make each prompt a new one.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";
const MESSAGES: &str = "messages";
const THINKING: ThinkingFields =
    ThinkingFields { switches: &["thinking"], efforts: &["output_config.effort", TEMPLATE_EFFORT] };

#[derive(Deserialize)]
struct Request {
    messages: Option<Vec<Turn>>,
    tools: Option<Vec<Value>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a message with `role` and `content`")]
struct Turn {
    role: Role,
    #[serde(default)]
    content: Value,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    System,
    User,
    Assistant,
}

pub fn conversation(router: &Router, body: &Value) -> Result<Conversation, ApiError> {
    let request: Request = fields(body)?;
    let turns = request.messages.unwrap_or_default();
    let messages = messages(&body["system"], &turns, router.model.format.part_separator())?;
    let tools = tools(&request.tools.unwrap_or_default())?;

    let ending = match messages.last() {
        Some(Message::Assistant { .. }) => conversation::continuation(MESSAGES, &messages)?,
        _ => PromptEnding::NewTurn,
    };
    let choice = &body["tool_choice"];
    let answer = match first_given(body, &["output_config.format", "output_format"]) {
        Some((field, format)) => conversation::answer_format(field, format, format)?,
        None => None,
    };
    Ok(Conversation {
        tool_choice: tool_choice(choice, &tools)?,
        one_call: choice["disable_parallel_tool_use"] == true,
        variables: conversation::template_variables(body)?,
        effort: THINKING.read(router, body)?,
        messages_field: MESSAGES,
        messages,
        tools,
        answer,
        ending,
    })
}

fn messages(system: &Value, turns: &[Turn], separator: &str) -> Result<Vec<Message>, ApiError> {
    conversation::check_message_count(MESSAGES, turns.len())?;
    let system = system_text(system, separator)?;
    let mut messages = Vec::from_iter((!system.is_empty()).then_some(Message::System(system)));
    for (at, turn) in turns.iter().enumerate() {
        messages.extend(turn.messages(&format!("{MESSAGES}[{at}].content"), separator)?);
    }
    // One turn may hold any number of tool results, and each is a message.
    conversation::check_message_count(MESSAGES, messages.len())?;
    Ok(messages)
}

fn system_text(system: &Value, separator: &str) -> Result<String, ApiError> {
    let is_billing =
        |text: &Value| text.as_str().is_some_and(|text| text.starts_with(BILLING_HEADER));
    match system {
        Value::Array(blocks) => {
            let kept = blocks.iter().enumerate().filter(|(_, block)| !is_billing(&block["text"]));
            let texts = kept.map(|(at, block)| text_of_part(block, &format!("system[{at}]")));
            Ok(texts.collect::<Result<Vec<_>, _>>()?.join(separator))
        }
        Value::String(text) if is_billing(system) => {
            Ok(text.split_once('\n').unwrap_or_default().1.into())
        }
        other => text_of(other, "system", separator),
    }
}

impl Turn {
    /// A message for each tool result, and then one for the rest of the turn.
    fn messages(&self, field: &str, separator: &str) -> Result<Vec<Message>, ApiError> {
        let Some(blocks) = self.content.as_array() else {
            let content = text_of(&self.content, field, separator)?;
            return Ok(vec![self.message(content, String::new(), Vec::new())]);
        };
        let mut messages = Vec::new();
        let mut texts = Vec::new();
        let mut reasoning = String::new();
        let mut calls = Vec::new();
        for (at, block) in blocks.iter().enumerate() {
            let field = format!("{field}[{at}]");
            match (self.role, block["type"].as_str(), block["name"].as_str()) {
                (Role::Assistant, Some("thinking"), _) => {
                    reasoning += block["thinking"].as_str().unwrap_or_default();
                }
                (Role::Assistant, Some("redacted_thinking"), _) => {}
                (Role::Assistant, Some("tool_use"), Some(name)) => {
                    let arguments = block["input"].clone();
                    calls.push(conversation::call(block["id"].as_str(), name.into(), arguments));
                }
                (Role::User, Some("tool_result"), _) => messages.push(Message::Tool {
                    call_id: block["tool_use_id"].as_str().unwrap_or_default().into(),
                    content: text_of(&block["content"], &format!("{field}.content"), separator)?,
                }),
                _ => texts.push(text_of_part(block, &field)?),
            }
        }
        if !texts.is_empty() || messages.is_empty() {
            messages.push(self.message(texts.join(separator), reasoning, calls));
        }
        Ok(messages)
    }

    fn message(&self, content: String, reasoning: String, calls: Vec<ToolCall>) -> Message {
        match self.role {
            Role::System => Message::System(content),
            Role::User => Message::User(content),
            Role::Assistant => Message::Assistant { reasoning, content, calls },
        }
    }
}

/// A tool with a `type` and no schema is one that Anthropic hosts or defines, and is left out.
fn tools(definitions: &[Value]) -> Result<Vec<Tool>, ApiError> {
    let is_hosted = |tool: &Value| {
        tool["type"].as_str().is_some_and(|kind| kind != "custom") && tool["input_schema"].is_null()
    };
    let offered = definitions.iter().enumerate().filter(|(_, tool)| !is_hosted(tool));
    at_most("tools", offered.clone().count(), MOST_TOOLS)?;
    let read = |(at, tool): (usize, &Value)| {
        conversation::flat_tool(&format!("tools[{at}]"), &tool["name"], &tool["input_schema"], tool)
    };
    offered.map(read).collect()
}

fn tool_choice(choice: &Value, tools: &[Tool]) -> Result<ToolChoice, ApiError> {
    match (choice["type"].as_str(), choice["name"].as_str()) {
        _ if choice.is_null() => Ok(ToolChoice::Auto),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("any"), _) => conversation::any_tool(tools),
        (Some("tool"), Some(name)) => conversation::named_tool(name, tools),
        (Some("tool"), None) => Err(ApiError::field("tool_choice", "must have a tool's `name`")),
        _ => Err(ApiError::field(
            "tool_choice",
            "must have type \"auto\", \"any\", \"tool\" or \"none\"",
        )),
    }
}
