//! Renders and tokenizes a conversation from any API, and validates the request that it makes.

use std::sync::Arc;

use baton_parse::{ParserConfig, Signature, THINK_CLOSE, THINK_OPEN};
use baton_service::Effort;

use super::{
    body::Preparation,
    options::{ApiInputs, RequestOptions},
};
use crate::{
    chat::{Conversation, Thinking, Tool, ToolChoice},
    error::ApiError,
    reply::{ThinkingBudget, ValidRequest},
    text::EncodeError,
};

/// How a text's markers are read.
#[derive(Clone, Copy)]
pub enum TextKind {
    /// What a chat format made, in which the client's text is escaped.
    Rendered,
    Plain {
        add_special_tokens: bool,
    },
}

impl Preparation<'_> {
    /// Gives up once the text has shown to have more than `most` tokens, or the deadline has
    /// passed.
    pub fn encode(
        &self,
        field: &'static str,
        text: &str,
        kind: TextKind,
        most: usize,
    ) -> Result<Vec<u32>, ApiError> {
        let model = &self.router.model;
        model.require_tokenizer(field)?;
        let goes_on = |tokens| tokens <= most && self.deadline.check().is_ok();
        let encoded = match kind {
            TextKind::Rendered => model.vocabulary.encode_prompt(text, &self.cache_salt, &goes_on),
            TextKind::Plain { add_special_tokens } => {
                model.vocabulary.encode(text, add_special_tokens, &goes_on)
            }
        };
        self.deadline.check()?;
        let limit = self.router.cluster.limits()?.context;
        encoded.map_err(|error| match error {
            EncodeError::Stopped { tokens, bytes } => {
                let estimate = tokens.saturating_mul(text.len()) / bytes.max(1);
                ApiError::TooLong { field, tokens, estimate: Some(estimate), limit }
            }
            EncodeError::Tokenizer(error) => {
                ApiError::field(field, format!("cannot be tokenized: {error}"))
            }
        })
    }

    /// Exactly what the model would be given for a conversation, as text and as tokens.
    pub fn render(&self, chat: &Conversation, most: usize) -> Result<(String, Vec<u32>), ApiError> {
        let model = &self.router.model;
        let text = model.format.prompt(chat, &model.vocabulary, &self.deadline)?;
        let tokens = self.encode(chat.messages_field, &text, TextKind::Rendered, most)?;
        Ok((text, tokens))
    }

    pub fn validate(
        &self,
        chat: &Conversation,
        options: &RequestOptions,
        logprobs: Option<u32>,
    ) -> Result<ValidRequest, ApiError> {
        let limits = self.router.cluster.limits()?;
        let format = &self.router.model.format;
        let (text, prompt) = self.render(chat, limits.context)?;
        limits.check_prompt(chat.messages_field, prompt.len())?;

        let starts_in_reasoning = text.trim_end().ends_with(THINK_OPEN);
        let mut constraint = chat.constraint(format.calls())?;
        if let Some(constraint) = constraint.as_mut().filter(|_| starts_in_reasoning) {
            constraint.grammar.starts_after = Some(THINK_CLOSE.into());
        }
        let signatures = chat
            .tools
            .iter()
            .map(|tool| (tool.name.clone(), Arc::new(Signature::of(tool.parameters()))));
        let names = |which: fn(&&Tool) -> bool| {
            chat.tools.iter().filter(which).map(|tool| tool.name.clone()).collect()
        };
        let inputs = ApiInputs {
            prompts: vec![prompt],
            prompt_field: chat.messages_field,
            constraint,
            most_calls: match chat.tool_choice {
                ToolChoice::None => 0,
                _ if chat.one_call => 1,
                _ => usize::MAX,
            },
            parser: ParserConfig {
                format: format.calls(),
                tools: Arc::new(signatures.collect()),
                thinks: format.thinks(),
                starts_in_reasoning,
            },
            default_max_tokens: limits.context,
            logprobs,
            starts_text: true,
        };
        Ok(ValidRequest {
            custom_tools: names(|tool| tool.is_custom),
            tools_in_namespaces: names(|tool| tool.is_in_namespace),
            reasoning_effort: Some(match chat.thinking {
                Thinking { numeric_effort: Some(number), .. } => number.to_string(),
                Thinking { effort, .. } => effort.map_or("off", Effort::name).into(),
            }),
            thinking_budget: chat
                .thinking
                .budget
                .map(|tokens| self.thinking_budget(tokens))
                .transpose()?,
            ..options.validate(self.router, limits, inputs)?
        })
    }

    fn thinking_budget(&self, tokens: usize) -> Result<ThinkingBudget, ApiError> {
        let kind = TextKind::Plain { add_special_tokens: false };
        Ok(ThinkingBudget {
            tokens,
            closing: self.encode("thinking", THINK_CLOSE, kind, usize::MAX)?,
        })
    }
}
