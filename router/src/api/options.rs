//! How a request wants its reply sampled, ended and sent, and the limits on that.

use std::collections::BTreeMap;

use baton_parse::{ParserConfig, Stops};
use baton_proto::Sampling;
use serde::Deserialize;
use serde_json::Value;

use super::{
    checks::{at_most, check_prompt_tokens, is_set, token_id, token_ids, within},
    choices::OutputOptions,
    json::{fields, first_given},
};
use crate::{
    Router, chat::Constraint, cluster::Limits, error::ApiError, output::OutputRules,
    reply::ValidRequest,
};

pub const MOST_CHOICES: usize = 128;
pub const MOST_LOGPROBS: i64 = 20;
const MOST_STOPS: usize = 64;
const LONGEST_STOP_BYTES: usize = 1024;
const MOST_LISTED_TOKENS: usize = 4096;

/// Fields of other servers that would change the reply, and so must not be ignored.
const UNSUPPORTED: [&str; 12] = [
    "allowed_token_ids",
    "bad_words",
    "functions",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "min_tokens",
    "structured_outputs",
    "suffix",
    "truncate_prompt_tokens",
    "use_beam_search",
];

pub struct RequestOptions {
    max_tokens: Option<usize>,
    wants_no_token: bool,
    stop_strings: Vec<String>,
    common: CommonFields,
    openai: OpenAiFields,
}

/// The fields that every API spells alike.
#[derive(Deserialize)]
struct CommonFields {
    stream: Option<bool>,
    seed: Option<serde_json::Number>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    top_k: Option<i64>,
    min_p: Option<f64>,
}

/// The fields that only chat completions and plain completions have.
#[derive(Default, Deserialize)]
struct OpenAiFields {
    n: Option<i64>,
    presence_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    repetition_penalty: Option<f64>,
    logit_bias: Option<BTreeMap<String, f64>>,
    stop_token_ids: Option<Vec<i64>>,
    ignore_eos: Option<bool>,
    include_stop_str_in_output: Option<bool>,
    skip_special_tokens: Option<bool>,
    stream_options: Option<StreamOptions>,
    return_token_ids: Option<bool>,
    return_tokens_as_token_ids: Option<bool>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// The prompts and the rest that each route derives from fields of its own.
pub struct ApiInputs {
    pub prompts: Vec<Vec<u32>>,
    pub prompt_field: &'static str,
    pub default_max_tokens: usize,
    pub logprobs: Option<u32>,
    pub starts_text: bool,
    pub constraint: Option<Constraint>,
    pub parser: ParserConfig,
    pub most_calls: usize,
}

impl RequestOptions {
    /// The options of chat completions and plain completions. A reply that `shows_prompt` may have
    /// no token of its own.
    pub fn read_openai(body: &Value, shows_prompt: bool) -> Result<Self, ApiError> {
        if let Some(field) = UNSUPPORTED.into_iter().find(|field| is_set(&body[field])) {
            return Err(ApiError::field(field, "is not supported"));
        }
        let lengths = ["max_completion_tokens", "max_tokens"];
        let options = match first_given(body, &lengths) {
            Some((_, tokens)) if shows_prompt && *tokens == 0 => {
                Self::read(body, &[], &["stop"])?.with_one_token()
            }
            _ => Self::read(body, &lengths, &["stop"])?,
        };
        Ok(Self { openai: fields(body)?, ..options })
    }

