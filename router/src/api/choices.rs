//! Replies that are lists of choices: chat completions and plain completions.

use std::{collections::HashSet, sync::Arc};

use axum::response::{Response, sse::Event};
use baton_parse::ParseEvent;
use baton_proto::GenerateReply;
use serde_json::{Value, json, value::RawValue};

use super::{
    body::Admitted,
    conversation::custom_input,
    envelope::{Choice, ChoiceBody, Envelope, Logprobs},
    error_body,
    prompt_scores::PromptReport,
    respond::{ReplyEncoder, ReplyMetadata, to_json},
};
use crate::{
    Router,
    error::ApiError,
    reply::{Delta, FinishReason, ValidRequest},
};

/// About what a whole reply takes for each token, and for each of its logprobs.
pub const TOKEN_BYTES: usize = 100;
pub const LOGPROB_BYTES: usize = 150;

/// Whether the reply is streamed, and which extras it has.
#[derive(Clone, Copy)]
pub struct OutputOptions {
    pub stream: bool,
    pub streamed_usage: bool,
    pub token_ids: bool,
    pub tokens_as_ids: bool,
    /// The request had `max_tokens: 0`, so the one token that a worker must compute is not shown.
    pub wants_no_token: bool,
}

/// The output of one choice: all of it, or what one streamed event carries.
#[derive(Default)]
pub struct ChoiceOutput {
    choice: usize,
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<ToolCallDelta>,
    pub tokens: Vec<GenerateReply>,
    finish_reason: Option<FinishReason>,
    /// Whether nothing of the choice has been sent before.
    pub is_first: bool,
    /// `text_offset` of the first token: the characters in the names of the choice's earlier
    /// tokens.
    pub offset: usize,
    calls_begun: usize,
    /// A call to a custom tool, whose input is known only once its arguments are whole.
    custom_call: Option<ToolCallDelta>,
}

pub struct ToolCallDelta {
    pub index: usize,
    /// The call's id and its tool's name, if the call begins in this output.
    pub opening: Option<(String, String)>,
    /// JSON, or the free text of a custom tool.
    pub arguments: String,
    pub is_custom: bool,
}

/// What differs between chat completions and plain completions.
pub struct Dialect {
    pub id_prefix: &'static str,
    pub whole_object: &'static str,
    pub event_object: &'static str,
    pub body: for<'a> fn(&ChoicesEncoder, &'a ChoiceOutput) -> ChoiceBody<'a>,
    pub logprobs: fn(&ChoicesEncoder, &ChoiceOutput) -> Logprobs,
    /// Whether the prompt's ids and logprobs go beside the choices, or else in each.
    pub shares_prompt: bool,
}

pub struct ChoicesEncoder {
    router: Arc<Router>,
    dialect: &'static Dialect,
    pub valid: Arc<ValidRequest>,
    pub options: OutputOptions,
    prompts: PromptReport,
    prompts_bytes: usize,
    id: String,
    metadata: ReplyMetadata,
    outputs: Vec<ChoiceOutput>,
}

pub async fn respond(
    mut request: Admitted,
    (valid, options, mut prompts): (ValidRequest, OutputOptions, PromptReport),
    dialect: &'static Dialect,
) -> Result<Response, ApiError> {
    let prompts_bytes = prompts.held_bytes(&valid);
    request.held.charge(valid.held_bytes(), prompts_bytes)?;
    if !request.is_dry_run {
        prompts.score(&request, &valid).await?;
    }
    let metadata = ReplyMetadata::new(&request, &valid);
    let valid = Arc::new(valid);
    let begin = |choice: usize| {
        let echo = prompts.echo.as_ref().map(|all| all[choice / valid.choices_per_prompt].clone());
        ChoiceOutput {
            choice,
            text: echo.unwrap_or_default(),
            is_first: true,
            ..Default::default()
        }
    };
    let encoder = ChoicesEncoder {
        router: request.router.clone(),
        dialect,
        valid: valid.clone(),
        options,
        outputs: (0..valid.choices()).map(begin).collect(),
        prompts,
        prompts_bytes,
        id: format!("{}-{}", dialect.id_prefix, metadata.id),
        metadata,
    };
    super::respond::respond(request, valid, options.stream, encoder).await
}

