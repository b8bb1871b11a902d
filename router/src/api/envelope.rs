//! The JSON of a reply with choices. A stream serializes one for each token, so it borrows what it
//! can.

use serde::Serialize;
use serde_json::{Value, value::RawValue};

#[derive(Serialize)]
pub struct Envelope<'a> {
    pub id: &'a str,
    pub object: &'a str,
    pub created: i64,
    pub model: &'a str,
    pub system_fingerprint: Option<&'a str>,
    pub choices: Vec<Choice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_logprobs: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<&'a Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Value>,
}

/// Its long lists are text already, since a tree of them would take 25 times as much.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs {
    Chat {
        content: Box<RawValue>,
    },
    Completion {
        text_offset: Vec<usize>,
        tokens: Vec<String>,
        token_logprobs: Box<RawValue>,
        top_logprobs: Box<RawValue>,
    },
}

#[derive(Serialize)]
pub struct Choice<'a> {
    #[serde(flatten)]
    pub body: ChoiceBody<'a>,
    pub logprobs: Option<Logprobs>,
    pub index: usize,
    pub finish_reason: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_logprobs: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<&'a Vec<u32>>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ChoiceBody<'a> {
    Text(&'a str),
    Message(Message<'a>),
    Delta(Message<'a>),
}

#[derive(Serialize)]
pub struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<&'a str>,
    pub content: Option<&'a str>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub reasoning_content: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Value>,
}
