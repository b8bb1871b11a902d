//! What the router knows of the model: everything but its weights.

use baton_service::{ModelFolder, Revision, Settings, Sourced};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    chat::{ChatFormat, GLM_TEMPLATE},
    error::{ApiError, StartError},
    text::{Template, Vocabulary},
};

pub struct Model {
    pub name: String,
    pub vocabulary: Vocabulary,
    /// A model with dummy weights may have no tokenizer. Prompts must then be token ids, and
    /// replies spell the ids out.
    has_tokenizer: bool,
    pub format: ChatFormat,
    pub end_tokens: Vec<u32>,
    /// The answer to `GET /tokenizer_info`.
    pub tokenizer_info: Value,
    pub defaults: SamplingDefaults,
    /// Whether the operator has set `--reasoning-effort`.
    pub is_effort_chosen: bool,
    /// When the router started, in Unix seconds.
    pub created: i64,
}

/// From `generation_config.json`.
#[derive(Default, Deserialize)]
pub struct SamplingDefaults {
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub top_k: Option<i64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    do_sample: Option<bool>,
}

impl Model {
    pub fn load(folder: &ModelFolder, settings: &Sourced) -> Result<Self, StartError> {
        let json = |file| match folder.read_if_present(file)? {
            Some(text) => serde_json::from_str(&text).map_err(StartError::in_file(file)),
            None => Ok(Value::Object(Default::default())),
        };
        let config = json("config.json")?;
        let generation = json("generation_config.json")?;
        let mut tokenizer_config = json("tokenizer_config.json")?;
        // Older checkpoints name their special tokens only in a file of their own.
        let special_tokens = json("special_tokens_map.json")?;
        if let Some((config, tokens)) =
            tokenizer_config.as_object_mut().zip(special_tokens.as_object())
        {
            config.retain(|_, value| !value.is_null());
            for (name, token) in tokens {
                config.entry(name).or_insert(token.clone());
            }
        }
        let tokenizer = folder.tokenizer();
        let vocabulary = match tokenizer {
            Some(text) => Vocabulary::parse(text).map_err(StartError::in_file("tokenizer.json"))?,
            None => {
                tracing::warn!("the model has no tokenizer, so only token ids are served");
                Vocabulary::of_ids(
                    config.get("vocab_size").unwrap_or(&config["text_config"]["vocab_size"]),
                )
                .map_err(StartError::in_file("config.json"))?
            }
        };
        let format = format(folder, settings, &config, &tokenizer_config)?;

        let named = Template::special_token(&tokenizer_config["eos_token"]);
        let mut end_tokens: Vec<u32> =
            named.and_then(|text| vocabulary.id_of(text)).into_iter().collect();
        for ids in [&generation["eos_token_id"], &config["eos_token_id"]] {
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            end_tokens.extend(ids.iter().filter_map(|id| u32::deserialize(id).ok()));
        }
        end_tokens.sort_unstable();
        end_tokens.dedup();

        let mut defaults = SamplingDefaults::deserialize(&generation)
            .map_err(StartError::in_file("generation_config.json"))?;
        if defaults.do_sample == Some(false) {
            defaults.temperature = Some(0.0);
        }
        let is_effort_chosen =
            settings.is_given("reasoning-effort") || settings.is_given("min-reasoning-effort");
        if settings.router.served_model_name.as_ref().is_some_and(|name| name.contains(',')) {
            tracing::warn!("a --served-model-name with a comma is one name; see --model-aliases");
        }
        let created = jiff::Timestamp::now().as_second();
        Ok(Self {
            tokenizer_info: tokenizer_info(&tokenizer_config, &format, &vocabulary, &end_tokens),
            name: settings.model_name().into(),
            vocabulary,
            has_tokenizer: tokenizer.is_some(),
            format,
            end_tokens,
            defaults,
            is_effort_chosen,
            created,
        })
    }

    /// Refuses a `field` that is about text, if there is no tokenizer.
    pub fn require_tokenizer(&self, field: &str) -> Result<(), ApiError> {
        let problem =
            "needs a tokenizer, and this model has none; send token ids to /v1/completions";
        if self.has_tokenizer { Ok(()) } else { Err(ApiError::field(field, problem)) }
    }
}

fn tokenizer_info(
    config: &Value,
    format: &ChatFormat,
    vocabulary: &Vocabulary,
    end_tokens: &[u32],
) -> Value {
    let named = |name: &str| Template::special_token(&config[name]);
    let first_end =
        end_tokens.first().map(|&id| String::from_utf8_lossy(vocabulary.tokens.bytes(id)));
    let template = match format {
        ChatFormat::Jinja { template, .. } => template.sources().next(),
        _ => None,
    };
    json!({
        "tokenizer_class": config["tokenizer_class"].as_str().unwrap_or("PreTrainedTokenizerFast"),
        "bos_token": named("bos_token"),
        "eos_token": named("eos_token").or(first_end.as_deref()),
        "pad_token": named("pad_token"),
        "unk_token": named("unk_token"),
        "chat_template": template,
    })
}

fn format(
    folder: &ModelFolder,
    settings: &Settings,
    config: &Value,
    tokenizer: &Value,
) -> Result<ChatFormat, StartError> {
    let [is_v4, is_v41] = ["deepseek_v4", "deepseek_v41"].map(|name| config["model_type"] == name);
    if (is_v4 || is_v41) && settings.router.chat_template.is_some() {
        return Err(StartError::TemplateForV4);
    }
    if is_v41 {
        return Ok(ChatFormat::V41);
    }
    if is_v4 {
        // The checkpoint's own encoder tells its revision. Without that, a DSpark drafter suggests
        // 0731, though one earlier release has a drafter too.
        let mut keys = config.as_object().into_iter().flat_map(|config| config.keys());
        let is_july = match folder.read_if_present("encoding/encoding_dsv4.py")? {
            Some(encoder) => encoder.contains("REASONING_EFFORT_PROMPTS"),
            None => keys.any(|key| key.starts_with("dspark_")),
        };
        let own = if is_july { Revision::July31 } else { Revision::Original };
        let revision = settings.router.v4_revision.unwrap_or(own);
        tracing::info!(?revision, "prompts are in DeepSeek-V4's own format");
        return Ok(ChatFormat::V4(revision));
    }
    let sources = match &settings.router.chat_template {
        Some(path) => {
            let text = std::fs::read_to_string(path)
                .map_err(|error| format!("{}: {error}", path.display()));
            [Some(text.map_err(StartError::in_file("chat template"))?), None]
        }
        None => [
            folder.read_if_present("chat_template.jinja")?,
            folder.read_if_present("additional_chat_templates/tool_use.jinja")?,
        ],
    };
    let find =
        |source| Template::find(source, tokenizer).map_err(StartError::in_file("chat template"));
    let mut template = find(sources)?;
    if template.is_none() && config["model_type"] == "glm_moe_dsa" {
        tracing::warn!("the checkpoint has no chat template, so Baton's own for GLM is used");
        template = find([Some(GLM_TEMPLATE.into()), None])?;
    }
    Ok(template.map_or(ChatFormat::None, ChatFormat::of_template))
}
