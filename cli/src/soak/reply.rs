//! One streamed reply, put together and timed.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde::Serialize;
use serde_json::Value;

use crate::remote::{Error, Remote};

/// What the tool call and turn formats of DeepSeek, GLM, Qwen and Llama have, and plain text has
/// not.
const MARKUP: [&str; 10] = [
    "DSML",
    "<｜",
    "<|",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<arg_key>",
    "<arg_value>",
    "<function=",
];

/// What must be the same when a request is sent again.
#[derive(Clone, Default, PartialEq, Serialize)]
pub struct Output {
    pub reasoning: String,
    pub content: String,
    pub calls: BTreeMap<u64, Call>,
    pub finish_reason: Option<String>,
    pub logprobs: Vec<f64>,
}

#[derive(Clone, Default, PartialEq, Serialize)]
pub struct Call {
    pub name: String,
    pub arguments: String,
}

#[derive(Default)]
pub struct Reply {
    pub id: String,
    pub output: Output,
    pub usage: Value,
    /// The wait before each event that carried text. The first is the TTFT.
    pub waits: Vec<Duration>,
}

impl Reply {
    pub fn ask(remote: &Remote, request: &Value) -> Result<Self, Error> {
        let mut reply = Self::default();
        let mut last = Instant::now();
        remote.chat(request, |event| {
            if reply.add(event) {
                reply.waits.push(std::mem::replace(&mut last, Instant::now()).elapsed());
            }
            Ok(())
        })?;
        if reply.output.finish_reason.is_some() { Ok(reply) } else { Err(Error::CutOff) }
    }

    /// Adds one event, and says whether it carried any text.
    fn add(&mut self, event: &Value) -> bool {
        let output = &mut self.output;
        let choice = &event["choices"][0];
        let mut grew = false;
        let mut append = |to: &mut String, text: &Value| {
            let text = text.as_str().unwrap_or_default();
            grew |= !text.is_empty();
            to.push_str(text);
        };
        let delta = &choice["delta"];
        append(&mut output.content, &delta["content"]);
        append(
            &mut output.reasoning,
            delta
                .get("reasoning_content")
                .filter(|own| !own.is_null())
                .unwrap_or(&delta["reasoning"]),
        );
        for part in delta["tool_calls"].as_array().into_iter().flatten() {
            let call = output.calls.entry(part["index"].as_u64().unwrap_or(0)).or_default();
            append(&mut call.name, &part["function"]["name"]);
            append(&mut call.arguments, &part["function"]["arguments"]);
        }
        let tokens = choice["logprobs"]["content"].as_array().into_iter().flatten();
        output.logprobs.extend(tokens.filter_map(|token| token["logprob"].as_f64()));
        output.finish_reason =
            choice["finish_reason"].as_str().map(String::from).or(output.finish_reason.take());
        if event["usage"].is_object() {
            self.usage = event["usage"].clone();
        }
        self.id = event["id"].as_str().unwrap_or(&self.id).into();
        grew
    }

    pub fn leaked_markup(&self) -> Option<&'static str> {
        MARKUP.into_iter().find(|markup| self.output.content.contains(markup))
    }
}
