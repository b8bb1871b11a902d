//! A reply as a message and its content blocks.

use axum::response::sse::Event;
use serde_json::{Value, json};

use crate::{
    api::{
        blocks::{Block, Blocks, Change, Kind},
        respond::{Heading, Speaker, typed_event},
    },
    error::ApiError,
    reply::{Delta, Ending},
};

/// Clients keep a thinking block only if it has a signature. Baton does not read them back.
const SIGNATURE: &str = "unsigned";

pub struct Writer {
    heading: Heading,
    blocks: Blocks,
}

impl Writer {
    pub fn new(heading: Heading) -> Self {
        Self { heading, blocks: Blocks::default() }
    }

    fn events(&self, changes: impl IntoIterator<Item = (usize, Change)>) -> Vec<Event> {
        let mut events = Vec::new();
        for (index, change) in changes {
            let block = &self.blocks.all[index];
            let delta =
                |delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
            events.push(match (change, &block.kind) {
                (Change::Opened, _) => {
                    json!({"type": "content_block_start", "index": index, "content_block": content(block, "")})
                }
                (Change::Grew(text), Kind::Reasoning) => delta(json!({"type": "thinking_delta", "thinking": text})),
                (Change::Grew(text), Kind::Text) => delta(json!({"type": "text_delta", "text": text})),
                (Change::Grew(json), Kind::Call(_)) => delta(json!({"type": "input_json_delta", "partial_json": json})),
                (Change::Closed, _) => json!({"type": "content_block_stop", "index": index}),
            });
        }
        events.iter().map(typed_event).collect()
    }

    fn stop(&self) -> Value {
        let (reason, sequence) = match &self.blocks.ending {
            None => (None, None),
            Some(Ending::Stop) => (Some("end_turn"), None),
            Some(Ending::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
            Some(Ending::Length) => (Some("max_tokens"), None),
            Some(Ending::Calls) => (Some("tool_use"), None),
        };
        json!({"stop_reason": reason, "stop_sequence": sequence})
    }

    fn usage(&self) -> Value {
        let Heading { prompt_tokens, cached_tokens, completion_tokens, .. } = self.heading;
        json!({
            "input_tokens": prompt_tokens - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": completion_tokens,
        })
    }
}

/// Arguments that are not whole have no form as an object, and are shown as an empty one.
fn content(Block { id, kind, .. }: &Block, text: &str) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": SIGNATURE}),
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call(name) => {
            let input = text.parse().unwrap_or_else(|_| json!({}));
            json!({"type": "tool_use", "id": format!("toolu{id}"), "name": name, "input": input})
        }
    }
}

impl Speaker for Writer {
    fn open(&mut self) -> Vec<Event> {
        vec![typed_event(&json!({"type": "message_start", "message": self.whole()}))]
    }

    fn hear(&mut self, delta: Delta) -> Vec<Event> {
        self.heading.count(&delta);
        let changes = self.blocks.hear(delta);
        self.events(changes)
    }

    fn close(&mut self) -> Vec<Event> {
        let closed = self.blocks.close();
        let last = [
            json!({"type": "message_delta", "delta": self.stop(), "usage": self.usage()}),
            json!({"type": "message_stop"}),
        ];
        self.events(closed).into_iter().chain(last.iter().map(typed_event)).collect()
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        vec![typed_event(&super::error_body(error))]
    }

    fn whole(&self) -> Value {
        let stop = self.stop();
        json!({
            "id": format!("msg_{}", self.heading.id),
            "type": "message",
            "role": "assistant",
            "model": self.heading.model,
            "content": self.blocks.all.iter().map(|block| content(block, &block.text)).collect::<Value>(),
            "stop_reason": stop["stop_reason"],
            "stop_sequence": stop["stop_sequence"],
            "usage": self.usage(),
        })
    }
}
