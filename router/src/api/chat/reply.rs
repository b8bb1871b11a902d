//! A reply as chat completion choices.

use baton_proto::GenerateReply;
use serde_json::{Value, json};

use crate::api::{
    choices::{ChoiceOutput, ChoicesEncoder, Dialect, ToolCallDelta},
    envelope::{ChoiceBody, Message},
};

pub const DIALECT: Dialect = Dialect {
    id_prefix: "chatcmpl",
    whole_object: "chat.completion",
    event_object: "chat.completion.chunk",
    body,
    logprobs,
    shares_prompt: true,
};

fn body<'a>(encoder: &ChoicesEncoder, output: &'a ChoiceOutput) -> ChoiceBody<'a> {
    let ChoiceOutput { text, reasoning, calls, .. } = output;
    let streams = encoder.options.stream;
    let is_silent = text.is_empty() && (!calls.is_empty() || streams && !reasoning.is_empty());
    let message = Message {
        role: output.is_first.then_some("assistant"),
        content: (!is_silent).then_some(text),
        reasoning_content: reasoning,
        tool_calls: calls.iter().map(|part| call(part, streams)).collect(),
    };
    if streams { ChoiceBody::Delta(message) } else { ChoiceBody::Message(message) }
}

fn call(ToolCallDelta { index, opening, arguments }: &ToolCallDelta, streams: bool) -> Value {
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

fn logprobs(encoder: &ChoicesEncoder, output: &ChoiceOutput) -> Value {
    json!({"content": output.tokens.iter().map(|token| logprob(encoder, token)).collect::<Value>()})
}

fn logprob(encoder: &ChoicesEncoder, token: &GenerateReply) -> Value {
    let entry = |id, logprob: f32| json!({"token": encoder.token_name(id), "logprob": logprob, "bytes": encoder.token_bytes(id)});
    let mut chosen = entry(token.token, token.logprob());
    chosen["top_logprobs"] = token.top.iter().map(|top| entry(top.token, top.logprob)).collect();
    chosen
}
