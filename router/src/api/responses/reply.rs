//! A reply as a response and its output items.

use axum::response::sse::Event;
use serde_json::{Value, json};

use super::{
    CARRIED_REASONING,
    tools::{INPUT, ToolOrigins},
};
use crate::{
    api::{
        blocks::{BlockChange, BlockKind, ContentBlock, ContentBlocks},
        respond::{ReplyEncoder, ReplyMetadata, typed_event},
    },
    error::ApiError,
    reply::{Delta, FinishReason},
};

pub struct ResponseEncoder {
    metadata: ReplyMetadata,
    origins: ToolOrigins,
    echo: Value,
    blocks: ContentBlocks,
    sent: usize,
}

/// The fields of a request that its response repeats.
pub fn echo(body: &Value) -> Value {
    let mut echo = json!({"tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "metadata": {}, "store": false});
    for name in [
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "metadata",
        "instructions",
        "temperature",
        "top_p",
        "max_output_tokens",
        "reasoning",
        "text",
        "include",
    ] {
        if !body[name].is_null() {
            echo[name] = body[name].clone();
        }
    }
    echo
}

impl ResponseEncoder {
    pub fn new(metadata: ReplyMetadata, origins: ToolOrigins, echo: Value) -> Self {
        Self { metadata, origins, echo, blocks: ContentBlocks::default(), sent: 0 }
    }

    /// A content block as an output item: empty if it only `begins`, and otherwise whole.
    fn item(&self, block: &ContentBlock, begins: bool) -> Value {
        let id = &block.id;
        let text = if begins { "" } else { &block.text };
        let content = Vec::from_iter(part(&block.kind, text).filter(|_| !begins));
        let mut item = match &block.kind {
            BlockKind::Reasoning => {
                json!({"type": "reasoning", "id": format!("rs{id}"), "summary": [], "content": content})
            }
            BlockKind::Text => {
                json!({"type": "message", "id": format!("msg{id}"), "role": "assistant", "content": content})
            }
            BlockKind::Call(name) => self.call(id, name, text),
        };
        let included = self.echo["include"].as_array();
        if block.kind == BlockKind::Reasoning
            && included.is_some_and(|all| all.contains(&"reasoning.encrypted_content".into()))
        {
            item["encrypted_content"] = format!("{CARRIED_REASONING}{text}").into();
        }
        item["status"] = match (begins, block.complete) {
            (true, _) => "in_progress",
            (false, true) => "completed",
            (false, false) => "incomplete",
        }
        .into();
        item
    }

    fn call(&self, id: &str, name: &str, arguments: &str) -> Value {
        let origin = self.origins.get(name);
        let mut call = if self.is_custom(name) {
            let parsed: Value = arguments.parse().unwrap_or_default();
            json!({"type": "custom_tool_call", "id": format!("ctc{id}"), "input": parsed[INPUT].as_str().unwrap_or(arguments)})
        } else {
            json!({"type": "function_call", "id": format!("fc{id}"), "arguments": arguments})
        };
        call["call_id"] = format!("call{id}").into();
        call["name"] = origin.map_or(name, |origin| &origin.name).into();
        if let Some(namespace) = origin.and_then(|origin| origin.namespace.as_deref()) {
            call["namespace"] = namespace.into();
        }
        call
    }

    fn is_custom(&self, name: &str) -> bool {
        self.origins.get(name).is_some_and(|origin| origin.is_custom)
    }

    /// The events for one change to a block, each as its type and its particular fields.
    fn change_events(&self, block: &ContentBlock, change: BlockChange) -> Vec<(String, Value)> {
        let (stem, field) = match &block.kind {
            BlockKind::Reasoning => ("reasoning_text", "text"),
            BlockKind::Text => ("output_text", "text"),
            BlockKind::Call(name) if self.is_custom(name) => ("custom_tool_call_input", INPUT),
            BlockKind::Call(_) => ("function_call_arguments", "arguments"),
        };
        let delta =
            |text: &Value| (format!("{stem}.delta"), json!({"delta": text, "logprobs": []}));
        let of_part = |kind: &str, text| {
            part(&block.kind, text)
                .map(|part| (format!("content_part.{kind}"), json!({"part": part})))
        };
        let events = match change {
            BlockChange::Opened => vec![
                Some(("output_item.added".into(), json!({"item": self.item(block, true)}))),
                of_part("added", ""),
            ],
            // A custom tool's input is inside the arguments, and is sent when they are whole.
            BlockChange::Grew(text) => vec![(field != INPUT).then(|| delta(&text.into()))],
            BlockChange::Closed => {
                let item = self.item(block, false);
                let whole = item.get(field).cloned().unwrap_or_else(|| block.text.as_str().into());
                vec![
                    (field == INPUT).then(|| delta(&whole)),
                    Some((
                        format!("{stem}.done"),
                        json!({field: whole, "name": item["name"], "logprobs": []}),
                    )),
                    of_part("done", &block.text),
                    Some(("output_item.done".into(), json!({"item": item}))),
                ]
            }
        };
        events.into_iter().flatten().collect()
    }

    fn events(&mut self, changes: impl IntoIterator<Item = (usize, BlockChange)>) -> Vec<Event> {
        let mut events = Vec::new();
        for (index, change) in changes {
            let block = &self.blocks.all[index];
            let id = self.item(block, true)["id"].take();
            for (kind, mut data) in self.change_events(block, change) {
                data["output_index"] = index.into();
                data["item_id"] = id.clone();
                data["content_index"] = 0.into();
                events.push(self.event(&kind, data));
            }
        }
        events
    }

    fn event(&mut self, kind: &str, mut data: Value) -> Event {
        data["type"] = format!("response.{kind}").into();
        data["sequence_number"] = self.sent.into();
        self.sent += 1;
        typed_event(&data)
    }

    fn status(&self) -> &'static str {
        match self.blocks.finish_reason {
            None => "in_progress",
            Some(FinishReason::Length) => "incomplete",
            Some(_) => "completed",
        }
    }
}

fn part(kind: &BlockKind, text: &str) -> Option<Value> {
    match kind {
        BlockKind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        BlockKind::Text => Some(json!({"type": "output_text", "text": text, "annotations": []})),
        BlockKind::Call(_) => None,
    }
}

impl ReplyEncoder for ResponseEncoder {
    fn start(&mut self) -> Vec<Event> {
        ["created", "in_progress"]
            .map(|kind| self.event(kind, json!({"response": self.to_json()})))
            .into()
    }

    fn push(&mut self, delta: Delta) -> Vec<Event> {
        self.metadata.count(&delta);
        let changes = self.blocks.push(delta);
        self.events(changes)
    }

    fn finish(&mut self) -> Vec<Event> {
        let closed = self.blocks.close();
        let mut events = self.events(closed);
        events.push(self.event(self.status(), json!({"response": self.to_json()})));
        events
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        let mut response = self.to_json();
        response["status"] = "failed".into();
        response["error"] = json!({"code": error.kind().1, "message": error.to_string()});
        vec![self.event("failed", json!({"response": response}))]
    }

    fn to_json(&self) -> Value {
        let ReplyMetadata { id, model, created, prompt_tokens, completion_tokens, .. } =
            &self.metadata;
        let usage = json!({
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.metadata.cached_tokens},
            "output_tokens": completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.metadata.reasoning_tokens},
            "total_tokens": prompt_tokens + completion_tokens,
        });
        let mut response = json!({
            "id": format!("resp_{id}"),
            "object": "response",
            "created_at": created,
            "model": model,
            "status": self.status(),
            "error": null,
            "incomplete_details": (self.blocks.finish_reason == Some(FinishReason::Length)).then(|| json!({"reason": "max_output_tokens"})),
            "output": self.blocks.all.iter().map(|block| self.item(block, false)).collect::<Value>(),
            "usage": self.blocks.finish_reason.as_ref().map(|_| usage),
        });
        for (name, value) in self.echo.as_object().into_iter().flatten() {
            response[name] = value.clone();
        }
        response
    }
}
