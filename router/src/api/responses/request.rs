//! Reads a responses request.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    CARRIED_REASONING,
    tools::{self, INPUT, ToolOrigins, flat_name},
};
use crate::{
    Router,
    api::{
        body::fields,
        conversation::{self, text_of},
        options::is_set,
        thinking::{TEMPLATE_EFFORT, ThinkingFields},
    },
    chat::{Conversation, Message, PromptEnding, ToolCall},
    error::ApiError,
};

const STATEFUL: [&str; 4] = ["previous_response_id", "conversation", "prompt", "background"];
const MESSAGES: &str = "input";
const THINKING: ThinkingFields =
    ThinkingFields { switches: &[], efforts: &[TEMPLATE_EFFORT, "reasoning.effort"] };

#[derive(Deserialize)]
struct Request {
    instructions: Option<String>,
    tools: Option<Vec<Value>>,
    parallel_tool_calls: Option<bool>,
}

/// Gathers input items into messages. The assistant's reasoning, text and calls are an item each.
struct Transcript<'a> {
    messages: Vec<Message>,
    /// The assistant's message that further items may still add to.
    open: Option<AssistantItems>,
    separator: &'a str,
}

#[derive(Default)]
struct AssistantItems {
    reasoning: String,
    content: Option<String>,
    calls: Vec<ToolCall>,
}

pub fn conversation(
    router: &Router,
    body: &Value,
) -> Result<(Conversation, ToolOrigins), ApiError> {
    if let Some(field) = STATEFUL.into_iter().find(|field| is_set(&body[field])) {
        let problem = "is not supported: Baton stores nothing, so send the whole `input`";
        return Err(ApiError::field(field, problem));
    }
    let request: Request = fields(body)?;
    let separator = router.model.format.part_separator();
    let messages = messages(request.instructions, &body[MESSAGES], separator)?;
    let (tools, origins) = tools::flatten(&request.tools.unwrap_or_default())?;

    let choice = &body["tool_choice"];
    let tool_choice = match choice["name"].as_str() {
        Some(name) => {
            conversation::named_tool(&flat_name(choice["namespace"].as_str(), name), &tools)?
        }
        None => conversation::tool_choice(choice, &tools)?,
    };
    let format = &body["text"]["format"];
    let chat = Conversation {
        one_call: request.parallel_tool_calls == Some(false),
        answer: conversation::answer_format("text.format", format, format)?,
        variables: conversation::template_variables(body)?,
        effort: THINKING.read(router, body)?,
        ending: PromptEnding::NewTurn,
        messages_field: MESSAGES,
        messages,
        tools,
        tool_choice,
    };
    Ok((chat, origins))
}

fn messages(
    instructions: Option<String>,
    input: &Value,
    separator: &str,
) -> Result<Vec<Message>, ApiError> {
    let messages = Vec::from_iter(instructions.map(Message::System));
    let mut transcript = Transcript { messages, open: None, separator };
    match input {
        Value::String(text) => transcript.push(Message::User(text.clone())),
        Value::Array(items) => {
            for (at, item) in items.iter().enumerate() {
                transcript.add(item, &format!("{MESSAGES}[{at}]"))?;
            }
        }
        _ => return Err(ApiError::field(MESSAGES, "must be a string or a list of items")),
    }
    transcript.close_assistant();
    conversation::check_message_count(MESSAGES, transcript.messages.len())?;
    Ok(transcript.messages)
}

impl Transcript<'_> {
    fn add(&mut self, item: &Value, field: &str) -> Result<(), ApiError> {
        let separator = self.separator;
        let text = |name: &str| text_of(&item[name], &format!("{field}.{name}"), separator);
        let call_id = item["call_id"].as_str();
        match (item["type"].as_str().unwrap_or("message"), item["role"].as_str()) {
            ("message", Some("user")) => self.push(Message::User(text("content")?)),
            ("message", Some("system" | "developer")) => {
                self.push(Message::System(text("content")?));
            }
            ("message", Some("assistant")) => {
                if self.open.as_ref().is_some_and(|open| open.content.is_some()) {
                    self.close_assistant();
                }
                self.assistant().content = Some(text("content")?);
            }
            ("message", _) => {
                let rule = "must be user, assistant, system or developer";
                return Err(ApiError::field(format!("{field}.role"), rule));
            }
            ("reasoning", _) => {
                self.close_assistant();
                self.assistant().reasoning = reasoning(item);
            }
            (kind @ ("function_call" | "custom_tool_call"), _) => {
                let name = flat_name(item["namespace"].as_str(), &text("name")?);
                let arguments = match kind {
                    "function_call" => item["arguments"].clone(),
                    _ => json!({INPUT: item["input"]}),
                };
                self.assistant().calls.push(conversation::call(call_id, name, arguments));
            }
            ("function_call_output" | "custom_tool_call_output", _) => {
                let call_id = call_id.unwrap_or_default().into();
                self.push(Message::Tool { call_id, content: text("output")? });
            }
            ("web_search_call", _) => {}
            (other, _) => {
                let problem = format!("has type {other:?}, which is not supported");
                return Err(ApiError::field(field, problem));
            }
        }
        Ok(())
    }

    fn push(&mut self, message: Message) {
        self.close_assistant();
        self.messages.push(message);
    }

    fn assistant(&mut self) -> &mut AssistantItems {
        self.open.get_or_insert_default()
    }

    fn close_assistant(&mut self) {
        if let Some(AssistantItems { reasoning, content, calls }) = self.open.take() {
            let content = content.unwrap_or_default();
            self.messages.push(Message::Assistant { reasoning, content, calls });
        }
    }
}

/// A reasoning item's text, from the fullest form that the client has sent back.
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
