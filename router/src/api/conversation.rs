//! Reads a chat request's conversation. The other APIs are translated to this one first.

use baton_service::{Effort, Switch};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{body::fields, options::at_most};
use crate::{
    Router,
    chat::{AnswerFormat, Call, Conversation, Message, PromptEnding, Tool, ToolChoice},
    error::{ApiError, clipped},
    parse::is_tool_name,
};

const MOST_MESSAGES: usize = 100_000;
const MOST_TOOLS: usize = 1024;
const LARGEST_SCHEMA_BYTES: usize = 256 << 10;
const DEEPEST_SCHEMA: usize = 64;

#[derive(Deserialize)]
struct Request {
    messages: Option<Vec<Entry>>,
    tools: Option<Vec<Value>>,
    parallel_tool_calls: Option<bool>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a message with `role` and `content`")]
struct Entry {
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

pub fn read(router: &Router, body: &Value) -> Result<Conversation, ApiError> {
    let (listed, offered) = (body["messages"].as_array(), body["tools"].as_array());
    at_most("messages", listed.map_or(0, Vec::len), MOST_MESSAGES)?;
    at_most("tools", offered.map_or(0, Vec::len), MOST_TOOLS)?;
    let request: Request = fields(body)?;
    let entries = request.messages.filter(|entries| !entries.is_empty());
    let entries =
        entries.ok_or_else(|| ApiError::field("messages", "must have at least 1 entry"))?;
    let separator = router.model.format.part_separator();
    let messages = entries.into_iter().enumerate().map(|(at, entry)| entry.message(at, separator));
    let messages = messages.collect::<Result<Vec<_>, _>>()?;
    let tools =
        request.tools.into_iter().flatten().enumerate().map(tool).collect::<Result<Vec<_>, _>>()?;

    let ending = match (request.continue_final_message, messages.last()) {
        (Some(true), Some(Message::Assistant { calls, .. })) if calls.is_empty() => {
            PromptEnding::InLastMessage
        }
        (Some(true), _) => {
            return Err(ApiError::field(
                "messages",
                "can be continued only if it ends in the assistant's text",
            ));
        }
        _ if request.add_generation_prompt == Some(false) => PromptEnding::AsItIs,
        _ => PromptEnding::NewTurn,
    };
    Ok(Conversation {
        tool_choice: tool_choice(&body["tool_choice"], &tools)?,
        one_call: request.parallel_tool_calls == Some(false),
        answer: answer_format(&body["response_format"])?,
        effort: effort(router, body)?,
        variables: request.chat_template_kwargs.unwrap_or_default(),
        messages,
        tools,
        ending,
    })
}

impl Entry {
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
                calls: self.tool_calls.into_iter().flatten().map(PastCall::call).collect(),
                content,
            },
        })
    }
}

/// The text of a string, of nothing, or of a list of parts in the spelling of any of the APIs.
pub fn text_of(content: &Value, field: &str, separator: &str) -> Result<String, ApiError> {
    let Value::Array(parts) = content else {
        let text = content.as_str().or(content.is_null().then_some("")).map(String::from);
        return text.ok_or_else(|| ApiError::field(field, "must be a string or a list of parts"));
    };
    let texts =
        parts.iter().enumerate().map(|(at, part)| text_of_part(part, &format!("{field}[{at}]")));
    Ok(texts.collect::<Result<Vec<_>, _>>()?.join(separator))
}

pub fn text_of_part<'a>(part: &'a Value, field: &str) -> Result<&'a str, ApiError> {
    let text = match part["type"].as_str() {
        Some("text" | "input_text" | "output_text") => part["text"].as_str(),
        Some("refusal") => part["refusal"].as_str(),
        Some(other) => {
            let problem = format!(
                "has type {other:?}, but the model reads only text: no images, audio or files"
            );
            return Err(ApiError::field(field, problem));
        }
        None => part.as_str(),
    };
    text.ok_or_else(|| ApiError::field(field, "must have type \"text\" and a `text` string"))
}

impl PastCall {
    /// Arguments that are not a JSON object become one parameter, as DeepSeek's encoder has it.
    fn call(self) -> Call {
        let Function { name, arguments } = self.function;
        let arguments = match arguments {
            Value::Object(arguments) => arguments,
            Value::Null => Map::new(),
            Value::String(text) if text.is_empty() => Map::new(),
            other => {
                let parsed = other.as_str().and_then(|text| serde_json::from_str(text).ok());
                parsed.unwrap_or_else(|| Map::from_iter([("arguments".into(), other)]))
            }
        };
        Call { id: self.id.unwrap_or_default(), name, arguments }
    }
}

