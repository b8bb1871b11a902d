//! The prompt of a model that has a chat template.

use serde_json::{Value, json};

use super::{Conversation, Message, PromptEnding, ToolCall};
use crate::{
    error::ApiError,
    text::{Template, Vocabulary},
};

pub fn prompt(
    chat: &Conversation,
    template: &Template,
    vocabulary: &Vocabulary,
) -> Result<String, ApiError> {
    let mut variables = chat.variables.clone();
    let tools = chat
        .offered_tools()
        .iter()
        .map(|tool| json!({"type": "function", "function": tool.function}));
    let tools = Some(tools.collect::<Value>()).filter(|_| !chat.offered_tools().is_empty());
    variables.extend([
        ("messages".into(), chat.messages.iter().map(message).collect()),
        ("tools".into(), json!(tools)),
        ("add_generation_prompt".into(), (chat.ending == PromptEnding::NewTurn).into()),
        ("enable_thinking".into(), chat.effort.is_some().into()),
        ("thinking".into(), chat.effort.is_some().into()),
    ]);
    for value in variables.values_mut() {
        *value = vocabulary.escape_json(value.take());
    }

    let mut text = template
        .render(&variables)
        .or_else(|refusal| {
            // Some templates have a system role only at the start.
            let messages = variables["messages"].as_array_mut().into_iter().flatten().skip(1);
            let moved = messages
                .filter(|message| message["role"] == "system")
                .map(|m| m["role"] = "user".into());
            if moved.count() > 0 { template.render(&variables) } else { Err(refusal) }
        })
        .map_err(|error| {
            ApiError::field(
                chat.messages_field,
                format!("is refused by the model's chat template: {error}"),
            )
        })?;

    check_nothing_is_dropped(chat, template)?;
    if let (PromptEnding::InLastMessage, Some(Message::Assistant { content, .. })) =
        (chat.ending, chat.messages.last())
    {
        let content = vocabulary.escape(content);
        let shown = [content.as_str(), content.trim()].into_iter();
        let end = shown.filter_map(|shown| Some(text.rfind(shown)? + shown.len())).next();
        let problem = "cannot be continued: the chat template changes the last message";
        text.truncate(end.ok_or_else(|| ApiError::field(chat.messages_field, problem))?);
    }
    Ok(text)
}

fn check_nothing_is_dropped(chat: &Conversation, template: &Template) -> Result<(), ApiError> {
    let has_calls = |message: &Message| matches!(message, Message::Assistant { calls, .. } if !calls.is_empty());
    if !chat.offered_tools().is_empty() && !template.reads("tools") {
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
