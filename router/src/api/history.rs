//! Gathers a conversation's messages from any API.
//!
//! Agents send their whole history with each request, so refusing one part of it would end their
//! session for good. What the model cannot read becomes a short note instead.

use baton_parse::{THINK_CLOSE, THINK_OPEN};
use serde_json::{Map, Value};

use super::{
    body::Preparation,
    checks::at_most,
    json::{ValueCount, too_many_values},
};
use crate::{
    chat::{ChatFormat, Message, ToolCall},
    error::ApiError,
};

pub const MOST_MESSAGES: usize = 100_000;
/// Templates match each call of a turn with each result.
const MOST_CALLS_IN_A_TURN: usize = 1024;
const LONGEST_NAME: usize = 64;

pub struct History<'a> {
    /// The request's field that the messages come from.
    field: &'static str,
    pub format: &'a ChatFormat,
    messages: Vec<Message>,
    results_in_a_row: usize,
    values_left: usize,
    /// Why a part that was read since the last message is only a note.
    unreadable: Option<ApiError>,
    /// The same, for the latest user message.
    unreadable_question: Option<ApiError>,
}

impl<'a> History<'a> {
    pub fn new(request: &'a Preparation, field: &'static str) -> Self {
        Self {
            field,
            format: &request.router.model.format,
            messages: Vec::new(),
            results_in_a_row: 0,
            values_left: request.body.values_left,
            unreadable: None,
            unreadable_question: None,
        }
    }

    pub fn push(&mut self, message: Message) -> Result<(), ApiError> {
        let unreadable = self.unreadable.take();
        self.results_in_a_row =
            if matches!(message, Message::Tool { .. }) { self.results_in_a_row + 1 } else { 0 };
        let calls = if let Message::Assistant { calls, .. } = &message { calls.len() } else { 0 };
        if calls.max(self.results_in_a_row) > MOST_CALLS_IN_A_TURN {
            let rule =
                format!("may have at most {MOST_CALLS_IN_A_TURN} calls or results in one turn");
            return Err(ApiError::field(self.field, rule));
        }
        if matches!(message, Message::User(_)) {
            self.unreadable_question = unreadable;
        }
        // The last message is left as it is, since the model may be asked to continue it.
        if let Some(Message::Assistant { reasoning, content, .. }) = self.messages.last_mut()
            && reasoning.is_empty()
            && let Some((inline, answer)) = split_reasoning(content, self.format)
        {
            *reasoning = inline;
            *content = answer;
        }
        self.messages.push(message);
        at_most(self.field, self.messages.len(), MOST_MESSAGES)
    }

    /// A first question that the model cannot read is refused, as no session is lost by that.
    pub fn finish(self) -> Result<Vec<Message>, ApiError> {
        let is_answer =
            |message: &Message| matches!(message, Message::Assistant { .. } | Message::Tool { .. });
        match self.unreadable_question {
            Some(refusal) if !self.messages.iter().any(is_answer) => Err(refusal),
            _ if self.messages.is_empty() => {
                Err(ApiError::field(self.field, "must have at least 1 entry"))
            }
            _ => Ok(self.messages),
        }
    }

    /// The text of a string, of nothing, or of a list of parts in the spelling of any of the APIs.
    pub fn text(&mut self, content: &Value, field: &str) -> Result<String, ApiError> {
        let Value::Array(parts) = content else {
            let text = content.as_str().or(content.is_null().then_some("")).map(String::from);
            return text
                .ok_or_else(|| ApiError::field(field, "must be a string or a list of parts"));
        };
        let texts =
            parts.iter().enumerate().map(|(at, part)| self.part(part, &format!("{field}[{at}]")));
        let texts = texts.collect::<Result<Vec<_>, _>>()?;
        Ok(self.join(&texts))
    }

    /// A tool's result may also be one part, or any JSON.
    pub fn result(&mut self, content: &Value, field: &str) -> Result<String, ApiError> {
        let is_part = |value: &Value| value.is_string() || value["type"].is_string();
        match content {
            Value::Object(_) if is_part(content) => self.part(content, field),
            Value::Array(parts) if parts.iter().all(is_part) => self.text(content, field),
            Value::Null | Value::String(_) => self.text(content, field),
            json => Ok(json.to_string()),
        }
    }

