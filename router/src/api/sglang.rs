//! SGLang's own routes. The names of their fields are those of SGLang 0.5.

use axum::{
    Json,
    response::{Response, sse::Event},
};
use baton_parse::{ParseEvent, ParserConfig};
use serde_json::{Map, Value, json};

use super::{
    body::{Admitted, Preparation},
    checks::is_set,
    choices::{TOKEN_BYTES, last_events},
    completions::prompts,
    error_body,
    options::{ApiInputs, RequestOptions},
    prompt::TextKind,
    respond::{ReplyEncoder, ReplyMetadata, respond, to_json},
    status::{self, Shared},
};
use crate::{
    error::ApiError,
    reply::{Delta, FinishReason, ValidRequest},
};

const DEFAULT_MAX_TOKENS: usize = 128;
const PARAMETERS: &str = "sampling_params";
/// SGLang's names of sampling parameters, and those of completions.
const RENAMED: [(&str, &str); 3] = [
    ("max_new_tokens", "max_tokens"),
    ("no_stop_trim", "include_stop_str_in_output"),
    ("sampling_seed", "seed"),
];
/// These would change the reply. They stand in the body or among its parameters.
const UNSUPPORTED: [&str; 12] = [
    "audio_data",
    "custom_logit_processor",
    "ebnf",
    "image_data",
    "input_embeds",
    "json_schema",
    "lora_path",
    "min_new_tokens",
    "regex",
    "return_hidden_states",
    "return_logprob",
    "structural_tag",
];

pub async fn model_info(router: Shared) -> Json<Value> {
    let path = &router.settings.model.id_or_folder;
    Json(json!({"model_path": path, "tokenizer_path": path, "is_generation": true}))
}

pub async fn server_info(router: Shared) -> Json<Value> {
    let Json(mut info) = status::server_info(router.clone()).await;
    info["model_path"] = json!(router.settings.model.id_or_folder);
    info["served_model_name"] = json!(router.model.name);
    info["context_length"] = json!(router.cluster.limits().ok().map(|limits| limits.context));
    info["internal_states"] = json!([{}]);
    Json(info)
}

pub async fn generate(mut request: Admitted) -> Result<Response, ApiError> {
    let (valid, streams, is_batch) = request.prepare(prepare).await?;
    let begin = |choice: usize| Output {
        prompt_tokens: valid.prompts[choice / valid.choices_per_prompt].len(),
        ..Output::default()
    };
    let encoder = Encoder {
        metadata: ReplyMetadata::new(&request, &valid),
        outputs: (0..valid.choices()).map(begin).collect(),
        is_list: is_batch || valid.choices() > 1,
        streams,
    };
    respond(request, valid.into(), streams, encoder).await
}

/// Also gives whether the reply streams, and whether its prompts came as a list.
fn prepare(request: &Preparation) -> Result<(ValidRequest, bool, bool), ApiError> {
    let body = &request.body.json;
    let mut parameters = match &body[PARAMETERS] {
        Value::Null => Map::new(),
        given => given
            .as_object()
            .ok_or_else(|| ApiError::field(PARAMETERS, "must be an object"))?
            .clone(),
    };
    let is_given = |field: &&str| is_set(&body[field]) || is_set(&body[PARAMETERS][field]);
    if let Some(field) = UNSUPPORTED.into_iter().find(is_given) {
        return Err(ApiError::field(field, "is not supported here; see /v1/completions"));
    }
    for (theirs, ours) in RENAMED {
        let value = parameters.remove(theirs);
        parameters.extend(value.map(|value| (ours.into(), value)));
    }
    parameters.insert("stream".into(), body["stream"].clone());
    let options = RequestOptions::read_openai(&parameters.into(), false)?;
    let limits = request.router.cluster.limits()?;
    let field = if body["input_ids"].is_null() { "text" } else { "input_ids" };
    let given = prompts(request, field, limits, TextKind::Plain { add_special_tokens: true })?;
    let is_batch = body["text"].is_array()
        || request.body.lists.get(field).is_some_and(|list| list.get()[1..].contains('['));
    let inputs = ApiInputs {
        constraint: None,
        parser: ParserConfig::default(),
        most_calls: 0,
        prompts: given.into_iter().map(|(tokens, _)| tokens).collect(),
        prompt_field: field,
        default_max_tokens: DEFAULT_MAX_TOKENS,
        logprobs: None,
        starts_text: false,
    };
    let valid = options.validate(request.router, limits, inputs)?;
    Ok((valid, options.output_options().stream, is_batch))
}

struct Encoder {
    metadata: ReplyMetadata,
    outputs: Vec<Output>,
    is_list: bool,
    streams: bool,
}

/// All of one choice so far, which is also what each of its events carries.
#[derive(Default)]
struct Output {
    text: String,
    tokens: Vec<u32>,
    prompt_tokens: usize,
    cached_tokens: u64,
    finish_reason: Value,
}

impl Encoder {
    fn show(&self, choice: usize) -> Value {
        let Output { text, tokens, prompt_tokens, cached_tokens, finish_reason } =
            &self.outputs[choice];
        let meta_info = json!({
            "id": self.metadata.id,
            "finish_reason": finish_reason,
            "prompt_tokens": prompt_tokens,
            "completion_tokens": tokens.len(),
            "cached_tokens": cached_tokens,
        });
        let mut shown = json!({"text": text, "index": choice, "meta_info": meta_info});
        if !finish_reason.is_null() {
            shown["output_ids"] = json!(tokens);
        }
        shown
    }
}

impl ReplyEncoder for Encoder {
    fn metadata(&mut self) -> &mut ReplyMetadata {
        &mut self.metadata
    }

    fn start(&mut self, _: Option<&Delta>) -> Vec<Event> {
        Vec::new()
    }

    fn push(&mut self, Delta { choice, token, events, finish_reason, .. }: Delta) -> Vec<Event> {
        let output = &mut self.outputs[choice];
        for event in events {
            if let ParseEvent::Content(text) = event {
                output.text += &text;
            }
        }
        output.tokens.push(token.token);
        output.cached_tokens += token.cached_tokens;
        output.finish_reason = match finish_reason {
            None => Value::Null,
            Some(FinishReason::Length) => json!({"type": "length", "length": output.tokens.len()}),
            Some(FinishReason::StopString(text)) => json!({"type": "stop", "matched": text}),
            Some(_) => json!({"type": "stop", "matched": token.token}),
        };
        Vec::from_iter(self.streams.then(|| Event::default().data(self.show(choice).to_string())))
    }

    /// SGLang's clients read every line as JSON, so a comment would break them.
    fn keep_alive(&mut self) -> Event {
        Event::default().data(self.show(0).to_string())
    }

    fn finish(&mut self) -> Vec<Event> {
        last_events(None)
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        last_events(Some(error_body(error)))
    }

    fn whole(&self) -> Vec<u8> {
        let all = || Value::from_iter((0..self.outputs.len()).map(|choice| self.show(choice)));
        to_json(&if self.is_list { all() } else { self.show(0) })
    }

    fn held_bytes(&self) -> usize {
        self.metadata.completion_tokens * TOKEN_BYTES
    }
}
