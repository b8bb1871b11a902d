//! A reply as a response and its output items.

use axum::response::sse::Event;
use serde_json::{Value, json};

use super::{
    CARRIED_REASONING,
    tools::{INPUT, Routes},
};
use crate::{
    api::{
        blocks::{Block, Blocks, Change, Kind},
        respond::{Heading, Speaker, typed_event},
    },
    error::ApiError,
    reply::{Delta, Ending},
};

pub struct Writer {
    heading: Heading,
    routes: Routes,
    echo: Value,
    blocks: Blocks,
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

impl Writer {
    pub fn new(heading: Heading, routes: Routes, echo: Value) -> Self {
        Self { heading, routes, echo, blocks: Blocks::default(), sent: 0 }
    }

    /// A block as an item: as it begins, or else as it ends.
    fn item(&self, block: &Block, begins: bool) -> Value {
        let (id, text) = (&block.id, if begins { "" } else { &block.text });
        let content = Vec::from_iter(part(&block.kind, text).filter(|_| !begins));
        let mut item = match &block.kind {
            Kind::Reasoning => {
                json!({"type": "reasoning", "id": format!("rs{id}"), "summary": [], "content": content})
            }
            Kind::Text => {
                json!({"type": "message", "id": format!("msg{id}"), "role": "assistant", "content": content})
            }
            Kind::Call(name) => self.call(id, name, text),
        };
        let included = self.echo["include"].as_array();
        if block.kind == Kind::Reasoning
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
        let route = self.routes.get(name);
        let mut call = if self.is_custom(name) {
            let parsed: Value = arguments.parse().unwrap_or_default();
            json!({"type": "custom_tool_call", "id": format!("ctc{id}"), "input": parsed[INPUT].as_str().unwrap_or(arguments)})
        } else {
            json!({"type": "function_call", "id": format!("fc{id}"), "arguments": arguments})
        };
        call["call_id"] = format!("call{id}").into();
        call["name"] = route.map_or(name, |route| &route.name).into();
        if let Some(namespace) = route.and_then(|route| route.namespace.as_deref()) {
            call["namespace"] = namespace.into();
        }
        call
    }

    fn is_custom(&self, name: &str) -> bool {
        self.routes.get(name).is_some_and(|route| route.is_custom)
    }

    /// The kinds and the own fields of the events for one change.
    fn tell(&self, block: &Block, change: Change) -> Vec<(String, Value)> {
        let (stem, field) = match &block.kind {
            Kind::Reasoning => ("reasoning_text", "text"),
            Kind::Text => ("output_text", "text"),
            Kind::Call(name) if self.is_custom(name) => ("custom_tool_call_input", INPUT),
            Kind::Call(_) => ("function_call_arguments", "arguments"),
        };
        let delta =
            |text: &Value| (format!("{stem}.delta"), json!({"delta": text, "logprobs": []}));
        let of_part = |kind: &str, text| {
            part(&block.kind, text)
                .map(|part| (format!("content_part.{kind}"), json!({"part": part})))
        };
        let events = match change {
            Change::Opened => vec![
                Some(("output_item.added".into(), json!({"item": self.item(block, true)}))),
                of_part("added", ""),
            ],
            // A custom tool's input is inside the arguments, and is sent when they are whole.
            Change::Grew(text) => vec![(field != INPUT).then(|| delta(&text.into()))],
            Change::Closed => {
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

    fn events(&mut self, changes: impl IntoIterator<Item = (usize, Change)>) -> Vec<Event> {
        let mut events = Vec::new();
        for (index, change) in changes {
            let block = &self.blocks.all[index];
            let id = self.item(block, true)["id"].take();
            for (kind, mut data) in self.tell(block, change) {
                (data["output_index"], data["item_id"], data["content_index"]) =
                    (index.into(), id.clone(), 0.into());
                events.push(self.event(&kind, data));
            }
        }
        events
    }

    fn event(&mut self, kind: &str, mut data: Value) -> Event {
        (data["type"], data["sequence_number"]) =
            (format!("response.{kind}").into(), self.sent.into());
        self.sent += 1;
        typed_event(&data)
    }

    fn status(&self) -> &'static str {
        match self.blocks.ending {
            None => "in_progress",
            Some(Ending::Length) => "incomplete",
            Some(_) => "completed",
        }
    }
}

fn part(kind: &Kind, text: &str) -> Option<Value> {
    match kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Kind::Text => Some(json!({"type": "output_text", "text": text, "annotations": []})),
        Kind::Call(_) => None,
    }
}

impl Speaker for Writer {
    fn open(&mut self) -> Vec<Event> {
        ["created", "in_progress"]
            .map(|kind| self.event(kind, json!({"response": self.whole()})))
            .into()
    }

    fn hear(&mut self, delta: Delta) -> Vec<Event> {
        self.heading.count(&delta);
        let changes = self.blocks.hear(delta);
        self.events(changes)
    }

    fn close(&mut self) -> Vec<Event> {
        let closed = self.blocks.close();
        let mut events = self.events(closed);
        events.push(self.event(self.status(), json!({"response": self.whole()})));
        events
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        let mut response = self.whole();
        response["status"] = "failed".into();
        response["error"] = json!({"code": error.kind().1, "message": error.to_string()});
        vec![self.event("failed", json!({"response": response}))]
    }

    fn whole(&self) -> Value {
        let Heading { id, model, created, prompt_tokens, completion_tokens, .. } = &self.heading;
        let usage = json!({
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.heading.cached_tokens},
            "output_tokens": completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.heading.reasoning_tokens},
            "total_tokens": prompt_tokens + completion_tokens,
        });
        let mut response = json!({
            "id": format!("resp_{id}"),
            "object": "response",
            "created_at": created,
            "model": model,
            "status": self.status(),
            "error": null,
            "incomplete_details": (self.blocks.ending == Some(Ending::Length)).then(|| json!({"reason": "max_output_tokens"})),
            "output": self.blocks.all.iter().map(|block| self.item(block, false)).collect::<Value>(),
            "usage": self.blocks.ending.as_ref().map(|_| usage),
        });
        for (name, value) in self.echo.as_object().into_iter().flatten() {
            response[name] = value.clone();
        }
        response
    }
}
