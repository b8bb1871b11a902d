//! Reads a chat request.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::{
        body::Preparation,
        checks::at_most,
        conversation::{self, CUSTOM_INPUT, MOST_TOOLS, namespace_name},
        history::{History, MOST_MESSAGES, is_reasoning, reasoning_text},
        json::{fields, first_given},
        options::top_logprobs,
        thinking::{TEMPLATE_EFFORT, ThinkingFields},
    },
    chat::{ChatFormat, Conversation, Message, PromptEnding, Tool},
    error::ApiError,
};

const MESSAGES: &str = "messages";
/// Where clients and servers put an earlier turn's reasoning. The first that has any counts.
const REASONING_FIELDS: [&str; 6] = [
    "reasoning_content",
    "reasoning",
    "reasoning_text",
    "reasoning_details",
    "thinking",
    "thinking_blocks",
];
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
    function: Option<Function>,
    custom: Option<Function>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `name` and `arguments`")]
struct Function {
    name: String,
    #[serde(default, alias = "input")]
    arguments: Value,
}

pub fn conversation(preparation: &Preparation) -> Result<Conversation, ApiError> {
    let body = &preparation.body.json;
    // A list that is too long is refused before it is copied.
    at_most(MESSAGES, body[MESSAGES].as_array().map_or(0, Vec::len), MOST_MESSAGES)?;
    at_most("tools", body["tools"].as_array().map_or(0, Vec::len), MOST_TOOLS)?;
    let request: Request = fields(body)?;

    let mut history = History::new(preparation, MESSAGES);
    for (at, entry) in request.messages.into_iter().flatten().enumerate() {
        let message =
            entry.message(&body[MESSAGES][at], &format!("{MESSAGES}[{at}]"), &mut history)?;
        history.push(message)?;
    }
    let messages = history.finish()?;
    let format = &preparation.router.model.format;
    let tools = request.tools.into_iter().flatten().enumerate();
    let tools = tools.map(|(at, entry)| tool(&format!("tools[{at}]"), entry, format));
    let tools = tools.collect::<Result<Vec<_>, _>>()?;

    let ending = if request.continue_final_message == Some(true) {
        conversation::continuation(MESSAGES, &messages)?
    } else if request.add_generation_prompt == Some(false) {
        PromptEnding::AsItIs
    } else {
        PromptEnding::NewTurn
    };
    Ok(Conversation {
        tool_choice: conversation::tool_choice(&body["tool_choice"], &tools, format)?,
        one_call: request.parallel_tool_calls == Some(false),
        answer: conversation::response_format(body)?,
        variables: conversation::template_variables(body)?,
        thinking: THINKING.read(preparation.router, body)?,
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
    }

    let Fields { logprobs } = fields(body)?;
    let top = top_logprobs(body)?;
    if top > 0 && logprobs != Some(true) {
        return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true"));
    }
    Ok((logprobs == Some(true)).then_some(top))
}

impl ChatMessage {
    fn message(
        mut self,
        entry: &Value,
        field: &str,
        history: &mut History,
    ) -> Result<Message, ApiError> {
        let content_field = format!("{field}.content");
        Ok(match self.role {
            Role::System => Message::System(history.text(&self.content, &content_field)?),
            Role::User => Message::User(history.text(&self.content, &content_field)?),
            Role::Tool => Message::Tool {
                call_id: self.tool_call_id.unwrap_or_default(),
                content: history.result(&self.content, &content_field)?,
            },
            Role::Assistant => {
                let parts = self.content.as_array_mut().into_iter();
                let in_parts =
                    parts.flat_map(|parts| parts.extract_if(.., |part| is_reasoning(part)));
                let in_parts = reasoning_text(&in_parts.collect());
                let mut in_fields =
                    REASONING_FIELDS.iter().map(|name| reasoning_text(&entry[name]));
                let mut calls = Vec::new();
                for (at, PastCall { id, function, custom }) in
                    self.tool_calls.into_iter().flatten().enumerate()
                {
                    let custom = custom.map(|call| Function {
                        arguments: json!({CUSTOM_INPUT: call.arguments}),
                        ..call
                    });
                    let missing = || {
                        ApiError::field(
                            format!("{field}.tool_calls[{at}]"),
                            "must have a `function`",
                        )
                    };
                    let Function { name, arguments } = function.or(custom).ok_or_else(missing)?;
                    let namespace = namespace_of(&entry["tool_calls"][at], history.format);
                    let name = history.format.flat_name(namespace.and_then(namespace_name), &name);
                    calls.push(history.call(id.as_deref(), name, arguments)?);
                }
                Message::Assistant {
                    reasoning: in_fields.find(|text| !text.is_empty()).unwrap_or(in_parts),
                    content: history.text(&self.content, &content_field)?,
                    calls,
                }
            }
        })
    }
}

/// The namespace of a tool or a call, which is DeepSeek's addition to this API.
fn namespace_of<'a>(entry: &'a Value, format: &ChatFormat) -> Option<&'a Value> {
    let given = first_given(entry, &["namespace", "function.namespace"]);
    given.map(|(_, namespace)| namespace).filter(|_| format.knows_namespaces())
}

fn tool(field: &str, mut entry: Value, format: &ChatFormat) -> Result<Tool, ApiError> {
    if entry["type"] == "custom" {
        // Some clients spell it as in the responses API, without the inner object.
        let definition = entry.get("custom").unwrap_or(&entry);
        return conversation::custom_tool(field, &definition["name"], definition);
    }
    let is_function = entry["type"] == "function" || entry["type"].is_null();
    if !is_function || !entry["function"].is_object() {
        return Err(ApiError::field(field, "must have type \"function\" and a `function`"));
    }
    let Some(namespace) = namespace_of(&entry, format).cloned() else {
        return conversation::tool(field, entry["function"].take());
    };
    entry["function"].as_object_mut().map(|function| function.shift_remove("namespace"));
    let tool = conversation::tool(field, entry["function"].take())?;
    conversation::in_namespace(field, format, &namespace, tool)
}
