//! A reply as a response and its output items.

use std::{collections::HashMap, sync::Arc};

use axum::response::sse::Event;
use baton_proto::GenerateReply;
use serde_json::{Value, json};

use super::{
    CARRIED_REASONING,
    request::includes,
    tools::{ToolKind, ToolOrigins},
};
use crate::{
    Router,
    api::{
        blocks::{BlockChange, BlockKind, ContentBlock, ContentBlocks, TOKEN_BYTES},
        conversation::{CUSTOM_INPUT, custom_input},
        json::footprint,
        respond::{ReplyEncoder, ReplyMetadata, logprob, to_json, typed_event},
    },
    error::ApiError,
    reply::{Delta, FinishReason},
};

const ECHOED: [&str; 13] = [
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "metadata",
    "instructions",
    "temperature",
    "top_p",
    "top_logprobs",
    "truncation",
    "max_output_tokens",
    "reasoning",
    "text",
    "include",
];
/// About what one logprob takes in the trees and the events that end a text.
const LOGPROB_BYTES: usize = 4000;

pub struct ResponseEncoder {
    router: Arc<Router>,
    metadata: ReplyMetadata,
    origins: ToolOrigins,
    echo: Echo,
    blocks: ContentBlocks,
    /// If logprobs are wanted: the tokens of each text block, by its id.
    tokens: HashMap<String, Vec<GenerateReply>>,
    /// The tokens whose text the parser still holds back.
    unplaced: Vec<GenerateReply>,
    logprobs: usize,
    sent: usize,
}

/// The fields of a request that its response repeats.
pub struct Echo {
    fields: Value,
    bytes: usize,
    /// A client that stores nothing here must be given the reasoning in a form that it sends back.
    carries_reasoning: bool,
}

impl Echo {
    pub fn of(body: &Value) -> Self {
        let mut fields = json!({"metadata": {}, "store": false});
        for name in ECHOED.into_iter().filter(|name| !body[name].is_null()) {
            fields[name] = body[name].clone();
        }
        let carries_reasoning =
            body["store"] == false || includes(body, "reasoning.encrypted_content");
        // Each event that has the response copies them.
        Self { bytes: 2 * footprint(&fields), fields, carries_reasoning }
    }
}

impl ResponseEncoder {
    pub fn new(
        router: Arc<Router>,
        metadata: ReplyMetadata,
        origins: ToolOrigins,
        echo: Echo,
    ) -> Self {
        let blocks = ContentBlocks::of(&metadata.id);
        let (tokens, unplaced) = Default::default();
        Self { router, metadata, origins, echo, blocks, tokens, unplaced, logprobs: 0, sent: 0 }
    }

    fn logprobs(&self, tokens: &[GenerateReply]) -> Value {
        let bytes = |id| self.router.model.vocabulary.tokens.bytes(id);
        tokens
            .iter()
            .map(|token| {
                logprob(token, |id| (String::from_utf8_lossy(bytes(id)).into(), bytes(id)))
            })
            .collect()
    }

    fn logprobs_of(&self, block: &ContentBlock) -> Value {
        self.logprobs(self.tokens.get(&block.id).map_or(&[], Vec::as_slice))
    }

