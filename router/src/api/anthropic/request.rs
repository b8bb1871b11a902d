//! Reads a messages request.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    api::{
        body::Preparation,
        checks::at_most,
        conversation::{self, MOST_TOOLS},
        history::{History, is_reasoning, reasoning_text},
        json::{fields, first_given},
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

pub fn conversation(preparation: &Preparation) -> Result<Conversation, ApiError> {
    let body = &preparation.body.json;
    let request: Request = fields(body)?;
    let turns = request.messages.unwrap_or_default();
    let messages = messages(&body["system"], &turns, History::new(preparation, MESSAGES))?;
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
        thinking: THINKING.read(preparation.router, body)?,
        messages_field: MESSAGES,
        messages,
        tools,
        answer,
        ending,
    })
}

fn messages(
    system: &Value,
    turns: &[Turn],
    mut history: History,
) -> Result<Vec<Message>, ApiError> {
    let system = system_text(system, &mut history)?;
    if !system.is_empty() && !turns.is_empty() {
        history.push(Message::System(system))?;
    }
    for (at, turn) in turns.iter().enumerate() {
        turn.add_to(&mut history, &format!("{MESSAGES}[{at}].content"))?;
    }
    history.finish()
}

fn system_text(system: &Value, history: &mut History) -> Result<String, ApiError> {
    let is_billing =
        |text: &Value| text.as_str().is_some_and(|text| text.starts_with(BILLING_HEADER));
    match system {
        Value::Array(blocks) => {
            let kept = blocks.iter().enumerate().filter(|(_, block)| !is_billing(&block["text"]));
            let texts = kept.map(|(at, block)| history.part(block, &format!("system[{at}]")));
            let texts = texts.collect::<Result<Vec<_>, _>>()?;
            Ok(history.join(&texts))
        }
        Value::String(text) if is_billing(system) => {
            Ok(text.split_once('\n').unwrap_or_default().1.into())
        }
        other => history.text(other, "system"),
    }
}

impl Turn {
    /// Adds a message for each tool result, and then one for the rest of the turn.
    fn add_to(&self, history: &mut History, field: &str) -> Result<(), ApiError> {
        let Some(blocks) = self.content.as_array() else {
            let content = history.text(&self.content, field)?;
            return history.push(self.message(content, String::new(), Vec::new()));
        };
        let mut has_results = false;
        let mut texts = Vec::new();
        let mut reasoning = String::new();
        let mut calls = Vec::new();
        for (at, block) in blocks.iter().enumerate() {
            let field = format!("{field}[{at}]");
            match (self.role, block["type"].as_str(), block["name"].as_str()) {
                (Role::Assistant, ..) if is_reasoning(block) => reasoning += &reasoning_text(block),
                (Role::Assistant, Some("tool_use"), Some(name)) => {
                    calls.push(history.call(
                        block["id"].as_str(),
                        name.into(),
                        block["input"].clone(),
                    )?);
                }
                // Another server ran these tools, and the text that follows says what came of it.
                (Role::Assistant, Some(kind), _)
                    if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => {}
                (Role::User, Some("tool_result"), _) => {
                    let call_id = block["tool_use_id"].as_str().unwrap_or_default().into();
                    let content = history.result(&block["content"], &format!("{field}.content"))?;
                    history.push(Message::Tool { call_id, content })?;
                    has_results = true;
                }
                _ => texts.push(history.part(block, &field)?),
            }
        }
        if texts.is_empty() && has_results {
            return Ok(());
        }
        history.push(self.message(history.join(&texts), reasoning, calls))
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