    /// The options that every API has, given its names for the two that each spells its own way.
    pub fn read(
        body: &Value,
        max_tokens_fields: &[&'static str],
        stop_fields: &[&'static str],
    ) -> Result<Self, ApiError> {
        let stop_strings = first_given(body, stop_fields).map(stop_strings).transpose()?;
        Ok(Self {
            max_tokens: first_given(body, max_tokens_fields).map(max_tokens).transpose()?,
            wants_no_token: false,
            stop_strings: stop_strings.unwrap_or_default(),
            common: fields(body)?,
            openai: OpenAiFields::default(),
        })
    }

    /// For a request that wants no token, which a worker must still compute one for.
    pub fn with_one_token(self) -> Self {
        Self { max_tokens: Some(1), wants_no_token: true, ..self }
    }

    pub fn output_options(&self) -> OutputOptions {
        let usage = self.openai.stream_options.as_ref().and_then(|options| options.include_usage);
        OutputOptions {
            stream: self.common.stream == Some(true),
            streamed_usage: usage == Some(true),
            token_ids: self.openai.return_token_ids == Some(true),
            tokens_as_ids: self.openai.return_tokens_as_token_ids == Some(true),
            wants_no_token: self.wants_no_token,
        }
    }

    pub fn validate(
        &self,
        router: &Router,
        limits: Limits,
        inputs: ApiInputs,
    ) -> Result<ValidRequest, ApiError> {
        let ApiInputs {
            prompts,
            prompt_field,
            default_max_tokens,
            logprobs,
            starts_text,
            constraint,
            ..
        } = inputs;
        prompts.iter().try_for_each(|prompt| limits.check_prompt(prompt_field, prompt.len()))?;
        let most_choices = (MOST_CHOICES / prompts.len().max(1)) as i64;
        let listed = self.openai.stop_token_ids.as_deref().unwrap_or_default();
        at_most("stop_token_ids", listed.len(), MOST_LISTED_TOKENS)?;
        let mut stop_tokens = token_ids("stop_token_ids", listed, limits.vocabulary)?;
        // `ignore_eos` cannot apply under a grammar: once that is complete, only an end token is
        // allowed.
        if self.openai.ignore_eos != Some(true) || constraint.is_some() {
            stop_tokens.extend(&router.model.end_tokens);
        }
        let stops = Stops::new(
            self.stop_strings.clone(),
            self.openai.include_stop_str_in_output == Some(true),
        );
        let choices_per_prompt =
            within("n", self.openai.n.unwrap_or(1), 1..=most_choices)? as usize;
        check_prompt_tokens("n", choices_per_prompt * prompts.iter().map(Vec::len).sum::<usize>())?;
        Ok(ValidRequest {
            prompts,
            choices_per_prompt,
            custom_tools: Default::default(),
            tools_in_namespaces: Default::default(),
            reasoning_effort: None,
            thinking_budget: None,
            max_tokens: self.max_tokens.unwrap_or(default_max_tokens),
            context: limits.context,
            sampling: Sampling { logprobs, ..self.sampling(router, limits)? },
            stop_tokens,
            constraint,
            rules: OutputRules { parser: inputs.parser, stops, most_calls: inputs.most_calls },
            skips_special_tokens: self.openai.skip_special_tokens != Some(false),
            starts_text,
        })
    }

    fn sampling(&self, router: &Router, limits: Limits) -> Result<Sampling, ApiError> {
        let Self { common, openai, .. } = self;
        let model = &router.model.defaults;
        let number = |field, given: Option<f64>, default, range| {
            within(field, given.unwrap_or(default), range).map(|value| value as f32)
        };
        let temperature = common.temperature.or(model.temperature);
        let repetition_penalty = openai.repetition_penalty.or(model.repetition_penalty);
        let top_k = common.top_k.or(model.top_k).unwrap_or(0);
        Ok(Sampling {
            seed: self.seed()?,
            temperature: number("temperature", temperature, 1., 0.0..=2.)?,
            top_k: within("top_k", top_k, -1..=u32::MAX.into())?.max(0) as u32,
            top_p: number("top_p", common.top_p.or(model.top_p), 1., 0.0..=1.)?,
            min_p: number("min_p", common.min_p.or(model.min_p), 0., 0.0..=1.)?,
            presence_penalty: number("presence_penalty", openai.presence_penalty, 0., -2.0..=2.)?,
            frequency_penalty: number(
                "frequency_penalty",
                openai.frequency_penalty,
                0.,
                -2.0..=2.,
            )?,
            repetition_penalty: number("repetition_penalty", repetition_penalty, 1., 0.01..=100.)?,
            logit_bias: self.logit_bias(limits.vocabulary)?,
            logprobs: None,
        })
    }

    /// The router draws a missing seed, so that any worker can continue the reply. It has 53 bits,
    /// since JavaScript would round a longer one.
    fn seed(&self) -> Result<u64, ApiError> {
        let Some(seed) = &self.common.seed else { return Ok(rand::random::<u64>() >> 11) };
        let seed = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
        seed.ok_or_else(|| ApiError::field("seed", "must be an integer of at most 64 bits"))
    }

    fn logit_bias(&self, vocabulary: u32) -> Result<BTreeMap<u32, f32>, ApiError> {
        const FIELD: &str = "logit_bias";
        let Some(biases) = &self.openai.logit_bias else { return Ok(BTreeMap::new()) };
        at_most(FIELD, biases.len(), MOST_LISTED_TOKENS)?;
        let entry = |(key, &bias): (&String, &f64)| {
            let id =
                key.parse().map_err(|_| ApiError::field(FIELD, "must have token ids as keys"))?;
            Ok((token_id(FIELD, id, vocabulary)?, within(FIELD, bias, -100.0..=100.0)? as f32))
        };
        biases.iter().map(entry).collect()
    }
}

fn max_tokens((field, value): (&str, &Value)) -> Result<usize, ApiError> {
    let tokens = i64::deserialize(value)
        .map_err(|error| ApiError::field(field, format!("is wrong: {error}")))?;
    let positive = usize::try_from(tokens).ok().filter(|&tokens| tokens > 0);
    positive.ok_or_else(|| ApiError::field(field, format!("must be at least 1, and is {tokens}")))
}

fn stop_strings((field, value): (&str, &Value)) -> Result<Vec<String>, ApiError> {
    let strings = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    at_most(field, strings.len(), MOST_STOPS)?;
    let string = |value: &Value| {
        let text = value.as_str().filter(|text| text.len() <= LONGEST_STOP_BYTES);
        let rule = format!("must be strings of at most {LONGEST_STOP_BYTES} bytes");
        text.map(String::from).ok_or_else(|| ApiError::field(field, rule))
    };
    strings.iter().filter(|&value| value != "").map(string).collect()
}

/// How many alternatives each token's logprob is to have.
pub fn top_logprobs(body: &Value) -> Result<u32, ApiError> {
    #[derive(Deserialize)]
    struct Fields {
        top_logprobs: Option<i64>,
    }

    let top = fields::<Fields>(body)?.top_logprobs.unwrap_or(0);
    Ok(within("top_logprobs", top, 0..=MOST_LOGPROBS)? as u32)
}