    /// A block's one content part: empty if it only `begins`, and otherwise whole.
    fn part(&self, block: &ContentBlock, begins: bool) -> Option<Value> {
        let text = if begins { "" } else { &block.text };
        match block.kind {
            BlockKind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            BlockKind::Text => {
                let logprobs = if begins { json!([]) } else { self.logprobs_of(block) };
                Some(
                    json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}),
                )
            }
            BlockKind::Call(_) => None,
        }
    }

    /// A content block as an output item: empty if it only `begins`, and otherwise whole.
    fn item(&self, block: &ContentBlock, begins: bool) -> Value {
        let id = &block.id;
        let text = if begins { "" } else { &block.text };
        let content = Vec::from_iter(self.part(block, begins).filter(|_| !begins));
        let mut item = match &block.kind {
            BlockKind::Reasoning => {
                json!({"type": "reasoning", "id": format!("rs{id}"), "summary": [], "content": content})
            }
            BlockKind::Text => {
                json!({"type": "message", "id": format!("msg{id}"), "role": "assistant", "content": content})
            }
            BlockKind::Call(name) => self.call(id, name, text),
        };
        if block.kind == BlockKind::Reasoning && self.echo.carries_reasoning {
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
        let mut call = match self.kind(name) {
            ToolKind::Function => {
                json!({"type": "function_call", "id": format!("fc{id}"), "arguments": arguments})
            }
            ToolKind::Custom => {
                json!({"type": "custom_tool_call", "id": format!("ctc{id}"), "input": custom_input(arguments)})
            }
            ToolKind::Search => {
                let arguments = arguments.parse().unwrap_or(json!({}));
                json!({"type": "tool_search_call", "id": format!("tsc{id}"), "execution": "client", "arguments": arguments})
            }
        };
        call["call_id"] = format!("call{id}").into();
        call["name"] = origin.map_or(name, |origin| &origin.name).into();
        if let Some(namespace) = origin.and_then(|origin| origin.namespace.as_deref()) {
            call["namespace"] = namespace.into();
        }
        call
    }

    fn kind(&self, name: &str) -> ToolKind {
        self.origins.get(name).map_or(ToolKind::Function, |origin| origin.kind)
    }

    /// The events for one change to a block, each as its type and its particular fields.
    fn change_events(&self, block: &ContentBlock, change: BlockChange) -> Vec<(String, Value)> {
        let (stem, field) = match &block.kind {
            BlockKind::Reasoning => ("reasoning_text", "text"),
            BlockKind::Text => ("output_text", "text"),
            BlockKind::Call(name) => match self.kind(name) {
                ToolKind::Function => ("function_call_arguments", "arguments"),
                ToolKind::Custom => ("custom_tool_call_input", CUSTOM_INPUT),
                // The API has no events for its arguments.
                ToolKind::Search => ("", ""),
            },
        };
        let is_text = block.kind == BlockKind::Text;
        let delta = |text: &Value| {
            let logprobs = self.logprobs(if is_text { &self.unplaced } else { &[] });
            (format!("{stem}.delta"), json!({"delta": text, "logprobs": logprobs}))
        };
        let of_part = |kind: &str, begins| {
            self.part(block, begins)
                .map(|part| (format!("content_part.{kind}"), json!({"part": part})))
        };
        let events = match change {
            BlockChange::Opened => vec![
                Some(("output_item.added".into(), json!({"item": self.item(block, true)}))),
                of_part("added", true),
            ],
            // A custom tool's input is inside the arguments, and is sent when they are whole.
            BlockChange::Grew(text) => {
                vec![(!["", CUSTOM_INPUT].contains(&field)).then(|| delta(&text.into()))]
            }
            BlockChange::Closed => {
                let item = self.item(block, false);
                let whole = item.get(field).cloned().unwrap_or_else(|| block.text.as_str().into());
                let done = json!({field: whole, "name": item["name"], "logprobs": self.logprobs_of(block)});
                vec![
                    (field == CUSTOM_INPUT).then(|| delta(&whole)),
                    (!stem.is_empty()).then(|| (format!("{stem}.done"), done)),
                    of_part("done", false),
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
            let has_grown = matches!(change, BlockChange::Grew(_));
            let own = self.change_events(block, change);
            let placed = if has_grown { std::mem::take(&mut self.unplaced) } else { Vec::new() };
            if block.kind == BlockKind::Text && !placed.is_empty() {
                self.logprobs += placed.iter().map(|token| 1 + token.top.len()).sum::<usize>();
                self.tokens.entry(block.id.clone()).or_default().extend(placed);
            }
            for (kind, mut data) in own {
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

    /// The response without what is long: its output, and the request's own fields.
    fn outline(&self) -> Value {
        let ReplyMetadata { id, model, created, prompt_tokens, completion_tokens, .. } =
            &self.metadata;
        let usage = json!({
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.metadata.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.metadata.reasoning_tokens},
            "total_tokens": prompt_tokens + completion_tokens,
        });
        let is_cut_off = self.blocks.finish_reason == Some(FinishReason::Length);
        json!({
            "id": format!("resp_{id}"),
            "object": "response",
            "created_at": created,
            "model": model,
            "system_fingerprint": self.metadata.system_fingerprint,
            "status": self.status(),
            "error": null,
            "incomplete_details": is_cut_off.then(|| json!({"reason": "max_output_tokens"})),
            "output": [],
            "usage": self.blocks.finish_reason.as_ref().map(|_| usage),
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": true,
        })
    }

    fn response(&self) -> Value {
        let mut response = self.outline();
        response["output"] = self.blocks.all.iter().map(|block| self.item(block, false)).collect();
        for (name, value) in self.echo.fields.as_object().into_iter().flatten() {
            response[name] = value.clone();
        }
        response
    }

    fn status(&self) -> &'static str {
        match self.blocks.finish_reason {
            None => "in_progress",
            Some(FinishReason::Length) => "incomplete",
            Some(_) => "completed",
        }
    }
}

impl ReplyEncoder for ResponseEncoder {
    fn metadata(&mut self) -> &mut ReplyMetadata {
        &mut self.metadata
    }

    fn start(&mut self, _: Option<&Delta>) -> Vec<Event> {
        ["created", "in_progress"]
            .map(|kind| self.event(kind, json!({"response": self.response()})))
            .into()
    }

    /// Codex counts no comment as a sign of life, and ignores this.
    fn keep_alive(&mut self) -> Event {
        self.event("in_progress", json!({"response": self.outline()}))
    }

    fn push(&mut self, delta: Delta) -> Vec<Event> {
        let is_listed = delta.token.logprob.is_some() && !delta.is_reasoning;
        self.unplaced.extend(is_listed.then(|| delta.token.clone()));
        let changes = self.blocks.push(delta);
        self.events(changes)
    }

    fn finish(&mut self) -> Vec<Event> {
        let closed = self.blocks.close();
        let mut events = self.events(closed);
        events.push(self.event(self.status(), json!({"response": self.response()})));
        events
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        let mut response = self.response();
        response["status"] = "failed".into();
        response["error"] = json!({"code": error.kind().1, "message": error.to_string()});
        vec![self.event("failed", json!({"response": response}))]
    }

    fn whole(&self) -> Vec<u8> {
        to_json(&self.response())
    }

    fn held_bytes(&self) -> usize {
        self.echo.bytes
            + self.metadata.completion_tokens * TOKEN_BYTES
            + self.logprobs * LOGPROB_BYTES
    }
}
