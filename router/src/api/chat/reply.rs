//! A reply as chat completion choices.

use baton_proto::GenerateReply;
use serde_json::{Value, json};

use crate::api::{
    choices::{CallPart, Dialect, Passage, Writer},
    envelope::{Message, Said},
};

pub const DIALECT: Dialect = Dialect {
    id_prefix: "chatcmpl",
    whole_object: "chat.completion",
    event_object: "chat.completion.chunk",
    said,
    logprobs,
    shares_prompt: true,
};

fn said<'a>(writer: &Writer, passage: &'a Passage) -> Said<'a> {
    let (Passage { text, reasoning, calls, .. }, streams) = (passage, writer.wishes.stream);
    let is_silent = text.is_empty() && (!calls.is_empty() || streams && !reasoning.is_empty());
    let message = Message {
        role: passage.opens.then_some("assistant"),
        content: (!is_silent).then_some(text),
        reasoning_content: reasoning,
        tool_calls: calls.iter().map(|part| call(part, streams)).collect(),
    };
    if streams { Said::Delta(message) } else { Said::Message(message) }
}

fn call(CallPart { index, opening, arguments }: &CallPart, streams: bool) -> Value {
    let mut call = match opening {
        Some((id, name)) => json!({"id": id, "type": "function", "function": {"name": name}}),
        None => json!({}),
    };
    call["function"]["arguments"] = arguments.as_str().into();
    if streams {
        call["index"] = json!(index);
    }
    call
}

fn logprobs(writer: &Writer, passage: &Passage) -> Value {
    json!({"content": passage.tokens.iter().map(|token| logprob(writer, token)).collect::<Value>()})
}

fn logprob(writer: &Writer, token: &GenerateReply) -> Value {
    let entry = |id, logprob: f32| json!({"token": writer.token_name(id), "logprob": logprob, "bytes": writer.token_bytes(id)});
    let mut chosen = entry(token.token, token.logprob());
    chosen["top_logprobs"] = token.top.iter().map(|top| entry(top.token, top.logprob)).collect();
    chosen
}