impl ChoiceOutput {
    fn add(&mut self, event: ParseEvent, custom_tools: &HashSet<String>, request_id: &str) {
        match event {
            ParseEvent::Reasoning(text) => self.reasoning += &text,
            ParseEvent::Content(text) => self.text += &text,
            ParseEvent::Call(name) => {
                let index = self.calls_begun;
                let is_custom = custom_tools.contains(&name);
                let opening =
                    Some((format!("call_{}", baton_records::id::of_part(request_id)), name));
                let call = ToolCallDelta { index, opening, arguments: String::new(), is_custom };
                if is_custom {
                    self.custom_call = Some(call);
                } else {
                    self.calls.push(call);
                }
                self.calls_begun += 1;
            }
            ParseEvent::Arguments(arguments) => {
                match self.custom_call.as_mut().or(self.calls.last_mut()) {
                    Some(call) => call.arguments += &arguments,
                    None => {
                        let index = self.calls_begun.saturating_sub(1);
                        self.calls.push(ToolCallDelta {
                            index,
                            opening: None,
                            arguments,
                            is_custom: false,
                        });
                    }
                }
            }
            ParseEvent::CallEnd => self.end_custom_call(),
            ParseEvent::Recovery(_) | ParseEvent::Leak => {}
        }
    }

    fn end_custom_call(&mut self) {
        let with_input = |call: ToolCallDelta| ToolCallDelta {
            arguments: custom_input(&call.arguments),
            ..call
        };
        self.calls.extend(self.custom_call.take().map(with_input));
    }

    fn has_anything_to_send(&self) -> bool {
        let is_empty = self.text.is_empty() && self.reasoning.is_empty() && self.calls.is_empty();
        !is_empty || self.is_first || self.finish_reason.is_some()
    }
}

impl ReplyEncoder for ChoicesEncoder {
    fn metadata(&mut self) -> &mut ReplyMetadata {
        &mut self.metadata
    }

    fn start(&mut self, _: Option<&Delta>) -> Vec<Event> {
        Vec::new()
    }

    fn keep_alive(&mut self) -> Event {
        Event::default().comment("")
    }

    fn push(&mut self, delta: Delta) -> Vec<Event> {
        let output = &mut self.outputs[delta.choice];
        if self.options.wants_no_token {
            self.metadata.completion_tokens = 0;
            output.finish_reason = Some(FinishReason::Length);
        } else {
            for event in delta.events {
                output.add(event, &self.valid.custom_tools, &self.metadata.id);
            }
            if delta.finish_reason.is_some() {
                output.end_custom_call();
            }
            output.tokens.push(delta.token);
            output.finish_reason = delta.finish_reason;
        }

        let wants_tokens = self.options.token_ids || self.valid.sampling.logprobs.is_some();
        if !self.options.stream || !(wants_tokens || output.has_anything_to_send()) {
            return Vec::new();
        }
        let is_long = output.is_first && self.prompts.has_scores();
        let mut event = || self.next_event(delta.choice);
        vec![if is_long { tokio::task::block_in_place(event) } else { event() }]
    }

    fn finish(&mut self) -> Vec<Event> {
        last_events(self.options.streamed_usage.then(|| json!(self.with_usage(&[]))))
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        last_events(Some(error_body(error)))
    }

    fn whole(&self) -> Vec<u8> {
        to_json(&self.with_usage(&self.outputs))
    }

    fn held_bytes(&self) -> usize {
        let listed = self.valid.sampling.logprobs.map_or(0, |top| top as usize + 1);
        let each = TOKEN_BYTES + listed * LOGPROB_BYTES;
        let tokens = if self.options.stream { 0 } else { self.metadata.completion_tokens };
        self.prompts_bytes + tokens * each
    }
}