    pub fn join(&self, texts: &[String]) -> String {
        texts.join(self.format.part_separator())
    }

    pub fn part(&mut self, part: &Value, field: &str) -> Result<String, ApiError> {
        let source = &part["source"];
        let text = match (part["type"].as_str(), source["type"].as_str()) {
            (Some("text" | "input_text" | "output_text"), _) => part["text"].as_str(),
            (Some("refusal"), _) => part["refusal"].as_str(),
            (Some("document"), Some("text")) => source["data"].as_str(),
            (Some("document"), Some("content")) => return self.text(&source["content"], field),
            (Some("search_result"), _) => return self.text(&part["content"], field),
            (Some("tool_reference"), _) => {
                let tool = part["tool_name"].as_str().or(part["name"].as_str()).unwrap_or_default();
                return Ok(format!("[the tool {tool} can now be called]"));
            }
            (Some(kind), _) => {
                let problem = format!(
                    "has type {kind:?}, but the model reads only text: no images, audio or files"
                );
                self.unreadable.get_or_insert_with(|| ApiError::field(field, problem));
                return Ok(note(kind));
            }
            (None, _) => part.as_str(),
        };
        let text = text
            .ok_or_else(|| ApiError::field(field, "must have type \"text\" and a `text` string"));
        text.map(String::from)
    }

    /// A call from an earlier turn. Arguments that are not a JSON object become one parameter, as
    /// DeepSeek's encoder has it.
    pub fn call(
        &mut self,
        id: Option<&str>,
        name: String,
        arguments: Value,
    ) -> Result<ToolCall, ApiError> {
        let arguments = match arguments {
            Value::Object(arguments) => arguments,
            Value::Null => Map::new(),
            Value::String(text) if text.is_empty() => Map::new(),
            other => {
                let text = other.as_str().unwrap_or_default();
                // V4.1's encoder also takes arguments that were encoded twice.
                let inner = matches!(self.format, ChatFormat::V41)
                    .then(|| serde_json::from_str::<String>(text).ok());
                let inner = inner.flatten();
                let text = inner.as_deref().unwrap_or(text);
                let left = self.values_left.checked_sub(ValueCount::of(text.as_bytes()).all);
                self.values_left = left.ok_or_else(|| too_many_values(self.field))?;
                serde_json::from_str(text)
                    .ok()
                    .unwrap_or_else(|| Map::from_iter([("arguments".into(), other)]))
            }
        };
        Ok(ToolCall { id: id.unwrap_or_default().into(), name, arguments })
    }
}

/// What the model is shown in place of a part of this type.
pub fn note(kind: &str) -> String {
    let kind = kind.trim_start_matches("input_").trim_end_matches("_url");
    format!(
        "[{} left out: this model reads only text]",
        &kind[..kind.floor_char_boundary(LONGEST_NAME)]
    )
}

/// The text of a part that is reasoning, or of a list or a string that is known to be.
pub fn reasoning_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(reasoning_text).collect(),
        _ => ["thinking", "reasoning", "text", "summary", "content"]
            .into_iter()
            .find_map(|key| value.get(key).map(reasoning_text).filter(|text| !text.is_empty()))
            .unwrap_or_default(),
    }
}

pub fn is_reasoning(part: &Value) -> bool {
    let kinds = ["thinking", "redacted_thinking", "reasoning", "reasoning_text"];
    kinds.iter().any(|kind| part["type"] == *kind)
}

/// Takes reasoning out of content that a client has kept as the model wrote it. Templates also do
/// that without the opening tag, which was in the prompt.
fn split_reasoning(content: &str, format: &ChatFormat) -> Option<(String, String)> {
    let (before, answer) = content.split_once(THINK_CLOSE).filter(|_| format.thinks())?;
    let may_lack_opening = matches!(format, ChatFormat::Jinja { .. }) && !before.ends_with('`');
    let reasoning =
        before.trim_start().strip_prefix(THINK_OPEN).or(may_lack_opening.then_some(before))?;
    Some((reasoning.into(), answer.into()))
}