fn tool((position, mut entry): (usize, Value)) -> Result<Tool, ApiError> {
    let field = format!("tools[{position}]");
    let is_function = entry["type"] == "function" || entry["type"].is_null();
    let function = entry.get_mut("function").filter(|function| is_function && function.is_object());
    let function = function.map(Value::take);
    let function = function
        .ok_or_else(|| ApiError::field(&field, "must have type \"function\" and a `function`"))?;
    let rule = "must have a name of 1 to 256 bytes, without spaces, quotes, `$`, `<` or `>`";
    let name = function["name"].as_str().filter(|name| is_tool_name(name));
    let name = name.ok_or_else(|| ApiError::field(&field, rule))?.into();
    if !(function["parameters"].is_object() || function["parameters"].is_null()) {
        return Err(ApiError::field(
            &field,
            "must have a JSON schema, as an object, for its parameters",
        ));
    }
    check_size(&field, &function)?;
    Ok(Tool { name, strict: function["strict"] == true, function })
}

fn check_size(field: &str, schema: &Value) -> Result<(), ApiError> {
    fn depth(value: &Value) -> usize {
        let items = value.as_array().into_iter().flatten();
        let inner = items.chain(value.as_object().into_iter().flat_map(Map::values));
        inner.map(|inner| 1 + depth(inner)).max().unwrap_or(0)
    }
    if depth(schema) <= DEEPEST_SCHEMA && schema.to_string().len() <= LARGEST_SCHEMA_BYTES {
        return Ok(());
    }
    let rule = format!(
        "may have at most {LARGEST_SCHEMA_BYTES} bytes and {DEEPEST_SCHEMA} levels of nesting"
    );
    Err(ApiError::field(field, rule))
}

fn tool_choice(choice: &Value, tools: &[Tool]) -> Result<ToolChoice, ApiError> {
    let problem = match (choice.as_str(), choice["function"]["name"].as_str()) {
        _ if choice.is_null() => return Ok(ToolChoice::Auto),
        (Some("auto"), _) => return Ok(ToolChoice::Auto),
        (Some("none"), _) => return Ok(ToolChoice::None),
        (Some("required"), _) if !tools.is_empty() => return Ok(ToolChoice::Required),
        (_, Some(name)) if tools.iter().any(|tool| tool.name == name) => {
            return Ok(ToolChoice::Named(name.into()));
        }
        (Some("required"), _) => "requires a call, but there are no `tools`".into(),
        (_, Some(name)) => format!("names {name:?}, which is not among the `tools`"),
        _ => "must be \"auto\", \"none\", \"required\" or a function's name in an object".into(),
    };
    Err(ApiError::field("tool_choice", problem))
}

pub fn answer_format(format: &Value) -> Result<Option<AnswerFormat>, ApiError> {
    const FIELD: &str = "response_format";
    match (format["type"].as_str(), &format["json_schema"]["schema"]) {
        _ if format.is_null() => Ok(None),
        (Some("text"), _) => Ok(None),
        (Some("json_object"), _) => Ok(Some(AnswerFormat::AnyObject)),
        (Some("json_schema"), schema @ Value::Object(_)) => {
            let strict = format["json_schema"]["strict"] != false;
            check_size(FIELD, schema)
                .map(|()| Some(AnswerFormat::Schema { schema: schema.clone(), strict }))
        }
        _ => Err(ApiError::field(
            FIELD,
            "must have type \"text\", \"json_object\", or \"json_schema\" with a schema",
        )),
    }
}

/// An explicit switch comes before an effort, and both come before the server's settings.
fn effort(router: &Router, body: &Value) -> Result<Option<Effort>, ApiError> {
    let kwargs = &body["chat_template_kwargs"];
    let named =
        [&body["reasoning_effort"], &kwargs["reasoning_effort"], &body["reasoning"]["effort"]];
    let asked = named.into_iter().find(|name| !name.is_null()).map(|name| match name.as_str() {
        Some("none") => Ok(None),
        Some("minimal" | "low") => Ok(Some(Effort::Low)),
        Some("medium" | "high") => Ok(Some(Effort::High)),
        Some("xhigh" | "max") => Ok(Some(Effort::Max)),
        _ => {
            let rule = "must be none, minimal, low, medium, high, xhigh or max";
            Err(ApiError::field("reasoning_effort", format!("{rule}, and is {}", clipped(name))))
        }
    });
    let asked = asked.transpose()?;

    let thinking = &body["thinking"];
    let typed =
        thinking["type"].as_str().map_or(thinking.clone(), |kind| json!(kind != "disabled"));
    let switches = [
        ("chat_template_kwargs.thinking", &kwargs["thinking"]),
        ("chat_template_kwargs.enable_thinking", &kwargs["enable_thinking"]),
        ("thinking", &typed),
        ("enable_thinking", &body["enable_thinking"]),
    ];
    let switch = switches.into_iter().find(|(_, value)| !value.is_null());
    let switch = switch.map(|(field, on)| {
        on.as_bool().ok_or_else(|| ApiError::field(field, "must be true or false"))
    });
    let on = switch.transpose()?.or(asked.map(|effort| effort.is_some()));
    let on = on.unwrap_or(router.settings.router.thinking == Switch::On);
    Ok(on.then(|| asked.flatten().unwrap_or(router.settings.router.reasoning_effort)))
}