pub fn last_events(data: Option<Value>) -> Vec<Event> {
    let all = data.iter().map(Value::to_string).chain(["[DONE]".into()]);
    all.map(|data| Event::default().data(data)).collect()
}

impl ChoicesEncoder {
    /// A token's name in logprobs.
    pub fn token_name(&self, id: u32) -> String {
        match self.options.tokens_as_ids {
            true => format!("token_id:{id}"),
            false => String::from_utf8_lossy(self.token_bytes(id)).into(),
        }
    }

    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.router.model.vocabulary.tokens.bytes(id)
    }

    /// The tokens of an output's `logprobs`.
    pub fn listed<'a>(
        &'a self,
        output: &'a ChoiceOutput,
    ) -> impl Iterator<Item = &'a GenerateReply> {
        let prompt = self.prompts.echoed(output.choice / self.valid.choices_per_prompt);
        (if output.is_first { prompt } else { &[] }).iter().chain(&output.tokens)
    }

    fn prompt_logprobs(&self, prompt: usize) -> Option<Box<RawValue>> {
        self.prompts.list(prompt, |id| self.token_name(id))
    }

    /// Takes what a choice has gathered since its last event.
    fn next_event(&mut self, choice: usize) -> Event {
        let output = &self.outputs[choice];
        let named = self.listed(output).filter(|_| self.valid.sampling.logprobs.is_some());
        let characters: usize = named.map(|own| self.token_name(own.token).chars().count()).sum();
        let data = serde_json::to_string(&self.envelope(std::slice::from_ref(output)));
        let output = &mut self.outputs[choice];
        *output = ChoiceOutput {
            choice,
            offset: output.offset + characters,
            calls_begun: output.calls_begun,
            custom_call: output.custom_call.take(),
            ..ChoiceOutput::default()
        };
        Event::default().data(data.unwrap_or_default())
    }

    fn envelope<'a>(&'a self, outputs: &'a [ChoiceOutput]) -> Envelope<'a> {
        let Dialect { whole_object, event_object, shares_prompt, .. } = *self.dialect;
        let shows_prompt = shares_prompt && outputs.iter().any(|output| output.is_first);
        Envelope {
            id: &self.id,
            object: if self.options.stream { event_object } else { whole_object },
            created: self.metadata.created,
            model: &self.metadata.model,
            system_fingerprint: self.metadata.system_fingerprint.as_deref(),
            prompt_logprobs: shows_prompt.then(|| self.prompt_logprobs(0)).flatten(),
            choices: outputs.iter().map(|output| self.choice(output)).collect(),
            prompt_token_ids: self
                .valid
                .prompts
                .first()
                .filter(|_| shows_prompt && self.options.token_ids),
            usage: None,
        }
    }

    fn choice<'a>(&'a self, output: &'a ChoiceOutput) -> Choice<'a> {
        let ids = self.options.token_ids;
        let valid = &self.valid;
        let shows_prompt = output.is_first && !self.dialect.shares_prompt;
        let prompt = output.choice / valid.choices_per_prompt;
        Choice {
            body: (self.dialect.body)(self, output),
            logprobs: valid.sampling.logprobs.map(|_| (self.dialect.logprobs)(self, output)),
            index: output.choice,
            finish_reason: output.finish_reason.as_ref().map(FinishReason::name),
            token_ids: ids.then(|| output.tokens.iter().map(|token| token.token).collect()),
            prompt_logprobs: shows_prompt.then(|| self.prompt_logprobs(prompt)).flatten(),
            prompt_token_ids: (ids && shows_prompt).then(|| &valid.prompts[prompt]),
        }
    }

    fn with_usage<'a>(&'a self, outputs: &'a [ChoiceOutput]) -> Envelope<'a> {
        let ReplyMetadata {
            prompt_tokens, completion_tokens, reasoning_tokens, cached_tokens, ..
        } = self.metadata;
        let usage = json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        });
        Envelope { usage: Some(usage), ..self.envelope(outputs) }
    }
}
