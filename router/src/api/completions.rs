//! `POST /v1/completions`.

use axum::response::Response;
use baton_proto::Grammar;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    body::{Admitted, fields},
    choices::{ChoiceOutput, ChoicesEncoder, Dialect, OutputOptions, respond},
    envelope::ChoiceBody,
    options::{ApiInputs, MOST_CHOICES, MOST_LOGPROBS, RequestOptions, at_most, token_ids, within},
};
use crate::{
    Router, chat::AnswerFormat, cluster::Limits, error::ApiError, parse::ParserConfig,
    reply::ValidRequest,
};

/// OpenAI's default for this route.
const DEFAULT_MAX_TOKENS: usize = 16;

const DIALECT: Dialect = Dialect {
    id_prefix: "cmpl",
    whole_object: "text_completion",
    event_object: "text_completion",
    body: |_, output| ChoiceBody::Text(&output.text),
    logprobs,
    shares_prompt: false,
};

#[derive(Deserialize)]
struct Request {
    logprobs: Option<i64>,
    add_special_tokens: Option<bool>,
    best_of: Option<i64>,
    n: Option<i64>,
}

pub async fn complete(mut request: Admitted) -> Result<Response, ApiError> {
    let prepared = request.prepare(prepare).await?;
    respond(request, prepared, &DIALECT).await
}

fn prepare(router: &Router, body: &Value) -> Result<(ValidRequest, OutputOptions), ApiError> {
    let options = RequestOptions::read_openai(body)?;
    let limits = router.cluster.limits()?;
    let Request { logprobs, add_special_tokens, best_of, n } = fields(body)?;
    if best_of.is_some_and(|best_of| best_of > n.unwrap_or(1)) {
        return Err(ApiError::field("best_of", "is supported only if it equals `n`"));
    }
    let logprobs =
        logprobs.map(|count| within("logprobs", count, 0..=MOST_LOGPROBS)).transpose()?;
    let prompts = match &body["prompt"] {
        Value::Array(batch) if batch.first().is_some_and(|first| !first.is_number()) => batch,
        one => std::slice::from_ref(one),
    };
    at_most("prompt", prompts.len(), MOST_CHOICES)?;
    let encode = |prompt| encode(router, limits, prompt, add_special_tokens != Some(false));
    let format = super::conversation::response_format(body)?;
    let grammar = format.as_ref().map(AnswerFormat::grammar).transpose()?;
    if let Some((_, field)) = grammar {
        router.model.require_tokenizer(field)?;
    }
    let inputs = ApiInputs {
        grammar: grammar.map(|(lark, field)| (Grammar { lark, starts_after: None }, field)),
        parser: ParserConfig::default(),
        most_calls: 0,
        prompts: prompts.iter().map(encode).collect::<Result<_, _>>()?,
        prompt_field: "prompt",
        default_max_tokens: DEFAULT_MAX_TOKENS,
        logprobs: logprobs.map(|count| count as u32),
        starts_text: false,
    };
    Ok((options.validate(router, limits, inputs)?, options.output_options()))
}

fn encode(
    router: &Router,
    limits: Limits,
    prompt: &Value,
    add_special_tokens: bool,
) -> Result<Vec<u32>, ApiError> {
    if let Some(text) = prompt.as_str() {
        let encode = |text: &str| router.model.vocabulary.encode(text, add_special_tokens);
        return limits.encode(router, "prompt", text, encode);
    }
    let rule = "must be a string, a list of token ids, or a list of either";
    let ids = Vec::<i64>::deserialize(prompt).map_err(|_| ApiError::field("prompt", rule))?;
    token_ids("prompt", &ids, limits.vocabulary)
}

fn logprobs(encoder: &ChoicesEncoder, ChoiceOutput { tokens, offset, .. }: &ChoiceOutput) -> Value {
    let names: Vec<_> = tokens.iter().map(|token| encoder.token_name(token.token)).collect();
    let offsets = names
        .iter()
        .scan(*offset, |next, name| Some(std::mem::replace(next, *next + name.chars().count())));
    let tops = tokens.iter().map(|token| {
        let top = token.top.iter().map(|top| (top.token, top.logprob));
        let mut named = serde_json::Map::new();
        // Tokens that are not whole characters can share a name; the likeliest keeps it.
        for (id, logprob) in top.chain([(token.token, token.logprob())]) {
            named.entry(encoder.token_name(id)).or_insert(logprob.into());
        }
        Value::Object(named)
    });
    json!({
        "text_offset": offsets.collect::<Value>(),
        "tokens": names,
        "token_logprobs": tokens.iter().map(|token| token.logprob()).collect::<Value>(),
        "top_logprobs": tops.collect::<Value>(),
    })
}
