//! A reply as a message and its content blocks.

use axum::response::sse::Event;
use serde_json::{Value, json};

use crate::{
    api::{
        blocks::{BlockChange, BlockKind, ContentBlock, ContentBlocks, TOKEN_BYTES},
        respond::{ReplyEncoder, ReplyMetadata, to_json, typed_event},
    },
    error::ApiError,
    reply::{Delta, FinishReason},
};

/// Clients keep a thinking block only if it has a signature. Baton does not read them back.
const SIGNATURE: &str = "unsigned";

pub struct MessageEncoder {
    metadata: ReplyMetadata,
    blocks: ContentBlocks,
    /// The request had `max_tokens: 0`, so its one token is not shown.
    only_warms_cache: bool,
}

impl MessageEncoder {
    pub fn new(metadata: ReplyMetadata, only_warms_cache: bool) -> Self {
        Self { blocks: ContentBlocks::of(&metadata.id), metadata, only_warms_cache }
    }

    fn events(&self, changes: impl IntoIterator<Item = (usize, BlockChange)>) -> Vec<Event> {
        let mut events = Vec::new();
        for (index, change) in changes {
            let block = &self.blocks.all[index];
            let delta =
                |delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
            // Some clients read a streamed block's signature only from this event.
            if matches!(change, BlockChange::Closed) && block.kind == BlockKind::Reasoning {
                events.push(delta(json!({"type": "signature_delta", "signature": SIGNATURE})));
            }
            events.push(match (change, &block.kind) {
                (BlockChange::Opened, _) => {
                    json!({"type": "content_block_start", "index": index, "content_block": content(block, "")})
                }
                (BlockChange::Grew(text), BlockKind::Reasoning) => delta(json!({"type": "thinking_delta", "thinking": text})),
                (BlockChange::Grew(text), BlockKind::Text) => delta(json!({"type": "text_delta", "text": text})),
                (BlockChange::Grew(json), BlockKind::Call(_)) => delta(json!({"type": "input_json_delta", "partial_json": json})),
                (BlockChange::Closed, _) => json!({"type": "content_block_stop", "index": index}),
            });
        }
        events.iter().map(typed_event).collect()
    }

    fn message(&self) -> Value {
        let stop = self.stop();
        json!({
            "id": format!("msg_{}", self.metadata.id),
            "type": "message",
            "role": "assistant",
            "model": self.metadata.model,
            "system_fingerprint": self.metadata.system_fingerprint,
            "content": self.blocks.all.iter().map(|block| content(block, &block.text)).collect::<Value>(),
            "stop_reason": stop["stop_reason"],
            "stop_sequence": stop["stop_sequence"],
            "usage": self.usage(self.metadata.cached_tokens),
        })
    }

    fn stop(&self) -> Value {
        let (reason, sequence) = match &self.blocks.finish_reason {
            None => (None, None),
            Some(FinishReason::Stop) => (Some("end_turn"), None),
            Some(FinishReason::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
            Some(FinishReason::Length) => (Some("max_tokens"), None),
            Some(FinishReason::Calls) => (Some("tool_use"), None),
        };
        json!({"stop_reason": reason, "stop_sequence": sequence})
    }

    fn usage(&self, cached_tokens: usize) -> Value {
        let ReplyMetadata { prompt_tokens, completion_tokens, .. } = self.metadata;
        json!({
            "input_tokens": prompt_tokens - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": completion_tokens,
        })
    }
}

/// A content block. A call's arguments that were cut off are not JSON, and are shown as `{}`.
fn content(ContentBlock { id, kind, .. }: &ContentBlock, text: &str) -> Value {
    match kind {
        BlockKind::Reasoning => {
            json!({"type": "thinking", "thinking": text, "signature": SIGNATURE})
        }
        BlockKind::Text => json!({"type": "text", "text": text}),
        BlockKind::Call(name) => {
            let input = text.parse().unwrap_or_else(|_| json!({}));
            json!({"type": "tool_use", "id": format!("toolu{id}"), "name": name, "input": input})
        }
    }
}

impl ReplyEncoder for MessageEncoder {
    fn metadata(&mut self) -> &mut ReplyMetadata {
        &mut self.metadata
    }

    fn start(&mut self, first: Option<&Delta>) -> Vec<Event> {
        let mut message = self.message();
        message["usage"] = self.usage(first.map_or(0, |delta| delta.token.cached_tokens as usize));
        vec![typed_event(&json!({"type": "message_start", "message": message}))]
    }

    fn keep_alive(&mut self) -> Event {
        typed_event(&json!({"type": "ping"}))
    }

    fn push(&mut self, delta: Delta) -> Vec<Event> {
        if self.only_warms_cache {
            self.metadata.completion_tokens = 0;
            self.blocks.finish_reason = Some(FinishReason::Length);
            return Vec::new();
        }
        let changes = self.blocks.push(delta);
        self.events(changes)
    }

    fn finish(&mut self) -> Vec<Event> {
        let closed = self.blocks.close();
        let last = [
            json!({"type": "message_delta", "delta": self.stop(), "usage": self.usage(self.metadata.cached_tokens)}),
            json!({"type": "message_stop"}),
        ];
        self.events(closed).into_iter().chain(last.iter().map(typed_event)).collect()
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        vec![typed_event(&super::error_body(error))]
    }

    fn whole(&self) -> Vec<u8> {
        to_json(&self.message())
    }

    fn held_bytes(&self) -> usize {
        self.metadata.completion_tokens * TOKEN_BYTES
    }
}
