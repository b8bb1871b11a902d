//! Reads a responses request.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    CARRIED_REASONING,
    tools::{TOOL_SEARCH, ToolOrigins, Tools},
};
use crate::{
    api::{
        body::Preparation,
        checks::is_set,
        conversation::{self, CUSTOM_INPUT},
        history::{History, note, reasoning_text},
        json::{fields, first_given},
        options::top_logprobs,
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
    #[serde(rename = "tools")]
    _tools: Option<Vec<serde::de::IgnoredAny>>,
    parallel_tool_calls: Option<bool>,
}

/// Gathers input items into messages. The assistant's reasoning, text and calls are an item each.
struct Transcript<'a> {
    history: History<'a>,
    /// The assistant's message that further items may still add to.
    open: Option<AssistantItems>,
    tools: Tools<'a>,
}

#[derive(Default)]
struct AssistantItems {
    reasoning: String,
    content: Option<String>,
    calls: Vec<ToolCall>,
}

pub fn conversation(preparation: &Preparation) -> Result<(Conversation, ToolOrigins), ApiError> {
    let body = &preparation.body.json;
    if let Some(field) = STATEFUL.into_iter().find(|field| is_set(&body[field])) {
        let problem = "is not supported: Baton stores nothing, so send the whole `input`";
        return Err(ApiError::field(field, problem));
    }
    let request: Request = fields(body)?;
    let history = History::new(preparation, MESSAGES);
    let chat_format = &preparation.router.model.format;
    let mut transcript = Transcript { history, open: None, tools: Tools::new(chat_format) };
    transcript.tools.add(&body["tools"], "tools")?;
    transcript.read(request.instructions, &body[MESSAGES])?;

    let Tools { offered, origins, .. } = transcript.tools;
    let format = &body["text"]["format"];
    let chat = Conversation {
        messages: transcript.history.finish()?,
        tool_choice: conversation::tool_choice(&body["tool_choice"], &offered, chat_format)?,
        one_call: request.parallel_tool_calls == Some(false),
        answer: conversation::answer_format("text.format", format, format)?,
        variables: conversation::template_variables(body)?,
        thinking: THINKING.read(preparation.router, body)?,
        ending: PromptEnding::NewTurn,
        messages_field: MESSAGES,
        tools: offered,
    };
    Ok((chat, origins))
}

/// How many alternatives each token is to have, if logprobs are wanted at all.
pub fn logprobs(body: &Value) -> Result<Option<u32>, ApiError> {
    let top = top_logprobs(body)?;
    Ok((top > 0 || includes(body, "message.output_text.logprobs")).then_some(top))
}

pub fn includes(body: &Value, extra: &str) -> bool {
    body["include"].as_array().is_some_and(|all| all.iter().any(|name| name == extra))
}

impl Transcript<'_> {
    fn read(&mut self, instructions: Option<String>, input: &Value) -> Result<(), ApiError> {
        instructions.map(|text| self.push(Message::System(text))).transpose()?;
        match input {
            Value::String(text) => self.push(Message::User(text.clone()))?,
            Value::Array(items) => {
                for (at, item) in items.iter().enumerate() {
                    self.add(item, &format!("{MESSAGES}[{at}]"))?;
                }
            }
            _ => return Err(ApiError::field(MESSAGES, "must be a string or a list of items")),
        }
        self.close_assistant()
    }

    fn add(&mut self, item: &Value, field: &str) -> Result<(), ApiError> {
        let is_reference = item["role"].is_null() && item["id"].is_string();
        let kind = item["type"].as_str().unwrap_or(if is_reference {
            "item_reference"
        } else {
            "message"
        });
        match kind {
            "message" => self.add_message(item, field),
            "reasoning" => {
                self.close_assistant()?;
                self.assistant().reasoning = reasoning(item);
                Ok(())
            }
            "additional_tools" => self.tools.add(&item["tools"], &format!("{field}.tools")),
            "item_reference" => {
                let problem =
                    "refers to a stored item, and Baton stores nothing: send `store: false`";
                Err(ApiError::field(field, problem))
            }
            // Another server ran these tools, and the text that follows says what came of it.
            _ if kind.ends_with("_call") && !item["call_id"].is_string() => Ok(()),
            _ if kind.ends_with("_call") => self.add_call(kind, item, field),
            _ if kind.ends_with("_output") => self.add_result(item, field),
            _ => self.push(Message::User(note(kind))),
        }
    }

    fn add_message(&mut self, item: &Value, field: &str) -> Result<(), ApiError> {
        let role = item["role"].as_str();
        if role != Some("assistant")
            || self.open.as_ref().is_some_and(|open| open.content.is_some())
        {
            self.close_assistant()?;
        }
        let text = self.history.text(&item["content"], &format!("{field}.content"))?;
        match role {
            Some("user") => self.push(Message::User(text)),
            Some("system" | "developer") => self.push(Message::System(text)),
            Some("assistant") => {
                self.assistant().content = Some(text);
                Ok(())
            }
            _ => Err(ApiError::field(
                format!("{field}.role"),
                "must be user, assistant, system or developer",
            )),
        }
    }

    /// A call to one of OpenAI's own tools, such as `local_shell`, is shown as a function's.
    fn add_call(&mut self, kind: &str, item: &Value, field: &str) -> Result<(), ApiError> {
        let name = match self.history.text(&item["name"], &format!("{field}.name"))? {
            name if name.is_empty() => kind.trim_end_matches("_call").into(),
            name => self.tools.format.flat_name(item["namespace"].as_str(), &name),
        };
        let arguments = match first_given(item, &["arguments", "action", "operation"]) {
            _ if kind == "custom_tool_call" => json!({CUSTOM_INPUT: item["input"]}),
            given => given.map_or(Value::Null, |(_, arguments)| arguments.clone()),
        };
        let call = self.history.call(item["call_id"].as_str(), name, arguments)?;
        self.assistant().calls.push(call);
        Ok(())
    }

    fn add_result(&mut self, item: &Value, field: &str) -> Result<(), ApiError> {
        let content = if item["type"].as_str().is_some_and(|kind| kind.starts_with(TOOL_SEARCH)) {
            self.tools.add(&item["tools"], &format!("{field}.tools"))?;
            let found = item["tools"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|tool| tool["name"].as_str());
            format!("[these tools can now be called: {}]", Vec::from_iter(found).join(", "))
        } else {
            self.history.result(&item["output"], &format!("{field}.output"))?
        };
        match item["call_id"].as_str() {
            None if item["execution"] == "server" => Ok(()),
            id => self.push(Message::Tool { call_id: id.unwrap_or_default().into(), content }),
        }
    }

    fn push(&mut self, message: Message) -> Result<(), ApiError> {
        self.close_assistant()?;
        self.history.push(message)
    }

    fn assistant(&mut self) -> &mut AssistantItems {
        self.open.get_or_insert_default()
    }

    fn close_assistant(&mut self) -> Result<(), ApiError> {
        let Some(AssistantItems { reasoning, content, calls }) = self.open.take() else {
            return Ok(());
        };
        self.history.push(Message::Assistant {
            reasoning,
            content: content.unwrap_or_default(),
            calls,
        })
    }
}

/// A reasoning item's text, from the fullest form that the client has sent back.
fn reasoning(item: &Value) -> String {
    let carried =
        item["encrypted_content"].as_str().and_then(|text| text.strip_prefix(CARRIED_REASONING));
    let forms = [
        reasoning_text(&item["content"]),
        carried.unwrap_or_default().into(),
        reasoning_text(&item["summary"]),
    ];
    forms.into_iter().find(|text| !text.is_empty()).unwrap_or_default()
}
