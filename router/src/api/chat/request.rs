//! Reads a chat request.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    Router,
    api::{
        body::fields,
        conversation::{self, MOST_MESSAGES, MOST_TOOLS, text_of},
        options::{MOST_LOGPROBS, at_most, within},
        thinking::{TEMPLATE_EFFORT, ThinkingFields},
    },
    chat::{Conversation, Message, PromptEnding, Tool, ToolCall},
    error::ApiError,
};

const MESSAGES: &str = "messages";
const THINKING: ThinkingFields = ThinkingFields {
    switches: &["thinking", "enable_thinking"],
    efforts: &["reasoning_effort", TEMPLATE_EFFORT, "reasoning.effort"],
};

#[derive(Deserialize)]
struct Request {
    messages: Option<Vec<ChatMessage>>,
    tools: Option<Vec<Value>>,
    parallel_tool_calls: Option<bool>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
}

#[derive(Deserialize)]
#[serde(expecting = "a message with `role` and `content`")]
struct ChatMessage {
    role: Role,
    #[serde(default)]
    content: Value,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    tool_call_id: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize)]
#[serde(expecting = "a call with `function`")]
struct PastCall {
    id: Option<String>,
    function: Function,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `name` and `arguments`")]
struct Function {
    name: String,
    #[serde(default)]
    arguments: Value,
}

pub fn conversation(router: &Router, body: &Value) -> Result<Conversation, ApiError> {
    // A list that is too long is refused before it is copied.
    at_most(MESSAGES, body[MESSAGES].as_array().map_or(0, Vec::len), MOST_MESSAGES)?;
    at_most("tools", body["tools"].as_array().map_or(0, Vec::len), MOST_TOOLS)?;
    let request: Request = fields(body)?;

    let entries = request.messages.unwrap_or_default();
    conversation::check_message_count(MESSAGES, entries.len())?;
    let separator = router.model.format.part_separator();
    let messages = entries.into_iter().enumerate().map(|(at, entry)| entry.message(at, separator));
    let messages = messages.collect::<Result<Vec<_>, _>>()?;
    let tools = request.tools.into_iter().flatten().enumerate().map(tool);
    let tools = tools.collect::<Result<Vec<_>, _>>()?;

    let ending = if request.continue_final_message == Some(true) {
        conversation::continuation(MESSAGES, &messages)?
    } else if request.add_generation_prompt == Some(false) {
        PromptEnding::AsItIs
    } else {
        PromptEnding::NewTurn
    };
    Ok(Conversation {
        tool_choice: conversation::tool_choice(&body["tool_choice"], &tools)?,
        one_call: request.parallel_tool_calls == Some(false),
        answer: conversation::response_format(body)?,
        variables: conversation::template_variables(body)?,
        effort: THINKING.read(router, body)?,
        messages_field: MESSAGES,
        messages,
        tools,
        ending,
    })
}

/// How many alternatives each token is to have, if logprobs are wanted at all.
pub fn logprobs(body: &Value) -> Result<Option<u32>, ApiError> {
    #[derive(Deserialize)]
    struct Fields {
        logprobs: Option<bool>,
        top_logprobs: Option<i64>,
    }

    let Fields { logprobs, top_logprobs } = fields(body)?;
    let top = within("top_logprobs", top_logprobs.unwrap_or(0), 0..=MOST_LOGPROBS)? as u32;
    if top > 0 && logprobs != Some(true) {
        return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true"));
    }
    Ok((logprobs == Some(true)).then_some(top))
}

impl ChatMessage {
    fn message(self, position: usize, separator: &str) -> Result<Message, ApiError> {
        let content = text_of(&self.content, &format!("messages[{position}].content"), separator)?;
        Ok(match self.role {
            Role::System => Message::System(content),
            Role::User => Message::User(content),
            Role::Tool => Message::Tool { call_id: self.tool_call_id.unwrap_or_default(), content },
            Role::Assistant => Message::Assistant {
                reasoning: self
                    .reasoning_content
                    .filter(|text| !text.is_empty())
                    .or(self.reasoning)
                    .unwrap_or_default(),
                calls: self.tool_calls.into_iter().flatten().map(past_call).collect(),
                content,
            },
        })
    }
}

fn past_call(PastCall { id, function }: PastCall) -> ToolCall {
    conversation::call(id.as_deref(), function.name, function.arguments)
}

fn tool((position, mut entry): (usize, Value)) -> Result<Tool, ApiError> {
    let field = format!("tools[{position}]");
    let is_function = entry["type"] == "function" || entry["type"].is_null();
    if !is_function || !entry["function"].is_object() {
        return Err(ApiError::field(field, "must have type \"function\" and a `function`"));
    }
    conversation::tool(&field, entry["function"].take())
}
