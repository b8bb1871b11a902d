//! `POST /v1/completions`.

use axum::response::Response;
use baton_parse::ParserConfig;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{
    body::{Admitted, Preparation},
    choices::{ChoiceOutput, ChoicesEncoder, Dialect, OutputOptions, respond},
    envelope::{ChoiceBody, Logprobs},
    json::{ValueCount, fields, raw_list},
    options::{
        ApiInputs, MOST_CHOICES, MOST_LOGPROBS, RequestOptions, at_most, check_prompt_tokens,
        token_ids, within,
    },
    prompt::TextKind,
};
use crate::{chat::AnswerFormat, cluster::Limits, error::ApiError, reply::ValidRequest};

const PROMPT: &str = "prompt";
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

fn prepare(request: &Preparation) -> Result<(ValidRequest, OutputOptions), ApiError> {
    let router = request.router;
    let body = &request.body.json;
    let options = RequestOptions::read_openai(body)?;
    let limits = router.cluster.limits()?;
    let Request { logprobs, add_special_tokens, best_of, n } = fields(body)?;
    if best_of.is_some_and(|best_of| best_of > n.unwrap_or(1)) {
        return Err(ApiError::field("best_of", "is supported only if it equals `n`"));
    }
    let logprobs =
        logprobs.map(|count| within("logprobs", count, 0..=MOST_LOGPROBS)).transpose()?;
    let constraint = super::conversation::response_format(body)?;
    let constraint = constraint.as_ref().map(AnswerFormat::constraint).transpose()?;
    if let Some(constraint) = &constraint {
        router.model.require_tokenizer(constraint.field)?;
    }
    let kind = TextKind::Plain { add_special_tokens: add_special_tokens != Some(false) };
    let inputs = ApiInputs {
        constraint,
        parser: ParserConfig::default(),
        most_calls: 0,
        prompts: prompts(request, limits, kind)?,
        prompt_field: PROMPT,
        default_max_tokens: DEFAULT_MAX_TOKENS,
        logprobs: logprobs.map(|count| count as u32),
        starts_text: false,
    };
    Ok((options.validate(router, limits, inputs)?, options.output_options()))
}

fn prompts(
    request: &Preparation,
    limits: Limits,
    kind: TextKind,
) -> Result<Vec<Vec<u32>>, ApiError> {
    let wrong =
        || ApiError::field(PROMPT, "must be a string, a list of token ids, or a list of either");
    let encode = |text: &str| request.encode(PROMPT, text, kind, limits.context);
    let Some(list) = request.body.lists.get(PROMPT) else {
        return Ok(vec![encode(request.body.json[PROMPT].as_str().ok_or_else(wrong)?)?]);
    };
    let length = |list: &RawValue| ValueCount::of(list.get().as_bytes()).outermost;
    let batch = if list.get()[1..].trim_start().starts_with(['"', '[']) {
        at_most(PROMPT, length(list), MOST_CHOICES)?;
        serde_json::from_str(list.get()).map_err(|_| wrong())?
    } else {
        vec![&**list]
    };
    let mut prompts = Vec::new();
    let mut tokens = 0;
    for entry in batch {
        let prompt = if entry.get().starts_with('[') {
            limits.check_prompt(PROMPT, length(entry))?;
            let ids: Vec<i64> = serde_json::from_str(entry.get()).map_err(|_| wrong())?;
            token_ids(PROMPT, &ids, limits.vocabulary)?
        } else {
            encode(&String::deserialize(entry).map_err(|_| wrong())?)?
        };
        limits.check_prompt(PROMPT, prompt.len())?;
        tokens += prompt.len();
        check_prompt_tokens(PROMPT, tokens)?;
        prompts.push(prompt);
    }
    Ok(prompts)
}

fn logprobs(
    encoder: &ChoicesEncoder,
    ChoiceOutput { tokens, offset, .. }: &ChoiceOutput,
) -> Logprobs {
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
    Logprobs::Completion {
        text_offset: offsets.collect(),
        token_logprobs: raw_list(tokens.iter().map(|token| token.logprob().into())),
        top_logprobs: raw_list(tops),
        tokens: names,
    }
}
