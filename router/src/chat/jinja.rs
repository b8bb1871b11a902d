//! The prompt of a model that has a chat template.

use serde_json::{Map, Value, json};

use super::{Conversation, Message, PromptEnding, Thinking, ToolCall, ToolChoice};
use crate::{
    deadline::Deadline,
    error::ApiError,
    text::{Template, Vocabulary},
};

const EFFORT: &str = "reasoning_effort";
/// Put after a message that is to be continued, since its own text may also occur later.
const CONTINUE_HERE: &str = "BATON_CONTINUE_HERE";
const THINKING_SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];

pub fn prompt(
    chat: &Conversation,
    template: &Template,
    vocabulary: &Vocabulary,
    deadline: &Deadline,
) -> Result<String, ApiError> {
    let mut variables = chat.variables.clone();
    let tools =
        chat.tools.iter().map(|tool| json!({"type": "function", "function": tool.function}));
    let tools = if chat.tools.is_empty() { Value::Null } else { tools.collect() };
    let mut messages = Vec::from_iter(chat.messages.iter().map(message));
    let continued = messages
        .last_mut()
        .filter(|last| chat.ending == PromptEnding::InLastMessage && last["role"] == "assistant");
    let is_continued = continued.is_some();
    if let Some(Value::String(content)) = continued.map(|last| &mut last["content"]) {
        // The space shows whether the template trims the message.
        content.extend([CONTINUE_HERE, " "]);
    }
    variables.extend([
        ("messages".into(), messages.into()),
        ("tools".into(), tools),
        ("add_generation_prompt".into(), (chat.ending == PromptEnding::NewTurn).into()),
    ]);
    set_thinking(&mut variables, chat.thinking, template);
    for value in variables.values_mut() {
        *value = vocabulary.escape_json(value.take());
    }

    let goes_on = || deadline.check().is_ok();
    let rendered = template.render(&variables, goes_on).or_else(|refusal| {
        // Some templates have a system role only at the start.
        let messages = variables["messages"].as_array_mut().into_iter().flatten().skip(1);
        let moved = messages
            .filter(|message| message["role"] == "system")
            .map(|message| message["role"] = "user".into());
        if moved.count() > 0 { template.render(&variables, goes_on) } else { Err(refusal) }
    });
    deadline.check()?;
    let mut text = rendered.map_err(|error| {
        ApiError::field(
            chat.messages_field,
            format!("is refused by the model's chat template: {error}"),
        )
    })?;

    check_nothing_is_dropped(chat, template)?;
    if is_continued {
        let problem = "cannot be continued: the chat template changes the last message";
        let (before, after) = text
            .rsplit_once(CONTINUE_HERE)
            .ok_or_else(|| ApiError::field(chat.messages_field, problem))?;
        text.truncate(if after.starts_with(' ') { before } else { before.trim_end() }.len());
    }
    Ok(text)
}

/// What the template puts between two text parts, or a newline if it takes only strings.
pub fn part_separator(template: &Template) -> String {
    let parts = ["first§", "§second"].map(|text| json!({"type": "text", "text": text}));
    let variables = [("messages".into(), json!([{"role": "user", "content": parts}]))];
    let text = template.render(&Map::from_iter(variables), || true).unwrap_or_default();
    text.split('§').nth(1).filter(|between| between.trim().is_empty()).unwrap_or("\n").into()
}

fn set_thinking(variables: &mut Map<String, Value>, thinking: Thinking, template: &Template) {
    variables.extend(THINKING_SWITCHES.map(|name| (name.into(), thinking.effort.is_some().into())));
    let level = match thinking.effort {
        Some(_) if !thinking.is_effort_chosen => return,
        Some(effort) => effort.name(),
        None if THINKING_SWITCHES.iter().any(|name| template.reads(name)) => return,
        // A model that cannot stop thinking comes nearest to it at its lowest effort.
        None => return drop(variables.insert(EFFORT.into(), "low".into())),
    };
    if !thinking.is_effort_in_variables {
        variables.insert(EFFORT.into(), level.into());
    }
}

fn check_nothing_is_dropped(chat: &Conversation, template: &Template) -> Result<(), ApiError> {
    let has_calls = |message: &Message| matches!(message, Message::Assistant { calls, .. } if !calls.is_empty());
    let wants_tools = !chat.tools.is_empty() && chat.tool_choice != ToolChoice::None;
    if wants_tools && !template.reads("tools") {
        Err(ApiError::field(
            "tools",
            "cannot be used: the model's chat template has no place for tools",
        ))
    } else if chat.messages.iter().any(has_calls) && !template.mentions("tool_calls") {
        Err(ApiError::field(
            chat.messages_field,
            "has tool calls, for which the model's chat template has no place",
        ))
    } else {
        Ok(())
    }
}

fn message(message: &Message) -> Value {
    match message {
        Message::System(content) => json!({"role": "system", "content": content}),
        Message::User(content) => json!({"role": "user", "content": content}),
        Message::Tool { call_id, content } => {
            json!({"role": "tool", "tool_call_id": call_id, "content": content})
        }
        Message::Assistant { reasoning, content, calls } => {
            let mut message = json!({"role": "assistant", "content": content});
            if !reasoning.is_empty() {
                message["reasoning_content"] = reasoning.as_str().into();
            }
            if !calls.is_empty() {
                let call = |ToolCall { id, name, arguments }: &ToolCall| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
                message["tool_calls"] = calls.iter().map(call).collect();
            }
            message
        }
    }
}
