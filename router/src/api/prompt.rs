//! Renders and tokenizes a conversation from any API, and validates the request that it makes.

use baton_proto::Grammar;

use super::options::{ApiInputs, RequestOptions};
use crate::{
    Router,
    chat::{Conversation, ToolChoice},
    error::ApiError,
    parse::{ParserConfig, THINK_CLOSE, THINK_OPEN},
    reply::ValidRequest,
};

pub fn validate(
    router: &Router,
    chat: Conversation,
    options: &RequestOptions,
    cache_salt: &str,
    logprobs: Option<u32>,
) -> Result<ValidRequest, ApiError> {
    let limits = router.cluster.limits()?;
    let format = &router.model.format;
    let vocabulary = &router.model.vocabulary;
    let text = format.prompt(&chat, vocabulary)?;
    let encode = |text: &str| vocabulary.encode_prompt(text, cache_salt);
    let prompt = limits.encode(router, chat.messages_field, &text, encode)?;

    let starts_in_reasoning = text.trim_end().ends_with(THINK_OPEN);
    let starts_after = starts_in_reasoning.then(|| THINK_CLOSE.into());
    let grammar = chat.grammar(format.syntax())?;
    let inputs = ApiInputs {
        prompts: vec![prompt],
        prompt_field: chat.messages_field,
        grammar: grammar.map(|(lark, field)| (Grammar { lark, starts_after }, field)),
        most_calls: match chat.tool_choice {
            ToolChoice::None => 0,
            _ if chat.one_call => 1,
            _ => usize::MAX,
        },
        parser: ParserConfig {
            syntax: format.syntax(),
            tools: chat.tools.into(),
            thinks: format.thinks(),
            starts_in_reasoning,
        },
        default_max_tokens: limits.context,
        logprobs,
        starts_text: true,
    };
    options.validate(router, limits, inputs)
}
