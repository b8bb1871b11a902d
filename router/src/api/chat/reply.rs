//! A reply as chat completion choices.

use serde_json::{Value, json};

use crate::{
    api::{
        choices::{ChoiceOutput, ChoicesEncoder, Dialect, ToolCallDelta},
        envelope::{ChoiceBody, Logprobs, Message},
        json::raw_list,
        respond::logprob,
    },
    chat::NAMESPACE_END,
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
        tool_calls: calls.iter().map(|part| call(part, encoder)).collect(),
    };
    if streams { ChoiceBody::Delta(message) } else { ChoiceBody::Message(message) }
}

fn call(
    ToolCallDelta { index, opening, arguments, is_custom }: &ToolCallDelta,
    encoder: &ChoicesEncoder,
) -> Value {
    let (kind, field) = if *is_custom { ("custom", "input") } else { ("function", "arguments") };
    let mut call = match opening {
        Some((id, name)) => {
            let parts = name.split_once(NAMESPACE_END);
            match parts.filter(|_| encoder.valid.tools_in_namespaces.contains(name)) {
                Some((namespace, name)) => {
                    json!({"id": id, "type": kind, "namespace": namespace, kind: {"name": name}})
                }
                None => json!({"id": id, "type": kind, kind: {"name": name}}),
            }
        }
        None => json!({}),
    };
    call[kind][field] = arguments.as_str().into();
    if encoder.options.stream {
        call["index"] = json!(index);
    }
    call
}

fn logprobs(encoder: &ChoicesEncoder, output: &ChoiceOutput) -> Logprobs {
    let spell = |id| (encoder.token_name(id), encoder.token_bytes(id));
    Logprobs::Chat { content: raw_list(output.tokens.iter().map(|token| logprob(token, spell))) }
}
