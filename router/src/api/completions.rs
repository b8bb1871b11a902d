//! `POST /v1/completions`.

use axum::response::Response;
use baton_parse::ParserConfig;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{
    body::{Admitted, LARGEST_BODY, Preparation},
    checks::{at_most, check_prompt_tokens, is_set, token_ids, within},
    choices::{ChoiceOutput, ChoicesEncoder, Dialect, OutputOptions, respond},
    envelope::{ChoiceBody, Logprobs},
    json::{ValueCount, fields, raw_list},
    options::{ApiInputs, MOST_CHOICES, MOST_LOGPROBS, RequestOptions},
    prompt::TextKind,
    prompt_scores::PromptReport,
    tokens::spell,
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

fn prepare(request: &Preparation) -> Result<(ValidRequest, OutputOptions, PromptReport), ApiError> {
    let router = request.router;
    let body = &request.body.json;
    let echoes = is_set(&body["echo"]);
    if echoes && body["echo"] != true {
        return Err(ApiError::field("echo", "must be true or false"));
    }
    let mut report = PromptReport::read(body)?;
    let options = RequestOptions::read_openai(body, echoes || report.prompt_logprobs.is_some())?;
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
    let (prompts, texts): (Vec<_>, Vec<_>) =
        prompts(request, PROMPT, limits, kind)?.into_iter().unzip();
    report.echo = echoes.then(|| echo(request, &prompts, texts)).transpose()?;
    let inputs = ApiInputs {
        constraint,
        parser: ParserConfig::default(),
        most_calls: 0,
        prompts,
        prompt_field: PROMPT,
        default_max_tokens: DEFAULT_MAX_TOKENS,
        logprobs: logprobs.map(|count| count as u32),
        starts_text: false,
    };
    Ok((options.validate(router, limits, inputs)?, options.output_options(), report))
}

/// Each prompt's text: as it was given, or else as its tokens spell it.
fn echo(
    request: &Preparation,
    prompts: &[Vec<u32>],
    texts: Vec<Option<String>>,
) -> Result<Vec<String>, ApiError> {
    let most_bytes = LARGEST_BODY / prompts.len().max(1);
    let spelt = |tokens| spell(&request.router.model.vocabulary, PROMPT, tokens, most_bytes);
    prompts.iter().zip(texts).map(|(tokens, text)| text.map_or_else(|| spelt(tokens), Ok)).collect()
}

/// A prompt's tokens, and its text if it was given as one.
type GivenPrompt = (Vec<u32>, Option<String>);

pub fn prompts(
    request: &Preparation,
    field: &'static str,
    limits: Limits,
    kind: TextKind,
) -> Result<Vec<GivenPrompt>, ApiError> {
    let wrong =
        || ApiError::field(field, "must be a string, a list of token ids, or a list of either");
    let encode = |text: String| {
        request.encode(field, &text, kind, limits.context).map(|tokens| (tokens, Some(text)))
    };
    let Some(list) = request.body.lists.get(field) else {
        return Ok(vec![encode(request.body.json[field].as_str().ok_or_else(wrong)?.into())?]);
    };
    let length = |list: &RawValue| ValueCount::of(list.get().as_bytes()).outermost;
    let batch = if list.get()[1..].trim_start().starts_with(['"', '[']) {
        at_most(field, length(list), MOST_CHOICES)?;
        serde_json::from_str(list.get()).map_err(|_| wrong())?
    } else {
        vec![&**list]
    };
    let mut prompts = Vec::new();
    let mut tokens = 0;
    for entry in batch {
        let prompt = if entry.get().starts_with('[') {
            limits.check_prompt(field, length(entry))?;
            let ids: Vec<i64> = serde_json::from_str(entry.get()).map_err(|_| wrong())?;
            (token_ids(field, &ids, limits.vocabulary)?, None)
        } else {
            encode(String::deserialize(entry).map_err(|_| wrong())?)?
        };
        limits.check_prompt(field, prompt.0.len())?;
        tokens += prompt.0.len();
        check_prompt_tokens(field, tokens)?;
        prompts.push(prompt);
    }
    Ok(prompts)
}

fn logprobs(encoder: &ChoicesEncoder, output: &ChoiceOutput) -> Logprobs {
    let tokens = || encoder.listed(output);
    let names: Vec<_> = tokens().map(|token| encoder.token_name(token.token)).collect();
    let offsets = names.iter().scan(output.offset, |next, name| {
        Some(std::mem::replace(next, *next + name.chars().count()))
    });
    let alternatives = encoder.valid.sampling.logprobs.unwrap_or(0) as usize;
    let tops = tokens().map(|token| {
        let top = token.top.iter().take(alternatives).map(|top| (top.token, top.logprob));
        let mut named = serde_json::Map::new();
        // Tokens that are not whole characters can share a name; the likeliest keeps it.
        for (id, logprob) in top.chain([(token.token, token.logprob?)]) {
            named.entry(encoder.token_name(id)).or_insert(logprob.into());
        }
        Some(named)
    });
    Logprobs::Completion {
        text_offset: offsets.collect(),
        token_logprobs: raw_list(tokens().map(|token| token.logprob.into())),
        top_logprobs: raw_list(tops.map(Value::from)),
        tokens: names,
    }
}
