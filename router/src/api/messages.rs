//! From a chat request's messages to its prompt.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::options::is_set;
use crate::{Router, cluster::Limits, error::ApiError};

#[derive(Deserialize)]
struct Conversation {
    messages: Option<Vec<Message>>,
    add_generation_prompt: Option<bool>,
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a message with `role` and `content`")]
struct Message {
    role: Role,
    #[serde(default)]
    content: Value,
    #[serde(default)]
    tool_calls: Value,
    name: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

pub fn prompt(router: &Router, limits: Limits, body: &Value) -> Result<Vec<u32>, ApiError> {
    let Conversation { messages, add_generation_prompt, chat_template_kwargs } =
        super::body::fields(body)?;
    let messages = messages.filter(|messages| !messages.is_empty());
    let messages =
        messages.ok_or_else(|| ApiError::field("messages", "must have at least 1 entry"))?;
    if let Some(field) = ["tools", "functions"].into_iter().find(|field| is_set(&body[field])) {
        return Err(ApiError::field(field, "is not supported"));
    }
    let messages = messages.into_iter().enumerate().map(|(at, message)| message.plain(at));
    let messages = messages.collect::<Result<Value, _>>()?;

    let vocabulary = &router.model.vocabulary;
    let mut variables = chat_template_kwargs.unwrap_or_default();
    variables.insert("messages".into(), messages);
    variables.insert("add_generation_prompt".into(), (add_generation_prompt != Some(false)).into());
    variables.values_mut().for_each(|value| *value = vocabulary.quote_json(value.take()));
    let template = router.model.template.as_ref().ok_or_else(|| {
        ApiError::field("messages", "cannot be used: the model has no chat template")
    })?;
    let text = template.render(&variables).map_err(|error| {
        ApiError::field("messages", format!("is refused by the model's chat template: {error}"))
    })?;
    limits.encode(router, "messages", &text, |text| vocabulary.encode_prompt(text))
}

impl Message {
    /// The message with its content as one string.
    fn plain(self, position: usize) -> Result<Value, ApiError> {
        let field = |name: &str| format!("messages[{position}].{name}");
        if is_set(&self.tool_calls) {
            return Err(ApiError::field(field("tool_calls"), "is not supported"));
        }
        let content = match self.content {
            Value::String(text) => text,
            Value::Null if self.role == Role::Assistant => String::new(),
            Value::Array(parts) => {
                let texts = parts.iter().enumerate().map(|(at, part)| {
                    let text = part["text"].as_str().filter(|_| part["type"] == "text");
                    let rule =
                        "must have type \"text\" and a `text` string: the model reads only text";
                    text.ok_or_else(|| ApiError::field(field(&format!("content[{at}]")), rule))
                });
                texts.collect::<Result<Vec<_>, _>>()?.join("\n")
            }
            _ => {
                return Err(ApiError::field(
                    field("content"),
                    "must be a string or a list of parts",
                ));
            }
        };
        let mut message = serde_json::json!({"role": self.role, "content": content});
        if let Some(name) = self.name {
            message["name"] = name.into();
        }
        Ok(message)
    }
}
